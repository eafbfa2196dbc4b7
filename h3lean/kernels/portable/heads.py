"""RMS norm and RoPE of Q and K in one pass, which also moves the projection to its place."""

from __future__ import annotations

import comfy_kitchen
from torch import Tensor

from ...geometry import ceil_div, power_of_two
from ..contracts import expect, require
from ..language import jit, tl
from ..operands import Rotary, split_heads

TOKENS_PER_PROGRAM = 16


@jit
def _finish_heads(
    x: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    matrices: tl.tensor,
    eps: float,
    tokens: int,
    heads: int,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """A head's first PAIRS channels rotate with the next PAIRS, and the rest stay."""
    rows, part = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    columns = tl.arange(0, COLUMNS)[None, :]
    rotated, unrotated = (rows < tokens) & (columns < PAIRS), (rows < tokens) & (columns < WIDTH - 2 * PAIRS)
    gains = weights + tl.minimum(part, 1) * WIDTH + columns
    gain_a = tl.load(gains, columns < PAIRS).to(tl.float32)
    gain_b = tl.load(gains + PAIRS, columns < PAIRS).to(tl.float32)
    gain_rest = tl.load(gains + 2 * PAIRS, columns < WIDTH - 2 * PAIRS).to(tl.float32)
    entries = tl.arange(0, 4 * COLUMNS)[None, :]
    matrix = tl.load(matrices + rows * (4 * PAIRS) + entries, (rows < tokens) & (entries < 4 * PAIRS))
    from_a, from_b = tl.split(matrix.to(tl.float32).reshape(ROWS, COLUMNS, 2, 2))
    a_to_a, a_to_b = tl.split(from_a)
    b_to_a, b_to_b = tl.split(from_b)
    for head in tl.range(heads, num_stages=3):
        offsets = (
            rows * PARTS * heads + (PARTS * head + part if INTERLEAVED else part * heads + head)
        ) * WIDTH + columns
        a = tl.load(x + offsets, rotated, 0.0).to(tl.float32)
        b = tl.load(x + offsets + PAIRS, rotated, 0.0).to(tl.float32)
        rest = tl.load(x + offsets + 2 * PAIRS, unrotated, 0.0).to(tl.float32)
        if part < 2:
            inverse_rms = tl.rsqrt(tl.sum(a * a + b * b + rest * rest, 1) / WIDTH + eps)[:, None]
            a, b, rest = a * inverse_rms * gain_a, b * inverse_rms * gain_b, rest * inverse_rms * gain_rest
            a, b = a * a_to_a + b * b_to_a, a * a_to_b + b * b_to_b
        tl.store(out + offsets, a, rotated)
        tl.store(out + offsets + PAIRS, b, rotated)
        tl.store(out + offsets + 2 * PAIRS, rest, unrotated)


def finish_heads(x: Tensor, rotary: Rotary, out: Tensor | None, interleaved: bool, parts: int = 3) -> Tensor:
    """Into a contiguous `out`, or in place, with the same bits. `interleaved`: the parts alternate head by head."""
    x, width, pairs = x.contiguous(), rotary.weights.shape[1], rotary.matrices.shape[1]
    tokens, heads, matrices = x.shape[0], x.shape[1] // (parts * width), rotary.matrices.contiguous()
    moved, out = (2, x) if out is None else (parts, out)
    require(2 * pairs <= width, "RoPE within a head")
    expect("the projection", x, (tokens, parts * heads * width))
    expect("its place", out, x.shape)
    expect("the gains of Q and K", rotary.weights, (2, width))
    expect("RoPE's matrices", matrices, (tokens, pairs, 2, 2))
    _finish_heads[ceil_div(tokens, TOKENS_PER_PROGRAM), moved](
        x,
        out,
        rotary.weights,
        matrices,
        rotary.eps,
        tokens,
        heads,
        WIDTH=width,
        PAIRS=pairs,
        COLUMNS=power_of_two(max(pairs, width - 2 * pairs)),
        ROWS=TOKENS_PER_PROGRAM,
        PARTS=parts,
        INTERLEAVED=interleaved,
        enable_fp_fusion=False,  # or a head's rounding could depend on its place in an unrolled loop
    )
    return out


def finish_heads_kitchen(x: Tensor, rotary: Rotary, out: Tensor | None, interleaved: bool, parts: int = 3) -> Tensor:
    out = x if out is None else out.copy_(x)
    q, k, *_ = split_heads(out[None], rotary.weights.shape[1], interleaved, parts)
    matrices, rotary_dim = rotary.matrices[None, :, None], 2 * rotary.matrices.shape[1]
    comfy_kitchen.rms_rope_split_half_(q, k, matrices, *rotary.weights, epsilon=rotary.eps, rot_dim=rotary_dim)
    return out
