"""Hopper's attention loop: exact in bf16, or with INT8 scores, dense, block-sparse or over VSA's tiles.

One warp streams K and V through shared memory. Each warpgroup owns 64 queries. They
take turns at the softmax, so that the tensor cores always have another group's products.
In VSA each group has its own keys. Those that both want come first and are fetched once.

The first launch keeps no running maximum. It shifts each row by a constant, which is
exact while nothing overflows, since bf16 probabilities have float32's range. Tiles of
queries that did overflow are flagged, and a second launch redoes those with a running maximum.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...geometry import DENSE_QUERY_TILE, TILE, ceil_div
from ..contracts import expect
from ..portable import scores as rounding
from ..portable.cubes import Cubes, Lists, attend_coarsely, gather, list_tiles, scatter
from ..portable.routing import Pattern, Routes, route
from .pipeline import (
    FLOATS,
    INTEGERS,
    barriers,
    jit,
    load_tile,
    reinterpret,
    release,
    sm_count,
    sync_warps,
    tiles,
    wait_emptied,
    wait_filled,
)

ROWS = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
LOGIT_SCALE = gl.constexpr(rounding.LOGIT_SCALE)

# The shift is the first tile's maximum plus HEADROOM, in powers of two. Rows whose
# true maximum is up to 186 (129 in natural logits) above that tile's need no redo.
HEADROOM = gl.constexpr(96.0)
LARGEST_SUM = gl.constexpr(2.0**90)

# A launch's `routes` are empty, or have the fields of one of these.
ROUTES, LISTS = gl.constexpr(len(Routes._fields)), gl.constexpr(len(Lists._fields))


@jit
def _locate(item: gl.tensor, heads: int, query_tiles: int, routes: gl.tuple) -> tuple[gl.tensor, ...]:
    """Head, query tile and whether it attends densely. The long, dense items come first."""
    if len(routes) == 0:
        return item // query_tiles, item % query_tiles, item >= 0
    else:
        order, dense_tiles = routes[0], routes[1]
        dense = item < heads * dense_tiles
        rank = item - gl.where(dense, 0, heads * dense_tiles)
        per_head = gl.where(dense, dense_tiles, query_tiles - dense_tiles)
        return rank // per_head, gl.load(order + rank % per_head + gl.where(dense, 0, dense_tiles)), dense


@jit
def _header(lists: gl.tuple, pair: gl.tensor) -> tuple[gl.tensor, ...]:
    header = lists[2] + 3 * pair
    return gl.load(header), gl.load(header + 1), gl.load(header + 2)


@jit
def _live_keys(entries: gl.tensor) -> gl.tensor:
    columns = gl.arange(0, 128, gl.SliceLayout(0, FLOATS))
    return (columns < gl.where(columns < 64, gl.load(entries) % 128, gl.load(entries + 1) % 128 + 64))[None, :]


@jit
def _fetch(
    source: gl.tensor, ring: gl.tuple, step: gl.tensor, first: gl.tensor, second: gl.tensor, head: gl.tensor
) -> None:
    """Fill a stage with two blocks of 64 rows, or with the one of 128 that starts at the first."""
    buffers, filled, emptied = ring
    stage, parts = step % filled.shape[0], buffers.shape[0] // filled.shape[0]
    wait_emptied(emptied, step)
    mbarrier.expect(filled.index(stage), buffers.shape[0] // filled.shape[0] * source.block_type.nbytes)
    load_tile(source, [first * 64, head * 128], filled.index(stage), buffers.index(parts * stage))
    if buffers.shape[1] == 64:
        load_tile(source, [second * 64, head * 128], filled.index(stage), buffers.index(2 * stage + 1))


@jit
def _produce(
    rings: gl.tuple,
    k: gl.tensor,
    v: gl.tensor,
    job: gl.tuple,
    routes: gl.tuple,
    REDO: gl.constexpr,
) -> None:
    flags, tokens, heads, query_tiles = job
    key_tiles = gl.cdiv(tokens, 128)
    step = 0
    for item in range(gl.program_id(0), heads * query_tiles, gl.num_programs(0)):
        if (gl.load(flags + item) != 0) if REDO else True:
            head, query_tile, dense = _locate(item, heads, query_tiles, routes)
            if len(routes) == LISTS:
                start, shared, rounds = _header(routes, head * query_tiles + query_tile)
                entries, count = routes[3] + start, 2 * rounds - shared
                first, second = gl.load(entries) // 128, gl.load(entries + 1) // 128
            else:
                count = key_tiles
                if len(routes) == ROUTES:
                    kept = routes[2]
                    count = gl.where(dense, key_tiles, kept // 2 + 1)
                    blocks = routes[3] + (head * query_tiles + query_tile) * kept
                # The last, ragged tile goes first, so that the rest need no mask.
                first, second = 2 * key_tiles - 2, 2 * key_tiles - 1
            for tile in range(count):
                next_first, next_second = 2 * tile, 2 * tile + 1
                if len(routes) == ROUTES:
                    listed = (not dense) & (2 * tile < kept)
                    next_first = gl.load(blocks + next_first, listed, next_first)
                    next_second = gl.load(blocks + next_second, listed, next_second)
                elif len(routes) == LISTS:
                    next_first = gl.load(entries + next_first + 2, tile + 1 < count, 0) // 128
                    next_second = gl.load(entries + next_second + 2, tile + 1 < count, 0) // 128
                _fetch(k, rings[0], step, first, second, head)
                _fetch(v, rings[1], step, first, second, head)
                first, second = next_first, next_second
                step += 1


@jit
def _logits(
    q: gl.tensor,
    q_scale: gl.tensor,
    k_scales: gl.tensor,
    rings: gl.tuple,
    step: gl.tensor,
    turn: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """In powers of two. `k_scales` points at those of the tile's two blocks."""
    keys, filled, _ = rings[0]
    stages: gl.constexpr = filled.shape[0]
    if q.dtype == gl.int8:
        first, second = gl.load(k_scales), gl.load(k_scales + 1)
        k_scale = gl.where(gl.arange(0, 128, gl.SliceLayout(0, FLOATS)) < 64, first, second)
        scale = q_scale[:, None] * k_scale[None, :]
        tile = reinterpret(keys, gl.int8, [stages, 128, 128], keys.layout).index(step % stages)
        zeros = gl.zeros([64, 128], gl.int32, INTEGERS)
    else:
        scale = LOGIT_SCALE
        tile = keys.index(step % stages)
        zeros = gl.zeros([64, 128], gl.float32, FLOATS)
    wait_filled(filled, step)
    pending = warpgroup_mma(q, tile.permute([1, 0]), zeros, use_acc=False, is_async=True)
    mbarrier.wait(rings[2].index(GROUP), (turn & 1) ^ (1 if GROUP == 0 else 0))
    return gl.convert_layout(warpgroup_mma_wait(0, deps=[pending]), FLOATS, assert_trivial=True).to(gl.float32) * scale


