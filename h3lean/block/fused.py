"""A block's operations on Hopper with ConvRot INT8 weights: our own kernels throughout."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels import matmul, quantize
from ..kernels.operands import Gate, Norm, Quantized, Rotary
from .weights import Linear


def _plain(linear: Linear) -> Quantized:
    return Quantized(*linear.weight.layout_cls.get_plain_tensors(linear.weight))


class FusedOps:
    # The product takes a scale for each rotation as it is, so the compact form loses
    # nothing here. Using it always makes the result independent of free memory.
    always_compact = True

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def prepare(self, x: Tensor, norm: Norm | None) -> Quantized:
        return quantize.quantize_rows(x, norm)

    def project_heads(self, x: Quantized, qkv: Linear, rotary: Rotary, out: Tensor | None) -> Tensor:
        if out is None:
            out = x.values.new_empty(len(x.values), len(qkv.weight), dtype=self.dtype)
        matmul.project_heads_(out, x, _plain(qkv), rotary)
        return out

    def compact_(self, out: Quantized, x: Tensor) -> None:
        quantize.quantize_runs_(out, x)

    def add_projection_(self, stream: Tensor, x: Quantized, linear: Linear, gate: Gate) -> None:
        matmul.project_residual_(stream, x, _plain(linear), gate)

    def add_mlp_(
        self, stream: Tensor, x: Quantized, expand: Linear, contract: Linear, gate_first: bool, gate: Gate
    ) -> None:
        hidden = stream.new_empty(len(stream), len(expand.weight) // 2)
        matmul.project_swiglu_(hidden, x, _plain(expand), gate_first)
        self.add_projection_(stream, quantize.quantize_rows(hidden), contract, gate)
