"""Hopper's INT8 matrix product, with each of a block's three tails fused onto it.

A persistent program computes two 128 x 128 tiles that share their tokens: two
heads, a gate and its up projection, or two neighbours in the residual stream.
One warp feeds a ring of stages; two warpgroups of 64 tokens each consume it.
Plain Triton waits for every integer product before it starts the next.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from .hopper import (
    barriers,
    jit,
    load_tile,
    processors,
    reinterpret,
    release,
    store_through,
    tiles,
    wait_emptied,
    wait_filled,
)
from .operands import Gate, Quantized, Rotary
from .residual import add_gated_torch_
from .swiglu import swiglu_torch

STAGES = gl.constexpr(4)
# Register layouts of a warpgroup's 64 x 128 result, and of 16 of its columns.
TILE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
PIECE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 32]))
BAND = gl.constexpr(16)


@jit
def _locate(tile: gl.tensor, tokens: int, pairs: int) -> tuple[gl.tensor, gl.tensor]:
    """First token and pair number. Tiles run in bands of token rows, which stay in L2 while the weights pass."""
    first = tile // (BAND * pairs) * BAND
    height = gl.minimum(gl.cdiv(tokens, 128) - first, BAND)
    within = tile % (BAND * pairs)
    return (first + within % height) * 128, within // height


@jit
def _old_values(weights: gl.tensor, out: gl.tensor, step: gl.tensor) -> gl.tensor:
    return reinterpret(weights, out.dtype, [STAGES, 64, 128], out.layout).index(step % STAGES)


@jit
def _produce(ring: gl.tuple, x: gl.tensor, w: gl.tensor, out: gl.tensor, shape: gl.tuple, ADDS: gl.constexpr) -> None:
    inputs, lefts, rights, filled, emptied = ring
    tokens, pairs, depth, pair_stride, left_start, right_start = shape
    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(tokens, 128) * pairs, gl.num_programs(0)):
        token, pair = _locate(tile, tokens, pairs)
        for k in range(0, depth, 128):
            wait_emptied(emptied, step)
            stage = step % STAGES
            mbarrier.expect(filled.index(stage), 3 * 128 * 128)
            load_tile(x, [token, k], filled.index(stage), inputs.index(stage))
            load_tile(w, [left_start + pair * pair_stride, k], filled.index(stage), lefts.index(stage))
            load_tile(w, [right_start + pair * pair_stride, k], filled.index(stage), rights.index(stage))
            step += 1
        if ADDS:  # the old values of the result follow in two more stages, so that they too arrive ahead of need
            for side in gl.static_range(2):
                wait_emptied(emptied, step)
                arrival = filled.index(step % STAGES)
                mbarrier.expect(arrival, 2 * out.block_type.nbytes)
                load_tile(out, [token, pair * 256 + side * 128], arrival, _old_values(lefts, out, step))
                load_tile(out, [token + 64, pair * 256 + side * 128], arrival, _old_values(rights, out, step))
                step += 1


@jit
def _tokens_of(inputs: gl.tensor, step: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    return inputs.index(step % STAGES).slice(HALF * 64, 64)


@jit
def _multiply(x: gl.tensor, weights: gl.tensor, step: gl.tensor, total: gl.tensor, add: gl.constexpr) -> gl.tensor:
    return warpgroup_mma(x, weights.index(step % STAGES).permute([1, 0]), total, use_acc=add, is_async=True)


@jit
def _accumulate(ring: gl.tuple, first: gl.tensor, steps: int, HALF: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    inputs, lefts, rights, filled, emptied = ring
    zeros = gl.zeros([64, 128], gl.int32, TILE)
    wait_filled(filled, first)
    a = _multiply(_tokens_of(inputs, first, HALF), lefts, first, zeros, False)
    b = _multiply(_tokens_of(inputs, first, HALF), rights, first, zeros, False)
    for step in range(first + 1, first + steps):
        wait_filled(filled, step)
        a = _multiply(_tokens_of(inputs, step, HALF), lefts, step, a, True)
        warpgroup_mma_wait(1, deps=[b])
        release(emptied, step - 1)
        b = _multiply(_tokens_of(inputs, step, HALF), rights, step, b, True)
    left, right = warpgroup_mma_wait(0, deps=[a, b])
    release(emptied, first + steps - 1)
    return left.to(gl.float32), right.to(gl.float32)


@jit
def _accumulate_runs(
    ring: gl.tuple, first: gl.tensor, steps: int, scales: gl.tensor, HALF: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Each 256-deep run has its own scale, so it joins the total in float32."""
    inputs, lefts, rights, filled, emptied = ring
    left = gl.zeros([64, 128], gl.float32, TILE)
    right = gl.zeros([64, 128], gl.float32, TILE)
    zeros = gl.zeros([64, 128], gl.int32, TILE)
    for run in range(steps // 2):
        step = first + 2 * run
        scale = gl.load(scales + run)[:, None]
        wait_filled(filled, step)
        a = _multiply(_tokens_of(inputs, step, HALF), lefts, step, zeros, False)
        wait_filled(filled, step + 1)
        a = _multiply(_tokens_of(inputs, step + 1, HALF), lefts, step + 1, a, True)
        left += warpgroup_mma_wait(0, deps=[a]).to(gl.float32) * scale
        b = _multiply(_tokens_of(inputs, step, HALF), rights, step, zeros, False)
        b = _multiply(_tokens_of(inputs, step + 1, HALF), rights, step + 1, b, True)
        product = warpgroup_mma_wait(0, deps=[b])
        release(emptied, step)
        release(emptied, step + 1)
        right += product.to(gl.float32) * scale
    return left, right


@jit
def _columns() -> gl.tensor:
    return gl.arange(0, 128, gl.SliceLayout(0, TILE))[None, :]


@jit
def _rows(token: gl.tensor, tokens: int, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.minimum(token + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), tokens - 1)


@jit
def _consume(
    ring: gl.tuple,
    staging: gl.tensor,
    scales: gl.tuple,
    out: gl.tensor,
    shape: gl.tuple,
    extras: gl.tuple,
    TAIL: gl.constexpr,
    ADDS: gl.constexpr,
    RUNS: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """With ADDS, TAIL returns an update to add to `out`; otherwise it stores both tiles. RUNS: a scale a rotation."""
    x_scales, w_scales = scales
    tokens, pairs, depth, pair_stride, left_start, right_start = shape
    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(tokens, 128) * pairs, gl.num_programs(0)):
        token, pair = _locate(tile, tokens, pairs)
        token += HALF * 64
        column = gl.multiple_of(pair * pair_stride, 128)
        if RUNS:
            run_scales = x_scales + _rows(token, tokens, TILE) * (depth // 256)
            left, right = _accumulate_runs(ring, step, depth // 128, run_scales, HALF)
        else:
            token_scale = gl.load(x_scales + _rows(token, tokens, TILE))[:, None]
            left, right = _accumulate(ring, step, depth // 128, HALF)
            left, right = left * token_scale, right * token_scale
        step += depth // 128
        if ADDS:
            for side in gl.static_range(2):
                update = (right if side else left) * gl.load(w_scales + column + side * 128 + _columns())
                update = TAIL(update, token, column + side * 128, tokens, pairs, extras)
                wait_filled(ring[3], step)
                total = _old_values(ring[1 + HALF], out, step).load(TILE).to(gl.float32) + update
                store_through(staging.index(HALF), out, (token, column + side * 128), total)
                release(ring[4], step)
                step += 1
        else:
            left *= gl.load(w_scales + left_start + column + _columns())
            right *= gl.load(w_scales + right_start + column + _columns())
            TAIL(left, right, staging.index(HALF), out, token, column, tokens, pairs, extras)
    tma.store_wait(0)


@jit
def _matmul(
    x: gl.tensor,
    x_scales: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    out: gl.tensor,
    tokens: int,
    width: int,
    depth: int,
    pair_stride: int,
    left_start: int,
    right_start: int,
    extras: gl.tuple,
    TAIL: gl.constexpr,
    ADDS: gl.constexpr,
    RUNS: gl.constexpr,
) -> None:
    ring = (
        gl.allocate_shared_memory(gl.int8, [STAGES, 128, 128], x.layout),
        gl.allocate_shared_memory(gl.int8, [STAGES, 128, 128], w.layout),
        gl.allocate_shared_memory(gl.int8, [STAGES, 128, 128], w.layout),
        barriers(STAGES, 1),
        barriers(STAGES, 2),
    )
    staging = gl.allocate_shared_memory(out.dtype, [2, 64, 128], out.layout)
    scales = (x_scales, w_scales)
    shape = (tokens, width // 256, depth, pair_stride, left_start, right_start)
    gl.warp_specialize(
        [
            (_consume, (ring, staging, scales, out, shape, extras, TAIL, ADDS, RUNS, gl.constexpr(0))),
            (_consume, (ring, staging, scales, out, shape, extras, TAIL, ADDS, RUNS, gl.constexpr(1))),
            (_produce, (ring, x, w, out, shape, ADDS)),
        ],
        [4, 1],
        [240, 24],
    )


@jit
def _halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return gl.split(x.reshape(64, 2, x.shape[1] // 2).permute(0, 2, 1))


@jit
def _beside(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.join(a, b).permute(0, 2, 1).reshape(64, 2 * a.shape[1])


@jit
def _pieces(x: gl.tensor) -> tuple[gl.tensor, ...]:
    low, high = _halves(x)
    a, b = _halves(low)
    c, d = _halves(high)
    return (
        gl.convert_layout(a, PIECE, assert_trivial=True),
        gl.convert_layout(b, PIECE, assert_trivial=True),
        gl.convert_layout(c, PIECE, assert_trivial=True),
        gl.convert_layout(d, PIECE, assert_trivial=True),
    )


@jit
def _turn(a: gl.tensor, b: gl.tensor, table: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    cos, sin = gl.load(table).to(gl.float32), gl.load(table + 48).to(gl.float32)
    return a * cos - b * sin, a * sin + b * cos


@jit
def _norm_and_rope(head: gl.tensor, weight: gl.tensor, table: gl.tensor, eps: float) -> gl.tensor:
    head *= gl.rsqrt(gl.sum(head * head, 1) / 128 + eps)[:, None]
    low, high = _halves(head * gl.load(weight + _columns()).to(gl.float32))
    # Channel i turns with channel i + 48. In pieces of 16, both sit in one thread's registers.
    p0, p1, p2, p3 = _pieces(low)
    p4, p5, p6, p7 = _pieces(high)
    p0, p3 = _turn(p0, p3, table)
    p1, p4 = _turn(p1, p4, table + 16)
    p2, p5 = _turn(p2, p5, table + 32)
    head = _beside(_beside(_beside(p0, p1), _beside(p2, p3)), _beside(_beside(p4, p5), _beside(p6, p7)))
    return gl.convert_layout(head, TILE, assert_trivial=True)


@jit
def _heads_tail(
    left: gl.tensor,
    right: gl.tensor,
    staging: gl.tensor,
    out: gl.tensor,
    token: gl.tensor,
    column: gl.tensor,
    tokens: int,
    pairs: int,
    extras: gl.tuple,
) -> None:
    weights, cos_sin, eps = extras
    part = 3 * column // (pairs * 256)  # Q, K or V
    table = cos_sin + _rows(token, tokens, PIECE)[:, None] * 96 + gl.arange(0, 16, gl.SliceLayout(0, PIECE))[None, :]
    if part < 2:
        left = _norm_and_rope(left, weights + part * 128, table, eps)
    store_through(staging, out, (token, column), left)
    if part < 2:
        right = _norm_and_rope(right, weights + part * 128, table, eps)
    store_through(staging, out, (token, column + 128), right)


@jit
def _swiglu_tail(
    gate: gl.tensor,
    up: gl.tensor,
    staging: gl.tensor,
    out: gl.tensor,
    token: gl.tensor,
    column: gl.tensor,
    tokens: int,
    pairs: int,
    extras: gl.tuple,
) -> None:
    divisor = 1.0 + gl.exp2(gate * -1.4426950408889634)
    sigmoid = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], gl.float32, True, 1)
    store_through(staging, out, (token, column), gate * sigmoid * up)


@jit
def _gate_tail(
    update: gl.tensor, token: gl.tensor, column: gl.tensor, tokens: int, pairs: int, extras: gl.tuple
) -> gl.tensor:
    gates, index = extras
    starts = gl.load(index + _rows(token, tokens, TILE)) * (pairs * 256)
    return update * gl.load((gates + (starts + column))[:, None] + _columns()).to(gl.float32)


def _launch(
    out: Tensor,
    x: Quantized,
    w: Quantized,
    tail: Any,
    extras: tuple[Any, ...],
    pairing: tuple[int, ...] = (256, 0, 128),
) -> None:
    """Pair `i` multiplies by the weight rows that start at `left + i * stride` and `right + i * stride`."""
    tokens, depth = x.values.shape
    _matmul[(processors(out.device),)](
        tiles(x.values, 128, 128),
        x.scales,
        tiles(w.values, 128, 128),
        w.scales,
        tiles(out, 64, 128),
        tokens,
        len(w.values),
        depth,
        *pairing,
        extras,
        tail,
        tail is _gate_tail,
        x.scales.shape[1] > 1,
        num_warps=4,
        maxnreg=168,
    )


def project_heads_(out: Tensor, x: Quantized, w: Quantized, rotary: Rotary) -> None:
    """Fill `out` with Q, K and V side by side, Q and K normed and rotated."""
    cos_sin = rotary.matrices[..., 0].transpose(1, 2).contiguous()
    _launch(out, x, w, _heads_tail, (rotary.weights, cos_sin, rotary.eps))


def project_swiglu_(out: Tensor, x: Quantized, w: Quantized, gate_first: bool) -> None:
    half = len(w.values) // 2
    _launch(out, x, w, _swiglu_tail, (), (128, 0, half) if gate_first else (128, half, 0))


def project_residual_(stream: Tensor, x: Quantized, w: Quantized, gate: Gate) -> None:
    """`stream += gate * (x @ w.T)`, for `x` with one scale a row or one a rotation."""
    _launch(stream, x, w, _gate_tail, (gate.table, gate.rows.index))


def _project_torch(x: Quantized, w: Quantized) -> Tensor:
    inputs = (x.values.view(len(x.values), x.scales.shape[1], -1).double() * x.scales[..., None]).flatten(1)
    return (inputs @ (w.values.double() * w.scales).T).float()


def project_heads_torch_(out: Tensor, x: Quantized, w: Quantized, rotary: Rotary) -> None:
    qkv = _project_torch(x, w).view(len(out), 3, -1, 128)
    turning = 2 * rotary.matrices.shape[1]
    for part, weight in enumerate(rotary.weights):
        qkv[:, part] = torch.nn.functional.rms_norm(qkv[:, part], (128,), weight.float(), rotary.eps)
        pairs = qkv[:, part, :, :turning].unflatten(2, (2, -1))
        pairs.copy_(torch.einsum("tpij,thjp->thip", rotary.matrices.float(), pairs))
    out.copy_(qkv.flatten(1))


def project_swiglu_torch_(out: Tensor, x: Quantized, w: Quantized, gate_first: bool) -> None:
    out.copy_(swiglu_torch(_project_torch(x, w), gate_first))


def project_residual_torch_(stream: Tensor, x: Quantized, w: Quantized, gate: Gate) -> None:
    add_gated_torch_(stream, _project_torch(x, w), gate)