@jit
def _add_values(
    total: gl.tensor, weights: gl.tensor, rings: gl.tuple, step: gl.tensor, alone: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    values, filled, emptied = rings[1]
    turns = rings[2]
    operand: gl.constexpr = gl.DotOperandLayout(0, FLOATS, 2)
    first, second = gl.split(weights.to(gl.bfloat16).reshape(64, 2, 64).permute(0, 2, 1))
    stage = step % filled.shape[0]
    wait_filled(filled, step)
    release(turns, (GROUP + 1) % turns.shape[0])
    pending = warpgroup_mma(gl.convert_layout(first, operand), values.index(2 * stage), total, is_async=True)
    pending = warpgroup_mma(gl.convert_layout(second, operand), values.index(2 * stage + 1), pending, is_async=True)
    release(rings[0][2], step, alone)  # K's stage; any earlier, and the barrier would split the softmax
    total = warpgroup_mma_wait(0, deps=[pending])
    release(emptied, step, alone)
    return total


@jit
def _partial_sums(weights: gl.tensor) -> gl.tensor:
    """Row sums within each thread. The exchange between threads waits until the last tile."""
    return gl.sum(gl.sum(weights.reshape(64, 16, 4, 2), 3), 1)


@jit
def _consume(
    rings: gl.tuple,
    queries: gl.tensor,
    operands: gl.tuple,
    job: gl.tuple,
    routes: gl.tuple,
    REDO: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    flags, tokens, heads, query_tiles = job
    q_values, q_stride, q_scales, k_scales, out = operands
    q, key_tiles = queries.index(GROUP), gl.cdiv(tokens, 128)
    columns = gl.arange(0, 128, gl.SliceLayout(0, FLOATS))[None, :]
    step, turn = 0, 0  # stages filled, and softmaxes of this group
    for item in range(gl.program_id(0), heads * query_tiles, gl.num_programs(0)):
        if (gl.load(flags + item) != 0) if REDO else True:
            head, query_tile, dense = _locate(item, heads, query_tiles, routes)
            start = (query_tile * queries.shape[0] + GROUP) * 64
            q_rows = gl.minimum(start + gl.arange(0, 64, gl.SliceLayout(1, ROWS)), tokens - 1).to(gl.int64)
            q_starts = q_values + (q_rows * q_stride + head * 128)
            q.store(gl.load(q_starts[:, None] + gl.arange(0, 128, gl.SliceLayout(0, ROWS))[None, :]))
            fence_async_shared()
            sync_warps()

            rows = start + gl.arange(0, 64, gl.SliceLayout(1, FLOATS))
            q_scale = gl.load(q_scales + head * tokens + gl.minimum(rows, tokens - 1)) if q.dtype == gl.int8 else 1.0
            if len(routes) == LISTS:
                first_entry, shared, count = _header(routes, head * query_tiles + query_tile)
                entries, scales = routes[3] + first_entry, routes[4] + first_entry
                live, first_scales = _live_keys(entries), scales
            else:
                count, scales = key_tiles, k_scales + head * 2 * key_tiles
                live, first_scales = columns < tokens - (key_tiles - 1) * 128, scales + 2 * key_tiles - 2
            logits = gl.where(live, _logits(q, q_scale, first_scales, rings, step, turn, GROUP), float("-inf"))
            shift = gl.max(logits, 1)
            if len(routes) == ROUTES:
                _, _, kept, _, kept_scales, pooled_masses, pooled_values = routes
                if not dense:
                    count, scales = kept // 2 + 1, kept_scales + (head * query_tiles + query_tile) * kept
                pool = head * 2 * query_tiles + start // 64
                pooled_mass = gl.load(pooled_masses + pool, not dense, float("-inf"))
                shift = gl.maximum(shift, pooled_mass)
            if not REDO:
                shift += HEADROOM
            weights = gl.exp2(logits - shift[:, None])
            sums = _partial_sums(weights)
            total = _add_values(gl.zeros([64, 128], gl.float32, FLOATS), weights, rings, step, None, GROUP)

            for tile in range(1, count):
                if len(routes) == LISTS:
                    alone = tile >= shared
                    place = gl.where(alone, 2 * tile - shared + GROUP, tile)
                    live = _live_keys(entries + 2 * place)
                    logits = _logits(q, q_scale, scales + 2 * place, rings, step + place, turn + tile, GROUP)
                    logits = gl.where(live, logits, float("-inf"))
                else:
                    place = tile
                    logits = _logits(q, q_scale, scales + 2 * tile - 2, rings, step + tile, step + tile, GROUP)
                if REDO:
                    higher = gl.maximum(shift, gl.max(logits, 1))
                    decay, shift = gl.exp2(shift - higher), higher
                    sums *= gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout))[:, None]
                    total *= decay[:, None]
                weights = gl.exp2(logits - shift[:, None])
                sums += _partial_sums(weights)
                total = _add_values(total, weights, rings, step + place, alone if len(routes) == LISTS else None, GROUP)
            turn += count
            step = step + 2 * count - shared if len(routes) == LISTS else turn

            mass = gl.convert_layout(gl.sum(sums, 1), gl.SliceLayout(1, FLOATS))
            if len(routes) == ROUTES:
                pooled = gl.exp2(pooled_mass - shift)
                mass += pooled
                total += pooled[:, None] * gl.load(pooled_values + pool * 128 + columns, not dense, 0.0)
            if not REDO:
                gl.store(flags + item + 0 * rows, 1, ~(mass < LARGEST_SUM))
            starts = out + (rows.to(gl.int64) * (heads * 128) + head * 128)
            gl.store(starts[:, None] + columns, (total * (1.0 / mass)[:, None]).to(gl.bfloat16), rows[:, None] < tokens)


