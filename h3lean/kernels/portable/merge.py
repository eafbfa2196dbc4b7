"""A LoRA merged into rotated INT8 weights in place, without making floats of them.

A Turbo LoRA moves a weight by a five-hundredth of a step, which rounding to nearest would erase. So each weight
rounds up or down by chance, and is right on average. The chance is fixed: the same merge gives the same bits.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...geometry import ROTATION
from ..contracts import HALVES, expect, expect_rounded, require
from ..language import jit, tl
from ..operands import Quantized
from .quantize import hadamard, round_to_int8

RANK_STEP = 64
ROWS, COLUMNS = 64, 128
LARGEST = 127.0


@jit
def _merge(
    values: tl.tensor,
    scales: tl.tensor,
    peaks: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    draws: tl.tensor,
    rank: int,
    width: int,
    ROUNDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Finds each merged row's peak, or else `ROUNDS` the rows to those peaks."""
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    places, steps = values + rows[:, None] * width + columns[None, :], rank // RANKS
    merged = tl.load(places).to(tl.float32) * tl.load(scales + rows)[:, None]
    change = tl.zeros((ROWS, COLUMNS), tl.float32)  # apart, since tensor cores truncate their sums
    for step in range(steps):
        ranks = step * RANKS + tl.arange(0, RANKS)
        left = tl.load(up + rows[:, None] * (steps * RANKS) + ranks[None, :])
        change = tl.dot(left, tl.load(down + ranks[:, None] * width + columns[None, :]), change)
    merged += change
    if ROUNDS:
        factor = 127.0 / tl.maximum(tl.load(peaks + rows).to(tl.float32, bitcast=True), 1e-30)
        times, plus = tl.load(draws + width + 2 * rows), tl.load(draws + width + 2 * rows + 1)
        bits = (tl.load(draws + columns)[None, :] * times[:, None] + plus[:, None]).to(tl.uint32, bitcast=True)
        chance = (bits >> 9 | 0x3F800000).to(tl.float32, bitcast=True) - 1.5
        tl.store(places, round_to_int8(tl.minimum(tl.maximum(merged * factor[:, None] + chance, -127.0), 127.0)))
    else:  # as integers, among which NaN is largest
        tl.atomic_max(peaks + rows, tl.max(tl.abs(merged).to(tl.int32, bitcast=True), 1), sem="relaxed")


def merge_(weight: Quantized, down: Tensor, up: Tensor, peaks: Tensor | None = None) -> Tensor:
    """Adds `up @ down`. Returns the rows' peaks: given those, the same merge takes one pass in place of two."""
    (rows, width), rank, device = weight.values.shape, len(down), down.device
    require(rows % ROWS == width % ROTATION == rank % RANK_STEP == 0, "a weight and a LoRA of whole tiles")
    expect_rounded("the weight", weight, (rows, width), 1)
    expect("the LoRA's down", down, (rank, width), HALVES)
    expect("the LoRA's up", up, (rows, rank), (down.dtype,))
    passes = (False, True) if peaks is None else (True,)
    peaks = torch.zeros(rows, 1, device=device) if peaks is None else peaks
    operands = peaks.view(torch.int32), _rotated(down), up, _draws(width + 2 * rows, device), rank, width
    for rounds in passes:
        _merge[width // COLUMNS, rows // ROWS](
            weight.values,
            weight.scales,
            *operands,
            ROUNDS=rounds,
            ROWS=ROWS,
            COLUMNS=COLUMNS,
            RANKS=RANK_STEP,
            num_stages=2,
        )
    torch.div(peaks, LARGEST, out=weight.scales)
    return peaks


def merge_torch_(weight: Quantized, down: Tensor, up: Tensor) -> Tensor:
    rows, width = weight.values.shape
    merged = weight.values * weight.scales + up.float() @ _rotated(down).float()
    peaks, draws = merged.abs().amax(1, keepdim=True), _draws(width + 2 * rows, down.device).long()
    bits = (draws[:width] * draws[width::2, None] + draws[width + 1 :: 2, None]) % 2**32
    steps = merged * (LARGEST / peaks.clamp(min=1e-30)) + ((bits >> 9) / 2**23 - 0.5)
    weight.values.copy_(steps.clamp(-LARGEST, LARGEST).round())
    weight.scales.copy_(peaks / LARGEST)
    return peaks


def _rotated(down: Tensor) -> Tensor:
    return (down.view(-1, ROTATION) @ _rotation(down.device, down.dtype)).view(down.shape)


@functools.cache
def _rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    return hadamard(ROTATION).to(device, dtype)


@functools.cache
def _draws(count: int, device: torch.device) -> Tensor:
    """One for each column, and two for each row. The top bits of `column * row + row` are pairwise independent."""
    generator = torch.Generator().manual_seed(count)
    return torch.randint(-(2**31), 2**31, (count,), generator=generator, device="cpu").to(device, torch.int32)
