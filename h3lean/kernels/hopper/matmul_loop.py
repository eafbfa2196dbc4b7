"""Hopper's matrix product, INT8 or float16, up to the epilogue that stores its result.

A persistent program computes two 128 x 128 tiles that share their tokens: two
heads, a gate and its up projection, or two neighbours in the residual stream.
One warp feeds a ring of stages; two warpgroups of 64 tokens each consume it.
An unmerged LoRA's up projection follows through the same stages, into the same registers.
Plain Triton waits for every integer product before it starts the next.
"""

from __future__ import annotations

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from .pipeline import (
    FLOATS,
    INTEGERS,
    barriers,
    jit,
    load_tile,
    reinterpret,
    release,
    store_through,
    wait_emptied,
    wait_filled,
)

STAGES = gl.constexpr(4)
# The register layout of both of a warpgroup's results at once.
PAIR = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
BAND = gl.constexpr(16)


@jit
def _locate(tile: gl.tensor, tokens: int, pairs: int) -> tuple[gl.tensor, gl.tensor]:
    """First token and pair number. Tiles run in bands of token rows, which stay in L2 while the weights pass."""
    first = tile // (BAND * pairs) * BAND
    height = gl.minimum(gl.cdiv(tokens, 128) - first, BAND)
    within = tile % (BAND * pairs)
    return (first + within % height) * 128, within // height


@jit
def _old_values(weights: gl.tensor, out: gl.tensor, step: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    return reinterpret(weights, out.dtype, [2 * STAGES, 64, 128], out.layout).index(step % STAGES * 2 + HALF)


@jit
def _ring_for(ring: gl.tuple, source: gl.tensor) -> tuple[gl.tensor, ...]:
    """The same stages, holding tiles of another type."""
    inputs, weights, filled, emptied = ring
    deep: gl.constexpr = source.block_type.shape[1]
    inputs = reinterpret(inputs, source.dtype, [STAGES, 128, deep], source.layout)
    return inputs, reinterpret(weights, source.dtype, [2 * STAGES, 128, deep], source.layout), filled, emptied


@jit
def _feed(ring: gl.tuple, step: gl.tensor, x: gl.tensor, w: gl.tensor, starts: gl.tuple, depth: int) -> gl.tensor:
    inputs, weights, filled, emptied = ring
    token, left, right = starts
    for k in range(0, depth, inputs.shape[2]):
        wait_emptied(emptied, step)
        stage = step % STAGES
        mbarrier.expect(filled.index(stage), 3 * x.block_type.nbytes)
        load_tile(x, [token, k], filled.index(stage), inputs.index(stage))
        load_tile(w, [left, k], filled.index(stage), weights.index(2 * stage))
        load_tile(w, [right, k], filled.index(stage), weights.index(2 * stage + 1))
        step += 1
    return step


@jit
def _produce(
    ring: gl.tuple, x: gl.tensor, w: gl.tensor, lora: gl.tuple, out: gl.tensor, shape: gl.tuple, ADDS: gl.constexpr
) -> None:
    _, weights, filled, emptied = ring
    tokens, pairs, depth, pair_stride, left_start, right_start = shape
    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(tokens, 128) * pairs, gl.num_programs(0)):
        token, pair = _locate(tile, tokens, pairs)
        starts = token, left_start + pair * pair_stride, right_start + pair * pair_stride
        step = _feed(ring, step, x, w, starts, depth)
        if len(lora) > 0:
            step = _feed(_ring_for(ring, lora[0]), step, lora[0], lora[1], starts, lora[2])
        if ADDS:  # the old values of the result follow in two more stages, so that they too arrive ahead of need
            for side in gl.static_range(2):
                wait_emptied(emptied, step)
                arrival = filled.index(step % STAGES)
                mbarrier.expect(arrival, 2 * out.block_type.nbytes)
                load_tile(out, [token, pair * 256 + side * 128], arrival, _old_values(weights, out, step, 0))
                load_tile(out, [token + 64, pair * 256 + side * 128], arrival, _old_values(weights, out, step, 1))
                step += 1


@jit
def _multiply(
    ring: gl.tuple, step: gl.tensor, total: gl.tensor, ADD: gl.constexpr, HALF: gl.constexpr, SIDE: gl.constexpr
) -> gl.tensor:
    """By the left or right weights, or by both if SIDE is None."""
    inputs, weights, _, _ = ring
    if SIDE is None:
        tile = reinterpret(weights, weights.dtype, [STAGES, 256, weights.shape[2]], weights.layout).index(step % STAGES)
    else:
        tile = weights.index(step % STAGES * 2 + SIDE)
    x = inputs.index(step % STAGES).slice(HALF * 64, 64)
    return warpgroup_mma(x, tile.permute([1, 0]), total, use_acc=ADD, is_async=True)


