"""A block's operations on Hopper with ConvRot INT8 or 16-bit weights: our own kernels throughout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.hopper import matmul
from ..kernels.hopper.matmul import Operand, Weight
from ..kernels.operands import Gate, Norm, Quantized, Rotary
from ..kernels.portable import modulate, quantize
from ..weights.formats import is_quantized
from ..weights.layers import Linear, SideBySide


class HopperBackend:
    # The product takes a scale for each rotation as it is, so the compact form loses
    # nothing here. Using it always makes the result independent of free memory.
    always_compact = True

    def __init__(self, dtype: torch.dtype, int8: bool = True) -> None:
        self.dtype, self.int8 = dtype, int8

    def prepare(self, x: Tensor, norm: Norm | None) -> Operand:
        if self.int8:
            return quantize.quantize_rows(x, norm)
        return modulate.modulate(x, norm, self.dtype) if norm else x

    def project_heads(
        self,
        x: Operand,
        qkv: Linear | SideBySide,
        rotary: Rotary,
        out: Tensor | None,
        interleaved: bool = False,
        parts: int = 3,
    ) -> Tensor:
        linears: Sequence[Any] = qkv.parts if isinstance(qkv, SideBySide) else [qkv]
        out = self._empty(x, len(linears) * linears[0].weight.shape[0]) if out is None else out
        matmul.project_heads_(out, x, [self._weight(linear) for linear in linears], rotary, interleaved, parts)
        return out

    def compact_(self, out: Quantized, x: Tensor) -> None:
        quantize.quantize_runs_(out, x)

    def add_projection_(self, residual: Tensor, x: Operand, linear: Linear, gate: Gate) -> None:
        # The kernel's stages have no room for a float32 residual.
        out = residual if residual.dtype == self.dtype else torch.zeros_like(residual, dtype=self.dtype)
        matmul.project_residual_(out, x, self._weight(linear), gate)
        if out is not residual:
            residual += out

    def add_mlp_(
        self, residual: Tensor, x: Operand, expand: Linear, contract: Linear, gate_first: bool, gate: Gate
    ) -> None:
        self.add_contraction_(residual, self.expand(x, expand, gate_first), contract, gate_first, gate)

    def expand(self, x: Operand, linear: Linear, gate_first: bool) -> Tensor:
        hidden = self._empty(x, len(linear.weight) // 2)
        matmul.project_swiglu_(hidden, x, self._weight(linear), gate_first)
        return hidden

    def add_contraction_(self, residual: Tensor, x: Tensor, contract: Linear, gate_first: bool, gate: Gate) -> None:
        self.add_projection_(residual, self.prepare(x, None), contract, gate)

    def _weight(self, linear: Linear) -> Weight:
        weight, adapter = linear.weight, linear.adapter
        if self.int8:
            values, scales = weight.layout_cls.get_plain_tensors(weight)
            matrix: Operand = Quantized(values, scales.view(-1, 1))
        else:
            matrix = (weight.dequantize() if is_quantized(weight) else weight).contiguous()
        return Weight(matrix, linear.bias, *((adapter.rounded_down, adapter.up) if adapter else ()))

    def _empty(self, x: Operand, width: int) -> Tensor:
        rows = x.values if isinstance(x, Quantized) else x
        return rows.new_empty(len(rows), width, dtype=self.dtype)
