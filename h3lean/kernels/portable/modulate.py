"""RMS norm and modulation in one pass."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ...geometry import power_of_two
from ..contracts import expect, expect_tables
from ..language import jit, tl
from ..operands import Norm


@jit
def _modulate(
    x: tl.tensor,
    out: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    index: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + token * WIDTH + columns, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    table = tl.load(index + token) * WIDTH + columns
    values = values * tl.load(gain + table, inside).to(tl.float32) + tl.load(shift + table, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, values, inside)


def modulate(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    tokens, width = x.shape
    expect("the residual", x, x.shape)
    expect_tables(norm, tokens, width)
    out = torch.empty_like(x, dtype=dtype)
    _modulate[(tokens,)](
        x, out, norm.gain, norm.shift, norm.rows.index, norm.eps, WIDTH=width, BLOCK=power_of_two(width), num_warps=8
    )
    return out


def modulate_torch(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    out = functional.rms_norm(x, x.shape[1:], eps=norm.eps)
    for start, stop, row in norm.rows.runs:
        torch.addcmul(norm.shift[row], out[start:stop], norm.gain[row], out=out[start:stop])
    return out.to(dtype)
