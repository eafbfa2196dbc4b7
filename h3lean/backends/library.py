"""A block's operations on any card and any weights: library products, with our glue between them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from comfy_kitchen.tensor import TensorWiseINT8Layout
from torch import Tensor

from ..geometry import ROTATION
from ..kernels.operands import Gate, Norm, Quantized, Rotary
from ..kernels.portable import heads, modulate, residual, swiglu
from ..weights.formats import is_convrot, is_int8
from ..weights.layers import Linear, Projection

# The results of out_proj and fc2 pass float16's range. Protected, their inputs
# shrink by these powers of two and the float32 gate makes up for it.
OUT_PROJ_HEADROOM, FC2_HEADROOM = 64, 256


class PortableOps:
    always_compact = False

    def __init__(self, triton: bool, dtype: torch.dtype, protected: bool = False) -> None:
        self.dtype, self.protected = dtype, protected
        self._modulate = modulate.modulate if triton else modulate.modulate_torch
        self._finish_heads = heads.finish_heads if triton else heads.finish_heads_kitchen
        self._swiglu = swiglu.swiglu if triton else swiglu.swiglu_torch
        self.add_gated_ = residual.add_gated_ if triton else residual.add_gated_torch_

    def prepare(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self._modulate(x, norm, self.dtype) if norm else x.to(self.dtype)

    def project_heads(
        self, x: Tensor, qkv: Projection, rotary: Rotary, out: Tensor | None, interleaved: bool = False
    ) -> Tensor:
        return self._finish_heads(qkv(x), rotary, out, interleaved)

    def compact_(self, out: Quantized, x: Tensor) -> None:
        # To Kitchen, each rotation is a weight row with a scale of its own.
        values, params = TensorWiseINT8Layout.quantize(x.reshape(-1, ROTATION), per_channel=True, convrot=True)
        out.values.copy_(values.view(out.values.shape))
        out.scales.copy_(params.scale.view(out.scales.shape))

    def add_projection_(self, stream: Tensor, x: Tensor | Quantized, linear: Projection, gate: Gate) -> None:
        if not isinstance(x, Quantized):
            update = self._project(x, linear)
        elif isinstance(linear, Linear) and is_convrot(linear.weight):
            # Kitchen rounds the compact form a second time, with one scale a row. Given each half
            # of the heads alone, it picks finer scales, which wins back what the first rounding cost.
            parts = (self._project(_expand(x.columns(span), self.dtype), half) for span, half in linear.input_halves)
            update = functools.reduce(Tensor.add_, parts)
        else:
            update = self._project(_expand(x, self.dtype), linear)
        self.add_gated_(stream, update, gate.times(OUT_PROJ_HEADROOM) if self.protected else gate)

    def _project(self, x: Tensor, linear: Projection) -> Tensor:
        return linear(x.div_(OUT_PROJ_HEADROOM) if self.protected else x)

    def add_mlp_(
        self, stream: Tensor, x: Tensor, expand: Projection, contract: Projection, gate_first: bool, gate: Gate
    ) -> None:
        # In this order, the expansion is freed once it is activated.
        self._contract_(stream, self._activate(expand(x), contract, gate_first), contract, gate_first, gate)

    def expand(self, x: Tensor, linear: Projection, gate_first: bool) -> Tensor:
        return linear(x)

    def add_contraction_(self, stream: Tensor, x: Tensor, contract: Projection, gate_first: bool, gate: Gate) -> None:
        self._contract_(stream, self._activate(x, contract, gate_first), contract, gate_first, gate)

    def _folds_swiglu(self, contract: Projection, gate_first: bool) -> bool:
        foldable = isinstance(contract, Linear) and is_int8(contract.weight) and not contract.adapter
        return foldable and gate_first and not self.protected

    def _activate(self, x: Tensor, contract: Projection, gate_first: bool) -> Tensor:
        if self._folds_swiglu(contract, gate_first):
            return x
        return self._swiglu(x, gate_first, 1 / FC2_HEADROOM if self.protected else 1.0)

    def _contract_(self, stream: Tensor, x: Tensor, contract: Any, gate_first: bool, gate: Gate) -> None:
        update = contract.int8_product(x, "swiglu") if self._folds_swiglu(contract, gate_first) else contract(x)
        self.add_gated_(stream, update, gate.times(FC2_HEADROOM) if self.protected else gate)


def _expand(x: Quantized, dtype: torch.dtype) -> Tensor:
    values = x.values.reshape(-1, ROTATION)
    params = TensorWiseINT8Layout.Params(x.scales.reshape(-1, 1), dtype, tuple(values.shape), convrot=True)
    return TensorWiseINT8Layout.dequantize(values, params).view(x.values.shape)
