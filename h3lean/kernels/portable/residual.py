"""The gated residual update, in place."""

from __future__ import annotations

from torch import Tensor

from ...geometry import ceil_div
from ..contracts import expect, expect_tables
from ..language import jit, tl
from ..operands import Gate

BLOCK = 2048


@jit
def _add_gated(
    x: tl.tensor, update: tl.tensor, gate: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = token * WIDTH + columns
    factor = tl.load(gate + tl.load(index + token) * WIDTH + columns, inside).to(tl.float32)
    total = tl.load(x + offsets, inside).to(tl.float32) + factor * tl.load(update + offsets, inside).to(tl.float32)
    tl.store(x + offsets, total, inside)


def add_gated_(x: Tensor, update: Tensor, gate: Gate) -> None:
    (tokens, width), update = x.shape, update.contiguous()
    expect("the residual", x, x.shape)
    expect("the update", update, x.shape)
    expect_tables(gate, tokens, width)
    _add_gated[tokens, ceil_div(width, BLOCK)](x, update, gate.table, gate.rows.index, WIDTH=width, BLOCK=BLOCK)


def add_gated_torch_(x: Tensor, update: Tensor, gate: Gate) -> None:
    for start, stop, row in gate.rows.runs:
        x[start:stop].addcmul_(update[start:stop], gate.table[row])
