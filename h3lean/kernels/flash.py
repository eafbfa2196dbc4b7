"""Hopper's attention loop, for dense and block-sparse attention.

One warp streams blocks of K and V through shared memory; two warpgroups of 64
queries each overlap one tile's softmax with the previous tile's product with V.

Softmax instructions are the limit, so the first launch keeps no running maximum.
It shifts each row by a constant, which is exact while nothing overflows, since
bf16 probabilities have float32's range. Query tiles that did overflow are flagged,
and a second launch redoes only those, with a running maximum.
"""

from __future__ import annotations

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from ..geometry import TILE, ceil_div
from .hopper import barriers, jit, load_tile, processors, reinterpret, release, tiles, wait_emptied, wait_filled
from .routing import Pattern, route
from .scores import round_for_attention

OUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
SCORES8 = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))

# The shift is the first tile's maximum plus HEADROOM, in powers of two. Rows whose
# true maximum is up to 186 (129 in natural logits) above that tile's need no redo.
HEADROOM = gl.constexpr(96.0)
LARGEST_SUM = gl.constexpr(2.0**90)
TUNE = dict(nc=2, stages=4, persistent=0, mode=0)


@jit
def _locate(item: gl.tensor, heads: int, query_tiles: int, routes: gl.tuple, SPARSE: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Head, query tile and whether it attends densely. The long, dense items come first."""
    if SPARSE:
        order, dense_tiles = routes[0], routes[1]
        dense = item < heads * dense_tiles
        rank = item - gl.where(dense, 0, heads * dense_tiles)
        per_head = gl.where(dense, dense_tiles, query_tiles - dense_tiles)
        return rank // per_head, gl.load(order + rank % per_head + gl.where(dense, 0, dense_tiles)), dense
    else:
        return item // query_tiles, item % query_tiles, item >= 0


@jit
def _produce(
    ring: gl.tuple,
    k: gl.tensor,
    v: gl.tensor,
    flags: gl.tensor,
    tokens: int,
    heads: int,
    routes: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    SPARSE: gl.constexpr = CONFIG[0]
    REDO: gl.constexpr = CONFIG[1]
    NC: gl.constexpr = CONFIG[2]
    keys, values, k_filled, k_emptied, v_filled, v_emptied = ring
    stages: gl.constexpr = k_filled.shape[0]
    key_tiles, query_tiles = gl.cdiv(tokens, 128), gl.cdiv(tokens, 64 * NC)
    step = 0
    for item in range(gl.program_id(0), heads * query_tiles, gl.num_programs(0)):
        if (gl.load(flags + item) != 0) if REDO else True:
            head, query_tile, dense = _locate(item, heads, query_tiles, routes, SPARSE)
            count = key_tiles
            if SPARSE:
                kept = routes[2]
                count = gl.where(dense, key_tiles, kept // 2 + 1)
                blocks = routes[3] + (head * query_tiles + query_tile) * kept
            first, second = 2 * key_tiles - 2, 2 * key_tiles - 1
            for tile in range(count):
                next_first, next_second = 2 * tile, 2 * tile + 1
                if SPARSE:
                    listed = (not dense) & (2 * tile < kept)
                    next_first = gl.load(blocks + next_first, listed, next_first)
                    next_second = gl.load(blocks + next_second, listed, next_second)
                stage = step % stages
                wait_emptied(k_emptied, step)
                mbarrier.expect(k_filled.index(stage), 2 * k.block_type.nbytes if k.dtype == gl.int8 else k.block_type.nbytes)
                if k.dtype == gl.int8:
                    load_tile(k, [first * 64, head * 128], k_filled.index(stage), keys.index(2 * stage))
                    load_tile(k, [second * 64, head * 128], k_filled.index(stage), keys.index(2 * stage + 1))
                else:
                    load_tile(k, [first * 64, head * 128], k_filled.index(stage), keys.index(stage))
                wait_emptied(v_emptied, step)
                mbarrier.expect(v_filled.index(stage), 2 * v.block_type.nbytes)
                load_tile(v, [first * 64, head * 128], v_filled.index(stage), values.index(2 * stage))
                load_tile(v, [second * 64, head * 128], v_filled.index(stage), values.index(2 * stage + 1))
                first, second = next_first, next_second
                step += 1


@jit
def _start_scores(q: gl.tensor, keys: gl.tensor, step: gl.tensor) -> gl.tensor:
    if q.dtype == gl.int8:
        stages: gl.constexpr = keys.shape[0] // 2
        tile = reinterpret(keys, gl.int8, [stages, 128, 128], keys.layout).index(step % stages)
        zeros = gl.zeros([64, 128], gl.int32, SCORES8)
    else:
        tile = keys.index(step % keys.shape[0])
        zeros = gl.zeros([64, 128], gl.float32, OUT)
    return warpgroup_mma(q, tile.permute([1, 0]), zeros, use_acc=False, is_async=True)


@jit
def _logits(scores: gl.tensor, q_scale: gl.tensor, first: gl.tensor, second: gl.tensor) -> gl.tensor:
    scores = gl.convert_layout(scores, OUT, assert_trivial=True).to(gl.float32)
    k_scale = gl.where(gl.arange(0, 128, gl.SliceLayout(0, OUT)) < 64, first, second)
    return scores * (q_scale[:, None] * k_scale[None, :])


@jit
def _probabilities(weights: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    first, second = gl.split(weights.to(gl.bfloat16).reshape(64, 2, 64).permute(0, 2, 1))
    operand: gl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    return gl.convert_layout(first, operand, assert_trivial=True), gl.convert_layout(second, operand, assert_trivial=True)


@jit
def _start_values(first: gl.tensor, second: gl.tensor, values: gl.tensor, step: gl.tensor, total: gl.tensor) -> gl.tensor:
    stage = step % (values.shape[0] // 2)
    total = warpgroup_mma(first, values.index(2 * stage), total, is_async=True)
    return warpgroup_mma(second, values.index(2 * stage + 1), total, is_async=True)


@jit
def _row_sums(weights: gl.tensor) -> gl.tensor:
    """Sums within each thread. The exchange between threads waits until the last tile."""
    return gl.sum(gl.sum(weights.reshape(64, 16, 4, 2), 3), 1)


@jit
def _release(emptied: gl.tensor, step: gl.tensor, MODE: gl.constexpr) -> None:
    if MODE & 1:
        mbarrier.arrive(emptied.index(step % emptied.shape[0]))
    else:
        release(emptied, step)


@jit
def _consume(
    ring: gl.tuple,
    operands: gl.tuple,
    flags: gl.tensor,
    tokens: int,
    heads: int,
    routes: gl.tuple,
    CONFIG: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    SPARSE: gl.constexpr = CONFIG[0]
    REDO: gl.constexpr = CONFIG[1]
    NC: gl.constexpr = CONFIG[2]
    MODE: gl.constexpr = CONFIG[3]
    keys, values, k_filled, k_emptied, v_filled, v_emptied = ring
    queries, q_stride, q_scales, k_scales, out = operands
    INT8: gl.constexpr = keys.dtype == gl.int8
    Q: gl.constexpr = gl.DotOperandLayout(0, SCORES8, 4) if INT8 else gl.DotOperandLayout(0, OUT, 2)
    stages: gl.constexpr = k_filled.shape[0]
    key_tiles, query_tiles = gl.cdiv(tokens, 128), gl.cdiv(tokens, 64 * NC)
    columns = gl.arange(0, 128, gl.SliceLayout(0, OUT))[None, :]
    step = 0
    for item in range(gl.program_id(0), heads * query_tiles, gl.num_programs(0)):
        if (gl.load(flags + item) != 0) if REDO else True:
            head, query_tile, dense = _locate(item, heads, query_tiles, routes, SPARSE)
            start = (query_tile * NC + HALF) * 64
            q_rows = gl.minimum(start + gl.arange(0, 64, gl.SliceLayout(1, Q)), tokens - 1).to(gl.int64)
            q = gl.load(queries + (q_rows * q_stride)[:, None] + (head * 128 + gl.arange(0, 128, gl.SliceLayout(0, Q)))[None, :])
            rows = start + gl.arange(0, 64, gl.SliceLayout(1, OUT))
            scales = k_scales + head * 2 * key_tiles
            if INT8:
                q_scale = gl.load(q_scales + head * tokens + gl.minimum(rows, tokens - 1))
                first, second = gl.load(scales + 2 * key_tiles - 2), gl.load(scales + 2 * key_tiles - 1)
            else:
                q_scale = gl.full([64], 0.12751743082459868, gl.float32, gl.SliceLayout(1, OUT))
                first, second = 1.0, 1.0
            count = key_tiles
            if SPARSE:
                kept = routes[2]
                count = gl.where(dense, key_tiles, kept // 2 + 1)
                if not dense:
                    scales = routes[4] + (head * query_tiles + query_tile) * kept
                pool = head * 2 * query_tiles + start // 64
                pooled_mass = gl.load(routes[5] + pool, not dense, float("-inf"))

            # The last, ragged tile goes first, so that the loop needs no mask.
            wait_filled(k_filled, step)
            scores = warpgroup_mma_wait(0, deps=[_start_scores(q, keys, step)])
            _release(k_emptied, step, MODE)
            logits = gl.where(columns < tokens - (key_tiles - 1) * 128, _logits(scores, q_scale, first, second), float("-inf"))
            shift = gl.max(logits, 1)
            if SPARSE:
                shift = gl.maximum(shift, pooled_mass)
            if not REDO:
                shift += HEADROOM
            weights = gl.exp2(logits - shift[:, None])
            sums = _row_sums(weights)
            p_first, p_second = _probabilities(weights)
            total = gl.zeros([64, 128], gl.float32, OUT)

            mbarrier.wait(k_filled.index((step + 1) % stages), (step + 1) // stages & 1, pred=count > 1)
            for tile in range(1, count):
                if INT8:
                    first, second = gl.load(scales + 2 * tile - 2), gl.load(scales + 2 * tile - 1)
                if MODE & 2:
                    wait_filled(v_filled, step)
                    pending_scores = _start_scores(q, keys, step + 1)
                else:
                    pending_scores = _start_scores(q, keys, step + 1)
                    wait_filled(v_filled, step)
                pending_total = _start_values(p_first, p_second, values, step, total)
                if MODE & 4:
                    scores, total = warpgroup_mma_wait(0, deps=[pending_scores, pending_total])
                    _release(k_emptied, step + 1, MODE)
                    _release(v_emptied, step, 1)
                else:
                    scores = warpgroup_mma_wait(2, deps=[pending_scores])
                    if not (MODE & 8):
                        _release(k_emptied, step + 1, MODE)
                logits = _logits(scores, q_scale, first, second)
                if REDO:
                    higher = gl.maximum(shift, gl.max(logits, 1))
                    decay = gl.exp2(shift - higher)
                    shift = higher
                    sums *= gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout))[:, None]
                weights = gl.exp2(logits - shift[:, None])
                sums += _row_sums(weights)
                # These two keep the assembler from moving the wait for V above the exponentials.
                sums = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], gl.float32, False, 1)
                mbarrier.wait(k_filled.index((step + 2) % stages), (step + 2) // stages & 1, pred=tile + 1 < count)
                if not (MODE & 4):
                    total = warpgroup_mma_wait(0, deps=[pending_total])
                    _release(v_emptied, step, MODE)
                    if MODE & 8:
                        _release(k_emptied, step + 1, 1)
                if REDO:
                    total *= decay[:, None]
                p_first, p_second = _probabilities(weights)
                step += 1
            wait_filled(v_filled, step)
            total = warpgroup_mma_wait(0, deps=[_start_values(p_first, p_second, values, step, total)])
            _release(v_emptied, step, MODE)
            step += 1

            mass = gl.convert_layout(gl.sum(sums, 1), gl.SliceLayout(1, OUT))
            if SPARSE:
                pooled = gl.exp2(pooled_mass - shift)
                mass += pooled
                total += pooled[:, None] * gl.load(routes[6] + pool * 128 + columns, not dense, 0.0)
            if not REDO:
                gl.store(flags + item + 0 * rows, 1, ~(mass < LARGEST_SUM))
            pointers = out + (rows.to(gl.int64) * (heads * 128))[:, None] + (head * 128 + columns)
            gl.store(pointers, (total * (1.0 / mass)[:, None]).to(gl.bfloat16), rows[:, None] < tokens)


@jit
def _flash(
    q: gl.tensor,
    q_stride: int,
    q_scales: gl.tensor,
    k: gl.tensor,
    k_scales: gl.tensor,
    v: gl.tensor,
    out: gl.tensor,
    flags: gl.tensor,
    tokens: int,
    heads: int,
    order: gl.tensor,
    dense_tiles: int,
    kept: int,
    blocks: gl.tensor,
    block_scales: gl.tensor,
    pooled_mass: gl.tensor,
    pooled_values: gl.tensor,
    SPARSE: gl.constexpr,
    REDO: gl.constexpr,
    NC: gl.constexpr,
    MODE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = (SPARSE, REDO, NC, MODE)
    if k.dtype == gl.int8:
        keys = gl.allocate_shared_memory(k.dtype, [2 * STAGES, 64, 128], k.layout)
    else:
        keys = gl.allocate_shared_memory(k.dtype, [STAGES, 128, 128], k.layout)
    ring = (
        keys,
        gl.allocate_shared_memory(v.dtype, [2 * STAGES, 64, 128], v.layout),
        barriers(STAGES, 1),
        barriers(STAGES, NC),
        barriers(STAGES, 1),
        barriers(STAGES, NC),
    )
    operands = (q, q_stride, q_scales, k_scales, out)
    routes = (order, dense_tiles, kept, blocks, block_scales, pooled_mass, pooled_values)
    if NC == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, operands, flags, tokens, heads, routes, CONFIG, gl.constexpr(0))),
                (_consume, (ring, operands, flags, tokens, heads, routes, CONFIG, gl.constexpr(1))),
                (_produce, (ring, k, v, flags, tokens, heads, routes, CONFIG)),
            ],
            [4, 1],
            [232, 40],
        )


def flash(q: Tensor, q_scales: Tensor, k: Tensor, k_scales: Tensor, v: Tensor, routes: tuple | None = None) -> Tensor:
    """Q, K and V are `[tokens, heads * 128]`; the scales are `[heads, tokens]` and `[heads, key blocks]`."""
    tokens, heads = len(v), v.shape[1] // TILE
    nc = TUNE["nc"]
    items = heads * ceil_div(tokens, 64 * nc)
    out = v.new_empty(v.shape)
    flags = v.new_zeros(items, dtype=torch.int32)
    int8 = k.dtype == torch.int8
    operands = (q, q.stride(0), q_scales, tiles(k, 64 if int8 else 128, 128), k_scales, tiles(v, 64, 128), out, flags, tokens, heads)
    few = min(items, processors(v.device))
    for redo, programs in ((False, few if TUNE["persistent"] else items), (True, few)):
        _flash[(programs,)](
            *operands, *(routes or (flags, 0, 0, flags, flags, flags, flags)), routes is not None, redo, nc, 0 if redo else TUNE["mode"], TUNE["stages"] if int8 else 3, num_warps=4, maxnreg=168
        )
    TUNE["flags"] = flags
    return out


def int8_flash(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern | None = None) -> Tensor:
    """From `[tokens, heads, 128]` views of one projection. `routing.sparse_attention_torch` is the twin."""
    queries, keys = round_for_attention(q.flatten(1), k.flatten(1), means=pattern is not None)
    values = v.flatten(1)
    routes = route(queries, keys, values, pattern) if pattern else None
    return flash(queries.values, queries.scales, keys.values, keys.scales, values, routes)
