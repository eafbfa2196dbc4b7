"""RMS norm and RoPE of Q and K in one pass, which also moves the projection to its place."""

from __future__ import annotations

import comfy_kitchen
from torch import Tensor

from ..geometry import ceil_div, power_of_two
from .language import jit, tl
from .operands import Rotary, split_heads

BLOCK = 2048


@jit
def _finish_heads(
    x: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    matrices: tl.tensor,
    eps: float,
    heads: int,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    HALF: tl.constexpr,
    SLOTS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    MOVES: tl.constexpr,
) -> None:
    """A slot is one head of Q, K or V. Its first PAIRS channels turn with the next PAIRS, and the rest stay."""
    token = tl.program_id(0).to(tl.int64)
    slots, columns = tl.program_id(1) * SLOTS + tl.arange(0, SLOTS)[:, None], tl.arange(0, HALF)[None, :]
    part = slots % 3 if INTERLEAVED else slots // heads
    inside = (slots < 3 * heads) & (part < (3 if MOVES else 2))
    turning, staying = inside & (columns < PAIRS), inside & (columns < WIDTH - 2 * PAIRS)
    places = (token * 3 * heads + slots) * WIDTH + columns
    a = tl.load(x + places, turning, 0.0).to(tl.float32)
    b = tl.load(x + places + PAIRS, turning, 0.0).to(tl.float32)
    rest = tl.load(x + places + 2 * PAIRS, staying, 0.0).to(tl.float32)

    inverse_rms = tl.rsqrt(tl.sum(a * a + b * b + rest * rest, 1) / WIDTH + eps)[:, None]
    gains = weights + tl.minimum(part, 1) * WIDTH + columns
    normed_a = a * inverse_rms * tl.load(gains, turning, 0.0).to(tl.float32)
    normed_b = b * inverse_rms * tl.load(gains + PAIRS, turning, 0.0).to(tl.float32)
    normed_rest = rest * inverse_rms * tl.load(gains + 2 * PAIRS, staying, 0.0).to(tl.float32)
    entries = tl.arange(0, 4 * HALF)
    matrix = tl.load(matrices + token * 4 * PAIRS + entries, entries < 4 * PAIRS, 0.0).to(tl.float32)
    for_a, for_b = tl.split(matrix.reshape(1, HALF, 2, 2))
    a_to_a, a_to_b = tl.split(for_a)
    b_to_a, b_to_b = tl.split(for_b)
    tl.store(out + places, tl.where(part < 2, normed_a * a_to_a + normed_b * b_to_a, a), turning)
    tl.store(out + places + PAIRS, tl.where(part < 2, normed_a * a_to_b + normed_b * b_to_b, b), turning)
    tl.store(out + places + 2 * PAIRS, tl.where(part < 2, normed_rest, rest), staying)


def finish_heads(x: Tensor, rotary: Rotary, out: Tensor | None, interleaved: bool) -> Tensor:
    """Into a contiguous `out`, or in place. `interleaved`: Q, K and V alternate head by head."""
    x, width, pairs = x.contiguous(), rotary.weights.shape[1], rotary.matrices.shape[1]
    (tokens, columns), moves = x.shape, out is not None
    heads, half = columns // (3 * width), power_of_two(max(pairs, width - 2 * pairs))
    slots, out = BLOCK // (2 * half), x if out is None else out
    _finish_heads[tokens, ceil_div((3 if moves or interleaved else 2) * heads, slots)](
        x,
        out,
        rotary.weights,
        rotary.matrices.contiguous(),
        rotary.eps,
        heads,
        width,
        pairs,
        half,
        slots,
        interleaved,
        moves,
        num_warps=2,
    )
    return out


def finish_heads_kitchen(x: Tensor, rotary: Rotary, out: Tensor | None, interleaved: bool) -> Tensor:
    out = x if out is None else out.copy_(x)
    q, k, _ = split_heads(out[None], rotary.weights.shape[1], interleaved)
    matrices, turning = rotary.matrices[None, :, None], 2 * rotary.matrices.shape[1]
    comfy_kitchen.rms_rope_split_half_(q, k, matrices, *rotary.weights, epsilon=rotary.eps, rot_dim=turning)
    return out