@jit
def halves(x: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return gl.split(x.reshape(64, 2, x.shape[1] // 2).permute(0, 2, 1))


@jit
def _accumulate_floats(ring: gl.tuple, first: gl.tensor, steps: int, HALF: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Unlike integer products, these may be 256 wide, which reads the tokens once."""
    _, _, filled, emptied = ring
    wait_filled(filled, first)
    both = _multiply(ring, first, gl.zeros([64, 256], gl.float32, PAIR), False, HALF, None)
    for step in range(first + 1, first + steps):
        wait_filled(filled, step)
        both = _multiply(ring, step, both, True, HALF, None)
        warpgroup_mma_wait(1, deps=[both])
        release(emptied, step - 1)
    left, right = halves(warpgroup_mma_wait(0, deps=[both]))
    release(emptied, first + steps - 1)
    return gl.convert_layout(left, INTEGERS, assert_trivial=True), gl.convert_layout(
        right, INTEGERS, assert_trivial=True
    )


@jit
def _accumulate(ring: gl.tuple, first: gl.tensor, steps: int, HALF: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    _, _, filled, emptied = ring
    zeros = gl.zeros([64, 128], gl.int32, INTEGERS)
    wait_filled(filled, first)
    a = _multiply(ring, first, zeros, False, HALF, 0)
    b = _multiply(ring, first, zeros, False, HALF, 1)
    for step in range(first + 1, first + steps):
        wait_filled(filled, step)
        a = _multiply(ring, step, a, True, HALF, 0)
        warpgroup_mma_wait(1, deps=[b])
        release(emptied, step - 1)
        b = _multiply(ring, step, b, True, HALF, 1)
    left, right = warpgroup_mma_wait(0, deps=[a, b])
    release(emptied, first + steps - 1)
    return left.to(gl.float32), right.to(gl.float32)


@jit
def _accumulate_runs(
    ring: gl.tuple, first: gl.tensor, steps: int, scales: gl.tensor, HALF: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Each 256-deep run has its own scale, so it joins the total in float32."""
    _, _, filled, emptied = ring
    left = gl.zeros([64, 128], gl.float32, INTEGERS)
    right = gl.zeros([64, 128], gl.float32, INTEGERS)
    zeros = gl.zeros([64, 128], gl.int32, INTEGERS)
    for run in range(steps // 2):
        step = first + 2 * run
        scale = gl.load(scales + run)[:, None]
        wait_filled(filled, step)
        a = _multiply(ring, step, zeros, False, HALF, 0)
        wait_filled(filled, step + 1)
        a = _multiply(ring, step + 1, a, True, HALF, 0)
        left += warpgroup_mma_wait(0, deps=[a]).to(gl.float32) * scale
        b = _multiply(ring, step, zeros, False, HALF, 1)
        b = _multiply(ring, step + 1, b, True, HALF, 1)
        product = warpgroup_mma_wait(0, deps=[b])
        release(emptied, step)
        release(emptied, step + 1)
        right += product.to(gl.float32) * scale
    return left, right


@jit
def _add_floats(
    ring: gl.tuple, first: gl.tensor, steps: int, left: gl.tensor, right: gl.tensor, HALF: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    _, _, filled, emptied = ring
    a, b = gl.convert_layout(left, FLOATS, assert_trivial=True), gl.convert_layout(right, FLOATS, assert_trivial=True)
    for step in range(first, first + steps):
        wait_filled(filled, step)
        a, b = _multiply(ring, step, a, True, HALF, 0), _multiply(ring, step, b, True, HALF, 1)
        a, b = warpgroup_mma_wait(0, deps=[a, b])
        release(emptied, step)
    return gl.convert_layout(a, INTEGERS, assert_trivial=True), gl.convert_layout(b, INTEGERS, assert_trivial=True)


@jit
def columns() -> gl.tensor:
    return gl.arange(0, 128, gl.SliceLayout(0, INTEGERS))[None, :]


@jit
def rows(token: gl.tensor, tokens: int, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.minimum(token + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), tokens - 1)


@jit
def _scale_and_shift(product: gl.tensor, column: gl.tensor, scales: gl.tuple, biases: gl.tuple) -> gl.tensor:
    if len(scales) > 0:
        product *= gl.load(scales[1] + column + columns())
    if len(biases) > 0:
        product += gl.load(biases[0] + column + columns()).to(gl.float32)
    return product


@jit
def _consume(
    ring: gl.tuple,
    staging: gl.tensor,
    scales: gl.tuple,
    biases: gl.tuple,
    lora: gl.tuple,
    out: gl.tensor,
    shape: gl.tuple,
    extras: gl.tuple,
    EPILOGUE: gl.constexpr,
    ADDS: gl.constexpr,
    RUNS: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    """With ADDS, EPILOGUE returns an update for `out`; otherwise it stores both tiles. RUNS: a scale a rotation."""
    inputs, weights, filled, emptied = ring
    tokens, pairs, depth, pair_stride, left_start, right_start = shape
    ONE_BY_ONE: gl.constexpr = ADDS and len(lora) == 0  # scaling both tiles first would spill registers
    step, steps = 0, depth // inputs.shape[2]
    for tile in range(gl.program_id(0), gl.cdiv(tokens, 128) * pairs, gl.num_programs(0)):
        token, pair = _locate(tile, tokens, pairs)
        token += HALF * 64
        column = gl.multiple_of(pair * pair_stride, 128)
        if len(scales) == 0:
            left, right = _accumulate_floats(ring, step, steps, HALF)
        elif RUNS:
            run_scales = scales[0] + rows(token, tokens, INTEGERS) * (depth // 256)
            left, right = _accumulate_runs(ring, step, steps, run_scales, HALF)
        else:
            token_scale = gl.load(scales[0] + rows(token, tokens, INTEGERS))[:, None]
            left, right = _accumulate(ring, step, steps, HALF)
            left, right = left * token_scale, right * token_scale
        step += steps
        if not ONE_BY_ONE:
            left = _scale_and_shift(left, left_start + column, scales, biases)
            right = _scale_and_shift(right, right_start + column, scales, biases)
        if len(lora) > 0:
            lora_steps = gl.cdiv(lora[2], lora[0].block_type.shape[1])
            left, right = _add_floats(_ring_for(ring, lora[0]), step, lora_steps, left, right, HALF)
            step += lora_steps
        if ADDS:
            for side in gl.static_range(2):
                update = right if side else left
                if ONE_BY_ONE:
                    update = _scale_and_shift(update, column + side * 128, scales, biases)
                update = EPILOGUE(update, token, column + side * 128, tokens, pairs, extras)
                wait_filled(filled, step)
                total = _old_values(weights, out, step, HALF).load(INTEGERS).to(gl.float32) + update
                store_through(staging.index(HALF), out, (token, column + side * 128), total)
                release(emptied, step)
                step += 1
        else:
            EPILOGUE(left, right, staging.index(HALF), out, token, column, tokens, extras)
    tma.store_wait(0)


@jit
def matmul(
    x: gl.tensor,
    x_scales: gl.tensor,
    w: gl.tensor,
    w_scales: gl.tensor,
    bias: gl.tensor,
    low: gl.tensor,
    up: gl.tensor,
    rank: int,
    out: gl.tensor,
    tokens: int,
    width: int,
    depth: int,
    pair_stride: int,
    left_start: int,
    right_start: int,
    extras: gl.tuple,
    EPILOGUE: gl.constexpr,
    ADDS: gl.constexpr,
    RUNS: gl.constexpr,
) -> None:
    deep: gl.constexpr = x.block_type.shape[1]
    ring = (
        gl.allocate_shared_memory(x.dtype, [STAGES, 128, deep], x.layout),
        gl.allocate_shared_memory(w.dtype, [2 * STAGES, 128, deep], w.layout),
        barriers(STAGES, 1),
        barriers(STAGES, 2),
    )
    staging = gl.allocate_shared_memory(out.dtype, [2, 64, 128], out.layout)
    scales = () if x_scales is None else (x_scales, w_scales)
    biases = () if bias is None else (bias,)
    lora = () if low is None else (low, up, rank)
    shape = (tokens, width // 256, depth, pair_stride, left_start, right_start)
    gl.warp_specialize(
        [
            (
                _consume,
                (ring, staging, scales, biases, lora, out, shape, extras, EPILOGUE, ADDS, RUNS, gl.constexpr(0)),
            ),
            (
                _consume,
                (ring, staging, scales, biases, lora, out, shape, extras, EPILOGUE, ADDS, RUNS, gl.constexpr(1)),
            ),
            (_produce, (ring, x, w, lora, out, shape, ADDS)),
        ],
        [4, 1],
        [240, 24],
    )