@jit
def _ring(source: gl.tensor, STAGES: gl.constexpr, GROUPS: gl.constexpr) -> tuple[gl.tensor, ...]:
    rows: gl.constexpr = source.block_type.shape[0]
    buffers = gl.allocate_shared_memory(source.dtype, [STAGES * 128 // rows, rows, 128], source.layout)
    return buffers, barriers(STAGES, 1), barriers(STAGES, GROUPS)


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
    tables: gl.tuple,
    REDO: gl.constexpr,
    GROUPS: gl.constexpr,
    K_STAGES: gl.constexpr,
    V_STAGES: gl.constexpr,
) -> None:
    # K, V, and the turn to run a softmax.
    rings = (_ring(k, K_STAGES, GROUPS), _ring(v, V_STAGES, GROUPS), barriers(GROUPS, 1))
    queries = gl.allocate_shared_memory(k.dtype, [GROUPS, 64, 128], k.layout)
    operands = (q, q_stride, q_scales, k_scales, out)
    job = (flags, tokens, heads, gl.cdiv(tokens, 64 * GROUPS))
    common = (order, dense_tiles) if len(tables) == LISTS - 2 else (order, dense_tiles, kept)
    routes = () if order is None else common + tables
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_consume, (rings, queries, operands, job, routes, REDO, gl.constexpr(0))),
                (_consume, (rings, queries, operands, job, routes, REDO, gl.constexpr(1))),
                (_produce, (rings, k, v, job, routes, REDO)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (rings, queries, operands, job, routes, REDO, gl.constexpr(0))),
                (_consume, (rings, queries, operands, job, routes, REDO, gl.constexpr(1))),
                (_consume, (rings, queries, operands, job, routes, REDO, gl.constexpr(2))),
                (_produce, (rings, k, v, job, routes, REDO)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def _launch(
    q: Tensor, q_scales: Tensor, k: Tensor, k_scales: Tensor, v: Tensor, routes: Routes | Lists | None = None
) -> Tensor:
    """Q, K, V and the result are `[tokens, heads * 128]`."""
    tokens, heads, int8 = len(v), v.shape[1] // TILE, k.dtype == torch.int8
    expect("V", v, (tokens, heads * TILE), (torch.bfloat16,), rows_apart=True)
    for name, x in (("Q", q), ("K", k)):
        expect(name, x, v.shape, (torch.int8 if int8 else torch.bfloat16,), rows_apart=True)
    groups = (TILE if routes else DENSE_QUERY_TILE) // 64
    items = heads * ceil_div(tokens, 64 * groups)
    out, flags = v.new_empty(v.shape), v.new_zeros(items, dtype=torch.int32)
    # Triton specialises on numbers inside a tuple, so those go beside it.
    routing: tuple[Any, ...] = None, 0, 0, ()
    if routes:
        routing = (*routes[:3], routes[3:]) if isinstance(routes, Routes) else (*routes[:2], 0, routes[2:])
    operands = q, q.stride(0), q_scales, tiles(k, 64 if int8 else 128, 128), k_scales, tiles(v, 64, 128), out, flags
    for redo, programs in ((False, items), (True, min(items, sm_count(v.device)))):
        _flash[(programs,)](
            *operands,
            tokens,
            heads,
            *routing,
            REDO=redo,
            GROUPS=groups,
            K_STAGES=4 if int8 else 2,  # as many as shared memory holds
            V_STAGES=4 if int8 else 3,
            num_warps=4,
            maxnreg=168 if groups == 2 else 128,
        )
    return out


def _expect_heads(*qkv: Tensor) -> None:
    for x in qkv:
        expect("Q, K and V", x, (*qkv[0].shape[:2], TILE), (torch.bfloat16,), rows_apart=True)


def exact_flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From `[tokens, heads, 128]` views of one projection."""
    _expect_heads(q, k, v)
    unused = v.new_empty(1, dtype=torch.float32)
    return _launch(q.flatten(1), unused, k.flatten(1), unused, v.flatten(1))


def int8_flash(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern | None = None) -> Tensor:
    """Likewise. With a pattern, `routing.sparse_attention_torch` is the twin."""
    _expect_heads(q, k, v)
    queries, keys = rounding.round_for_attention(q.flatten(1), k.flatten(1), means=pattern is not None)
    routes = route(queries, keys, v.flatten(1), pattern) if pattern else None
    return _launch(queries.values, queries.scales, keys.values, keys.scales, v.flatten(1), routes)


def vsa_flash(cubes: Cubes, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
    """Likewise. `cubes.vsa_torch` is the twin."""
    _expect_heads(q, k, v)
    # Padding repeats a live token, since zeros would be far from K's mean and coarsen its tile's rounding.
    (q, q_means), (k, k_means) = (gather(each, cubes, zeros=False) for each in (q, k))
    queries, keys = rounding.round_for_attention(q.flatten(1), k.flatten(1))
    del q, k
    v, v_means = gather(v, cubes, zeros=False)
    scores = q_means.new_empty(len(q_means), *cubes.lengths.shape * 2)
    coarse = attend_coarsely(q_means, k_means, v_means, scores)
    lists = list_tiles(scores, keys.scales, cubes)
    del scores
    fine = _launch(queries.values, queries.scales, keys.values, keys.scales, v.flatten(1), lists).view_as(v)
    del queries, keys, v, lists
    return scatter(fine, cubes, gate, coarse)
