"""SwiGLU on the two halves of a projection, for weights whose library does not fuse it."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from ...geometry import ceil_div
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
    gate, up = _halves(both.contiguous(), gate_first)
    out = both.new_empty(gate.shape)
    _swiglu[len(out), ceil_div(out.shape[1], BLOCK)](gate, up, out, factor, out.shape[1], BLOCK)
    return out


def swiglu_torch(both: Tensor, gate_first: bool, factor: float = 1.0) -> Tensor:
    gate, up = _halves(both, gate_first)
    if factor == 1:
        return functional.silu(gate).mul_(up)
    return functional.silu(gate.float()).mul_(up).mul_(factor).to(both.dtype)
