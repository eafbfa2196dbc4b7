"""ConvRot's input side in one pass: optional norm and modulation, rotation, rounding to INT8.

The 256-wide rotation is H4 (x) H64. Each quarter of a run goes through H64 on
the tensor cores, and H4 then mixes the four quarters in registers.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...geometry import ROTATION, ceil_div, power_of_two
from ..contracts import HALVES, expect, expect_rounded, expect_tables, require
from ..language import jit, tl
from ..operands import Norm, Quantized
from .modulate import modulate_torch

ROWS_PER_PROGRAM = 4  # enough to pay for building the matrix
RUNS_PER_PROGRAM = 64


@jit
def hadamard64(dtype: tl.constexpr) -> tl.tensor:
    """One factor of -1 for each base-4 digit in which row and column add up to 3."""
    differing = tl.arange(0, 64)[:, None] ^ tl.arange(0, 64)[None, :]
    both = differing & (differing >> 1)
    odd = (both ^ (both >> 2) ^ (both >> 4)) & 1
    return (1 - 2 * odd).to(tl.float32).to(dtype)


@jit
def _load_quarters(pointers: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, ...]:
    return (
        tl.load(pointers, inside, 0.0),
        tl.load(pointers + 64, inside, 0.0),
        tl.load(pointers + 128, inside, 0.0),
        tl.load(pointers + 192, inside, 0.0),
    )


@jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.abs(a), tl.abs(b), propagate_nan=tl.PropagateNan.ALL)


@jit
def _rotate(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, h: tl.tensor) -> tuple[tl.tensor, ...]:
    """The quarters at 16 times their size, and their magnitudes as integers, among which NaN is largest."""
    a, b, c, d = tl.dot(a, h), tl.dot(b, h), tl.dot(c, h), tl.dot(d, h)
    total = (a + b) + (c + d)
    a, b, c, d = total - 2 * d, total - 2 * c, total - 2 * b, total - 2 * a
    return a, b, c, d, larger(larger(a, b), larger(c, d)).to(tl.int32, bitcast=True)


@jit
def round_to_int8(x: tl.tensor) -> tl.tensor:
    # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, far cheaper than a conversion.
    return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@jit
def _store_quarters(
    pointers: tl.tensor, inside: tl.tensor, a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, peak: tl.tensor
) -> None:
    factor = 127.0 / tl.maximum(peak, 1e-30)
    tl.store(pointers, round_to_int8(a * factor), inside)
    tl.store(pointers + 64, round_to_int8(b * factor), inside)
    tl.store(pointers + 128, round_to_int8(c * factor), inside)
    tl.store(pointers + 192, round_to_int8(d * factor), inside)


@jit
def _modulated(x: tl.tensor, inverse_rms: tl.tensor, gain: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return (x * inverse_rms * gain.to(tl.float32) + shift.to(tl.float32)).to(gain.dtype)


@jit
def _quantize_rows(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    index: tl.tensor,
    eps: float,
    tokens: int,
    WIDTH: tl.constexpr,
    RUNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    h = hadamard64(x.dtype.element_ty)
    runs = tl.arange(0, RUNS)[:, None]
    columns = runs * 256 + tl.arange(0, 64)[None, :]
    inside = runs < WIDTH // 256
    first = tl.program_id(0) * ROWS
    for token in tl.range(first, tl.minimum(first + ROWS, tokens)):
        start = tl.cast(token, tl.int64) * WIDTH
        a, b, c, d = _load_quarters(x + start + columns, inside)
        if gain is not None:
            a32, b32, c32, d32 = a.to(tl.float32), b.to(tl.float32), c.to(tl.float32), d.to(tl.float32)
            inverse_rms = tl.rsqrt(tl.sum(a32 * a32 + b32 * b32 + c32 * c32 + d32 * d32) / WIDTH + eps)
            table = tl.load(index + token) * WIDTH + columns
            gains, shifts = _load_quarters(gain + table, inside), _load_quarters(shift + table, inside)
            a = _modulated(a32, inverse_rms, gains[0], shifts[0])
            b = _modulated(b32, inverse_rms, gains[1], shifts[1])
            c = _modulated(c32, inverse_rms, gains[2], shifts[2])
            d = _modulated(d32, inverse_rms, gains[3], shifts[3])
        p, q, r, s, magnitudes = _rotate(a, b, c, d, h)
        peak = tl.max(tl.max(magnitudes, 1), 0).to(tl.float32, bitcast=True)
        _store_quarters(values + start + columns, inside, p, q, r, s, peak)
        tl.store(scales + token, peak / (127.0 * 16.0))


@jit
def _quantize_runs(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tokens: int,
    x_stride: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    run = tl.program_id(1)
    columns = run * 256 + tl.arange(0, 64)[None, :]
    inside = rows[:, None] < tokens
    a, b, c, d = _load_quarters(x + rows[:, None] * x_stride + columns, inside)
    p, q, r, s, magnitudes = _rotate(a, b, c, d, hadamard64(x.dtype.element_ty))
    peak = tl.max(magnitudes, 1).to(tl.float32, bitcast=True)
    _store_quarters(values + rows[:, None] * WIDTH + columns, inside, p, q, r, s, peak[:, None])
    tl.store(scales + rows * (WIDTH // 256) + run, peak / (127.0 * 16.0), rows < tokens)


def quantize_rows(x: Tensor, norm: Norm | None = None) -> Quantized:
    """One scale a row, as the ConvRot format has it."""
    tokens, width = x.shape
    require(width % ROTATION == 0, "rows of whole rotations")
    expect("the rows to round", x, x.shape)
    if norm:
        expect_tables(norm, tokens, width)
    out = Quantized.empty(tokens, width, 1, x.device)
    runs = max(16, power_of_two(width // ROTATION))
    tables = (norm.gain, norm.shift, norm.rows.index, norm.eps) if norm else (None, None, None, 0.0)
    _quantize_rows[(ceil_div(tokens, ROWS_PER_PROGRAM),)](
        x,
        out.values,
        out.scales,
        *tables,
        tokens,
        WIDTH=width,
        RUNS=runs,
        ROWS=ROWS_PER_PROGRAM,
        num_warps=runs // 16,
        num_stages=1,
    )
    return out


def quantize_runs_(out: Quantized, x: Tensor) -> None:
    """One scale a rotation, so that head groups can fill their columns of `out` independently."""
    tokens, width = x.shape
    expect("the rows to round", x, (tokens, width // ROTATION * ROTATION), HALVES, rows_apart=True)
    expect_rounded("their place", out, x.shape, width // ROTATION, rows_apart=True)
    require(out.values.stride(0) == out.scales.stride(0) * ROTATION, "a scale for each rotation of a row")
    _quantize_runs[ceil_div(tokens, RUNS_PER_PROGRAM), width // ROTATION](
        x, out.values, out.scales, tokens, x.stride(0), WIDTH=out.values.stride(0), ROWS=RUNS_PER_PROGRAM
    )


def hadamard(size: int) -> Tensor:
    """ConvRot's orthogonal matrix: the Kronecker power of ones with -1 on the anti-diagonal."""
    h4 = 0.5 - torch.eye(4).flip(0)
    return functools.reduce(torch.kron, [h4] * (size.bit_length() // 2))


def quantize_torch(x: Tensor, norm: Norm | None = None, scales: int = 1) -> Quantized:
    if norm:
        x = modulate_torch(x.float(), norm, x.dtype)
    rotated = (x.float().reshape(-1, ROTATION) @ hadamard(ROTATION).to(x.device)).view(len(x), scales, -1)
    steps = rotated.abs().amax(2, keepdim=True) / 127
    return Quantized((rotated / steps.clamp(min=1e-30)).round().to(torch.int8).flatten(1), steps.flatten(1))
