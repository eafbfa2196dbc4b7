"""A block's operations on RTX 30 and newer: library products, with our Triton kernels between them."""

from __future__ import annotations

from typing import Any

import comfy_kitchen
from torch import Tensor

from ..kernels.operands import Norm, Quantized, Rotary
from ..kernels.portable.heads import finish_heads
from ..kernels.portable.modulate import modulate
from ..kernels.portable.quantize import quantize_rows
from ..kernels.portable.residual import add_gated_
from ..kernels.portable.swiglu import swiglu
from ..weights.formats import stack_rows
from ..weights.layers import SideBySide
from .eager import EagerBackend


class LibraryBackend(EagerBackend):
    _modulate = staticmethod(modulate)
    _finish_heads = staticmethod(finish_heads)
    _swiglu = staticmethod(swiglu)
    add_gated_ = staticmethod(add_gated_)


class RoundingBackend(LibraryBackend):
    """For ConvRot attention in many head groups, each of which norms and rounds the whole input again.

    One pass does both, where Kitchen's product would take a second.
    """

    def prepare(self, x: Tensor, norm: Norm | None) -> Any:
        return quantize_rows(x, norm)

    def project_heads(
        self, x: Any, qkv: Any, rotary: Rotary, out: Tensor | None, interleaved: bool = False, parts: int = 3
    ) -> Tensor:
        linears: Any = qkv.parts if isinstance(qkv, SideBySide) else None
        weight = stack_rows([each.weight for each in linears], [slice(None)]) if linears else qkv.weight
        values, scales = weight.layout_cls.get_plain_tensors(weight)
        out = x.values.new_empty(len(x.values), len(values), dtype=self.dtype) if out is None else out
        return project_rounded_(out, x, Quantized(values, scales.view(-1, 1)), rotary, parts)


def project_rounded_(out: Tensor, x: Quantized, weight: Quantized, rotary: Rotary, parts: int = 3) -> Tensor:
    sums = comfy_kitchen.mm_int8(x.values, weight.values.T)
    return finish_heads(sums, rotary, out, False, parts, (x.scales, weight.scales))


def kitchen_triton_product(*operands: Tensor, **options: Any) -> Tensor:
    """Called directly, because ComfyUI disables this backend and enabling it would be process-wide."""
    from comfy_kitchen.backends.triton import int8_linear

    return int8_linear(*operands, **options)
