"""The input of a causal convolution in one pass: group norm by frame, SiLU and padding.

Channels come last in memory, as cuDNN wants them.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...geometry import power_of_two
from ..contracts import expect, require
from ..language import jit, tl

GROUPS = 32
PARTS = 32  # of a frame, each summed by one program
BLOCK = 4096


@dataclass(frozen=True)
class GroupNorm:
    weight: Tensor
    bias: Tensor
    eps: float


@jit
def _sum_groups(
    x: tl.tensor, sums: tl.tensor, tokens: int, CHANNELS: tl.constexpr, GROUPS: tl.constexpr, PIXELS: tl.constexpr
) -> None:
    """Of a frame's `tokens` pixels."""
    part, parts, frame = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    total, squares = tl.zeros([PIXELS, CHANNELS], tl.float32), tl.zeros([PIXELS, CHANNELS], tl.float32)
    for first in tl.range(part * PIXELS, tokens, parts * PIXELS):
        pixels = (first + tl.arange(0, PIXELS))[:, None]
        offsets = (frame * tokens + pixels) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        values = tl.load(x + offsets, pixels < tokens, 0.0).to(tl.float32)
        total += values
        squares += values * values
    out = sums + (frame * parts + part) * 2 * GROUPS + tl.arange(0, GROUPS)
    tl.store(out, tl.sum(tl.sum(total, 0).reshape(GROUPS, CHANNELS // GROUPS), 1))
    tl.store(out + GROUPS, tl.sum(tl.sum(squares, 0).reshape(GROUPS, CHANNELS // GROUPS), 1))


@jit
def _reflected(place: tl.tensor, size: int) -> tl.tensor:
    return size - 1 - tl.abs(size - 1 - tl.abs(place))


@jit
def _pad(
    x: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    height: int,
    columns_in: int,
    before: int,
    front: int,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    PARTS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    row, time, item = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    frame, channels = item * (tl.num_programs(1) - front) + tl.maximum(time - front, 0), tl.arange(0, CHANNELS)
    if sums is not None:
        parts = sums + (frame * PARTS + tl.arange(0, PARTS)[:, None]) * 2 * GROUPS + tl.arange(0, GROUPS)[None, :]
        count = height * columns_in * (CHANNELS // GROUPS)
        mean = tl.sum(tl.load(parts), 0) / count
        inverse = tl.rsqrt(tl.maximum(tl.sum(tl.load(parts + GROUPS), 0) / count - mean * mean, 0.0) + eps)
        scale = tl.load(weight + channels).to(tl.float32).reshape(GROUPS, CHANNELS // GROUPS) * inverse[:, None]
        shift = tl.load(bias + channels).to(tl.float32) - (scale * mean[:, None]).reshape(CHANNELS)

    columns_out = before + columns_in + 1
    columns_read = tl.where(time >= front, columns_out, 0)
    source = x + (frame * height + _reflected(row - before, height)) * columns_in * CHANNELS
    target = out + ((item * tl.num_programs(1) + time) * tl.num_programs(0) + row) * columns_out * CHANNELS
    for first in tl.range(0, columns_out, PIXELS):
        columns = (first + tl.arange(0, PIXELS))[:, None]
        offsets, inside = _reflected(columns - before, columns_in) * CHANNELS + channels[None, :], columns < columns_out
        values = tl.load(source + offsets, columns < columns_read, 0.0).to(tl.float32)
        if sums is not None:
            values = values * scale.reshape(1, CHANNELS) + shift[None, :]
            values = tl.where(time >= front, values * tl.sigmoid(values), 0.0)
        tl.store(target + columns * CHANNELS + channels[None, :], values, inside)


def norm_and_pad(x: Tensor, norm: GroupNorm | None, before: int, front: int) -> Tensor:
    """Reflects `before` pixels above and left, and one below and right, behind `front` frames of zeros."""
    x = x.contiguous(memory_format=torch.channels_last_3d)
    batch, channels, frames, height, width = x.shape
    require(channels == power_of_two(channels) and GROUPS <= channels <= BLOCK, "a power of two of channels")
    require(min(height, width) > 1 >= before, "a row and a column to reflect")
    for affine in (norm.weight, norm.bias) if norm else ():
        expect("a group norm's weights", affine, (channels,))
    out = x.new_empty(batch, front + frames, before + height + 1, before + width + 1, channels)
    constants = {"CHANNELS": channels, "GROUPS": GROUPS, "PIXELS": BLOCK // channels}
    statistics: tuple[object, ...] = None, None, None, 0.0
    if norm:
        sums = x.new_empty(batch * frames, PARTS, 2, GROUPS, dtype=torch.float32)
        _sum_groups[PARTS, batch * frames](x, sums, height * width, **constants, num_warps=8)
        statistics = sums, norm.weight, norm.bias, norm.eps
    _pad[out.shape[2], front + frames, batch](
        x, out, *statistics, height, width, before, front, PARTS=PARTS, **constants
    )
    return out.movedim(4, 1)


def norm_and_pad_torch(x: Tensor, norm: GroupNorm | None, before: int, front: int) -> Tensor:
    frames = x.transpose(1, 2).flatten(0, 1)
    if norm:
        frames = functional.silu(functional.group_norm(frames, GROUPS, norm.weight, norm.bias, norm.eps))
    padded = functional.pad(frames, (before, 1, before, 1), mode="reflect").unflatten(0, (len(x), -1)).transpose(1, 2)
    return functional.pad(padded, (0, 0, 0, 0, front, 0))
