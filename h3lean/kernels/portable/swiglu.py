"""SwiGLU on the two halves of a projection, for weights whose library does not fuse it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ...geometry import ceil_div
from ..contracts import expect
from ..language import jit, tl

BLOCK = 2048


@jit
def _swiglu(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, factor: float, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    source = token * 2 * WIDTH + columns
    gates = tl.load(gate + source, inside).to(tl.float32)
    result = gates / (1.0 + tl.exp(-gates)) * tl.load(up + source, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, result * factor, inside)


def _halves(both: Tensor, gate_first: bool) -> tuple[Tensor, Tensor]:
    first, second = both.chunk(2, dim=1)
    return (first, second) if gate_first else (second, first)


def swiglu(both: Tensor, gate_first: bool, factor: float = 1.0) -> Tensor:
    both = both.contiguous()
    tokens, width = both.shape[0], both.shape[1] // 2
    expect("the expansion", both, (tokens, 2 * width))
    out = both.new_empty(tokens, width)
    _swiglu[tokens, ceil_div(width, BLOCK)](*_halves(both, gate_first), out, factor, WIDTH=width, BLOCK=BLOCK)
    return out


def swiglu_torch(both: Tensor, gate_first: bool, factor: float = 1.0) -> Tensor:
    gate, up = _halves(both, gate_first)
    if factor == 1:
        return functional.silu(gate).mul_(up)
    return functional.silu(gate.to(torch.float32, copy=True), inplace=True).mul_(up).mul_(factor).to(both.dtype)
