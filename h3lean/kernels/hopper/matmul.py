"""Hopper's matrix product with each of a block's three epilogues fused onto it: launchers and torch twins.

Both operands are rotated INT8, or both are float16.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..operands import Gate, Quantized, Rotary, in_float64, split_heads
from ..portable.residual import add_gated_torch_
from ..portable.swiglu import swiglu_torch
from . import epilogues
from .matmul_loop import matmul
from .pipeline import processors, tiles

Operand = Quantized | Tensor


@dataclass(frozen=True)
class Weight:
    """The product is `x @ matrix.T + bias + x @ down.T @ up.T`. `up` may lack `down`'s last ranks."""

    matrix: Operand
    bias: Tensor | None = None
    down: Operand | None = None
    up: Tensor | None = None


def _launch(
    out: Tensor, x: Operand, w: Weight, epilogue: Any, extras: tuple[Any, ...], pairing: tuple[int, ...] = (256, 0, 128)
) -> None:
    """Pair `i` multiplies by the weight rows that start at `left + i * stride` and `right + i * stride`."""
    (inputs, input_scales), (weights, weight_scales) = _parts(x), _parts(w.matrix)
    (tokens, depth), deep = inputs.shape, 128 // inputs.itemsize
    lora: tuple[Any, ...] = None, None, 0
    if w.down is not None and w.up is not None:
        low = w.up.new_empty(tokens, len(_parts(w.down)[0]))
        _launch(low, x, Weight(w.down), epilogues.plain_epilogue, ())
        lora = tiles(low, 128, 64), tiles(w.up, 128, 64), w.up.shape[1]
    matmul[(processors(out.device),)](
        tiles(inputs, 128, deep),
        input_scales,
        tiles(weights, 128, deep),
        weight_scales,
        w.bias,
        *lora,
        tiles(out, 64, 128),
        tokens,
        weights.shape[0],
        depth,
        *pairing,
        extras,
        epilogue,
        epilogue is epilogues.gate_epilogue,
        input_scales is not None and input_scales.shape[1] > 1,
        num_warps=4,
        maxnreg=168,
    )


def _parts(x: Operand) -> tuple[Tensor, Tensor | None]:
    return (x.values, x.scales) if isinstance(x, Quantized) else (x, None)


def project_heads_(out: Tensor, x: Operand, parts: Sequence[Weight], rotary: Rotary, interleaved: bool = False) -> None:
    """Fill `out` with Q, K and V, the first two normed and rotated, from one weight for all or one each.

    `interleaved`: they alternate head by head.
    """
    head_dim = rotary.weights.shape[1]
    cos_sin = rotary.matrices[..., 0].transpose(1, 2).contiguous()
    epilogue = {64: epilogues.narrow_heads_epilogue, 128: epilogues.wide_heads_epilogue}[head_dim]
    part_width = head_dim if interleaved else out.shape[1] // 3
    for first_part, (columns, w) in enumerate(zip(out.chunk(len(parts), 1), parts, strict=True)):
        _launch(columns, x, w, epilogue, (rotary.weights, cos_sin, rotary.eps, part_width, first_part * part_width))


def project_swiglu_(out: Tensor, x: Operand, w: Weight, gate_first: bool) -> None:
    half = out.shape[1]
    _launch(out, x, w, epilogues.swiglu_epilogue, (), (128, 0, half) if gate_first else (128, half, 0))


def project_residual_(stream: Tensor, x: Operand, w: Weight, gate: Gate) -> None:
    """`stream += gate * product`. An INT8 `x` has one scale a row or one a rotation."""
    _launch(stream, x, w, epilogues.gate_epilogue, (gate.table, gate.rows.index))


def _project_torch(x: Operand, w: Weight) -> Tensor:
    product = in_float64(x) @ in_float64(w.matrix).T + (0 if w.bias is None else w.bias)
    if w.down is not None and w.up is not None:
        low = _project_torch(x, Weight(w.down)).to(w.up.dtype)
        product += low[:, : w.up.shape[1]].double() @ w.up.double().T
    return product.float()


def project_heads_torch_(
    out: Tensor, x: Operand, parts: Sequence[Weight], rotary: Rotary, interleaved: bool = False
) -> None:
    product = torch.cat([_project_torch(x, w) for w in parts], dim=1)
    head_dim, turning = rotary.weights.shape[1], 2 * rotary.matrices.shape[1]
    for heads, weight in zip(split_heads(product, head_dim, interleaved), rotary.weights, strict=False):
        heads.copy_(torch.nn.functional.rms_norm(heads, (head_dim,), weight.float(), rotary.eps))
        pairs = heads[..., :turning].unflatten(2, (2, -1))
        pairs.copy_(torch.einsum("tpij,thjp->thip", rotary.matrices.float(), pairs))
    out.copy_(product)


def project_swiglu_torch_(out: Tensor, x: Operand, w: Weight, gate_first: bool) -> None:
    out.copy_(swiglu_torch(_project_torch(x, w), gate_first))


def project_residual_torch_(stream: Tensor, x: Operand, w: Weight, gate: Gate) -> None:
    add_gated_torch_(stream, _project_torch(x, w), gate)
