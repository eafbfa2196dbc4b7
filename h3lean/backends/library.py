"""A block's operations on RTX 30 and newer: library products, with our Triton kernels between them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..kernels.portable.heads import finish_heads
from ..kernels.portable.modulate import modulate
from ..kernels.portable.residual import add_gated_
from ..kernels.portable.swiglu import swiglu
from .eager import EagerBackend


class LibraryBackend(EagerBackend):
    _modulate = staticmethod(modulate)
    _finish_heads = staticmethod(finish_heads)
    _swiglu = staticmethod(swiglu)
    add_gated_ = staticmethod(add_gated_)


def kitchen_triton_product(*operands: Tensor, **options: Any) -> Tensor:
    """Called directly, because ComfyUI disables this backend and enabling it would be process-wide."""
    from comfy_kitchen.backends.triton import int8_linear

    return int8_linear(*operands, **options)
