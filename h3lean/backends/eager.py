"""A block's operations on any device and any weights: library products, with torch between them."""

from __future__ import annotations

import functools

import comfy_kitchen
import torch
from comfy_kitchen.tensor import TensorWiseINT8Layout
from torch import Tensor

from ..geometry import ROTATION
from ..kernels.operands import Gate, Norm, Quantized, Rotary
from ..kernels.portable.heads import finish_heads_kitchen
from ..kernels.portable.modulate import modulate_torch
from ..kernels.portable.residual import add_gated_torch_
from ..kernels.portable.swiglu import swiglu_torch
from ..weights.formats import is_convrot, is_int8
from ..weights.layers import Int8Product, Linear, Projection, multiply

# The results of out_proj and fc2 pass float16's range. Protected, their inputs
# shrink by these powers of two and the float32 gate makes up for it.
OUT_PROJ_HEADROOM, FC2_HEADROOM = 64, 256


class EagerBackend:
    always_compact = False

    _modulate = staticmethod(modulate_torch)
    _finish_heads = staticmethod(finish_heads_kitchen)
    _swiglu = staticmethod(swiglu_torch)
    add_gated_ = staticmethod(add_gated_torch_)

    def __init__(
        self, dtype: torch.dtype, protected: bool = False, int8_product: Int8Product = comfy_kitchen.int8_linear
    ) -> None:
        self.dtype, self.protected, self._int8_product = dtype, protected, int8_product

    def prepare(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self._modulate(x, norm, self.dtype) if norm else x.to(self.dtype)

    def project_heads(
        self, x: Tensor, qkv: Projection, rotary: Rotary, out: Tensor | None, interleaved: bool = False, parts: int = 3
    ) -> Tensor:
        return self._finish_heads(multiply(qkv, x, self._int8_product), rotary, out, interleaved, parts)

    def compact_(self, out: Quantized, x: Tensor) -> None:
        # To Kitchen, each rotation is a weight row with a scale of its own.
        values, params = TensorWiseINT8Layout.quantize(x.reshape(-1, ROTATION), per_channel=True, convrot=True)
        out.values.copy_(values.view(out.values.shape))
        out.scales.copy_(params.scale.view(out.scales.shape))

    def add_projection_(self, residual: Tensor, x: Tensor | Quantized, linear: Projection, gate: Gate) -> None:
        if not isinstance(x, Quantized):
            update = self._project(x, linear)
        elif isinstance(linear, Linear) and is_convrot(linear.weight):
            # Kitchen rounds the compact form a second time, with one scale a row. Given each half
            # of the heads alone, it picks finer scales, which wins back what the first rounding cost.
            parts = (self._project(_expand(x.columns(span), self.dtype), half) for span, half in linear.input_halves)
            update = functools.reduce(Tensor.add_, parts)
        else:
            update = self._project(_expand(x, self.dtype), linear)
        self.add_gated_(residual, update, gate.times(OUT_PROJ_HEADROOM) if self.protected else gate)

    def add_mlp_(
        self, residual: Tensor, x: Tensor, expand: Projection, contract: Projection, gate_first: bool, gate: Gate
    ) -> None:
        # In this order, the expansion is freed once it is activated.
        activated = self._activate(self.expand(x, expand, gate_first), contract, gate_first)
        self._contract_(residual, activated, contract, gate_first, gate)

    def expand(self, x: Tensor, linear: Projection, gate_first: bool) -> Tensor:
        return multiply(linear, x, self._int8_product)

    def add_contraction_(self, residual: Tensor, x: Tensor, contract: Projection, gate_first: bool, gate: Gate) -> None:
        self._contract_(residual, self._activate(x, contract, gate_first), contract, gate_first, gate)

    def _project(self, x: Tensor, linear: Projection) -> Tensor:
        return multiply(linear, x.div_(OUT_PROJ_HEADROOM) if self.protected else x, self._int8_product)

    def _folds_swiglu(self, contract: Projection, gate_first: bool) -> bool:
        foldable = isinstance(contract, Linear) and is_int8(contract.weight) and not contract.adapter
        return foldable and gate_first and not self.protected

    def _activate(self, x: Tensor, contract: Projection, gate_first: bool) -> Tensor:
        if self._folds_swiglu(contract, gate_first):
            return x
        return self._swiglu(x, gate_first, 1 / FC2_HEADROOM if self.protected else 1.0)

    def _contract_(self, residual: Tensor, x: Tensor, contract: Projection, gate_first: bool, gate: Gate) -> None:
        if isinstance(contract, Linear) and self._folds_swiglu(contract, gate_first):
            update = contract.in_int8(x, self._int8_product, "swiglu")
        else:
            update = multiply(contract, x, self._int8_product)
        self.add_gated_(residual, update, gate.times(FC2_HEADROOM) if self.protected else gate)


def _expand(x: Quantized, dtype: torch.dtype) -> Tensor:
    values = x.values.reshape(-1, ROTATION)
    params = TensorWiseINT8Layout.Params(x.scales.reshape(-1, 1), dtype, tuple(values.shape), convrot=True)
    return TensorWiseINT8Layout.dequantize(values, params).view(x.values.shape)
