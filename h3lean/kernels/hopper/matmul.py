"""Hopper's matrix product with each of a block's three epilogues fused onto it: launchers and torch twins.

Both operands are rotated INT8, or both are float16.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ...geometry import ROTATION
from ..contracts import HALVES, expect, expect_rounded, expect_tables, require
from ..operands import Gate, Quantized, Rotary, in_float64, split_heads
from ..portable.residual import add_gated_torch_
from ..portable.swiglu import swiglu_torch
from . import epilogues
from .matmul_loop import matmul
from .pipeline import sm_count, tiles

Operand = Quantized | Tensor

# By RoPE's matrices, which are the same for all blocks and head groups.
_cos_sin = WeakTensorKeyDictionary()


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
    _check(out, x, w, outputs=out.shape[1] * ROTATION // pairing[0])
    lora: tuple[Any, ...] = None, None, 0
    if w.down is not None and w.up is not None:
        low = w.up.new_empty(tokens, len(_parts(w.down)[0]))
        _launch(low, x, Weight(w.down), epilogues.plain_epilogue, ())
        lora = tiles(low, 128, 64), tiles(w.up, 128, 64), w.up.shape[1]
    matmul[(sm_count(out.device),)](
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
        EPILOGUE=epilogue,
        ADDS=epilogue is epilogues.gate_epilogue,
        RUNS=input_scales is not None and input_scales.shape[1] > 1,
        num_warps=4,
        maxnreg=168,
    )


def _check(out: Tensor, x: Operand, w: Weight, outputs: int) -> None:
    tokens, depth = _parts(x)[0].shape
    require(outputs % ROTATION == depth % ROTATION == 0, "a weight of whole pairs of tiles")
    require(isinstance(x, Quantized) == isinstance(w.matrix, Quantized), "both operands in INT8, or neither")
    expect("the result", out, (tokens, out.shape[1]), HALVES, rows_apart=True)
    if isinstance(x, Quantized) and isinstance(w.matrix, Quantized):
        expect_rounded("the input", x, (tokens, depth), 1 if x.scales.shape[1] == 1 else depth // ROTATION)
        expect_rounded("the weight", w.matrix, (outputs, depth), 1)
    else:
        expect("the input", _parts(x)[0], (tokens, depth), (out.dtype,), rows_apart=True)
        expect("the weight", _parts(w.matrix)[0], (outputs, depth), (out.dtype,))
    if w.bias is not None:
        expect("the bias", w.bias[:outputs], (outputs,))
    if w.up is not None:
        expect("a LoRA's up projection", w.up, (outputs, w.up.shape[1]), HALVES)


def _parts(x: Operand) -> tuple[Tensor, Tensor | None]:
    return (x.values, x.scales) if isinstance(x, Quantized) else (x, None)


def project_heads_(
    out: Tensor, x: Operand, weights: Sequence[Weight], rotary: Rotary, interleaved: bool = False, parts: int = 3
) -> None:
    """Fill `out` with Q, K, V and any gate, the first two normed and rotated, from one weight for all or one each.

    `interleaved`: they alternate head by head.
    """
    head_dim = rotary.weights.shape[1]
    require(head_dim in (64, 128) and out.shape[1] % (parts * head_dim) == 0, "whole heads of 64 or 128 channels")
    if (cos_sin := _cos_sin.get(rotary.matrices)) is None:
        cos_sin = _cos_sin[rotary.matrices] = rotary.matrices[..., 0].transpose(1, 2).contiguous()
    expect("the gains of Q and K", rotary.weights, (2, head_dim))
    expect("RoPE's cosines and sines", cos_sin, (out.shape[0], 2, 3 * head_dim // 8))
    epilogue = epilogues.narrow_heads_epilogue if head_dim == 64 else epilogues.wide_heads_epilogue
    part_width = head_dim if interleaved else out.shape[1] // parts
    places = out.chunk(len(weights), 1) if len(weights) > 1 else [out]
    for part, (columns, w) in enumerate(zip(places, weights, strict=True)):
        _launch(columns, x, w, epilogue, (rotary.weights, cos_sin, rotary.eps, part_width, parts, part * part_width))


def project_swiglu_(out: Tensor, x: Operand, w: Weight, gate_first: bool) -> None:
    half = out.shape[1]
    _launch(out, x, w, epilogues.swiglu_epilogue, (), (128, 0, half) if gate_first else (128, half, 0))


def project_residual_(residual: Tensor, x: Operand, w: Weight, gate: Gate) -> None:
    """`residual += gate * product`. An INT8 `x` has one scale a row or one a rotation."""
    expect_tables(gate, *residual.shape)
    _launch(residual, x, w, epilogues.gate_epilogue, (gate.table, gate.rows.index))


def _project_torch(x: Operand, w: Weight) -> Tensor:
    product = in_float64(x) @ in_float64(w.matrix).T + (0 if w.bias is None else w.bias)
    if w.down is not None and w.up is not None:
        low = _project_torch(x, Weight(w.down)).to(w.up.dtype)
        product += low[:, : w.up.shape[1]].double() @ w.up.double().T
    return product.float()


def project_heads_torch_(
    out: Tensor, x: Operand, weights: Sequence[Weight], rotary: Rotary, interleaved: bool = False, parts: int = 3
) -> None:
    product = torch.cat([_project_torch(x, w) for w in weights], dim=1)
    head_dim, rotary_dim = rotary.weights.shape[1], 2 * rotary.matrices.shape[1]
    for heads, weight in zip(split_heads(product, head_dim, interleaved, parts), rotary.weights, strict=False):
        heads.copy_(torch.nn.functional.rms_norm(heads, (head_dim,), weight.float(), rotary.eps))
        pairs = heads[..., :rotary_dim].unflatten(2, (2, -1))
        pairs.copy_(torch.einsum("tpij,thjp->thip", rotary.matrices.float(), pairs))
    out.copy_(product)


def project_swiglu_torch_(out: Tensor, x: Operand, w: Weight, gate_first: bool) -> None:
    out.copy_(swiglu_torch(_project_torch(x, w), gate_first))


def project_residual_torch_(residual: Tensor, x: Operand, w: Weight, gate: Gate) -> None:
    add_gated_torch_(residual, _project_torch(x, w), gate)
