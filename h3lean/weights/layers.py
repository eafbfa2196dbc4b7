"""A block's weights as a host lends them, and slices of them by head."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor
from torch.nn import functional

from ..geometry import ROTATION, ceil_div, spans
from .adapters import Adapter, Lora
from .formats import Access, access_to, are_stackable, is_convrot, is_int8, is_quantized, stack_rows

Projection = Callable[[Tensor], Tensor]
Int8Product = Callable[..., Tensor]  # with the arguments of comfy-kitchen's `int8_linear`


@dataclass(frozen=True)
class Linear:
    """A layer's borrowed weight: floats, or a comfy-kitchen tensor."""

    weight: Any
    quantize_input: Callable[[Tensor], Tensor] | None = None
    bias: Tensor | None = None  # only the VAE's layers have one
    adapter: Adapter | None = None

    def __call__(self, x: Tensor, int8_product: Int8Product = comfy_kitchen.int8_linear) -> Tensor:
        if self.is_plain_int8:
            out = self.in_int8(x, int8_product)
        else:
            out = functional.linear(self.quantize_input(x) if self.quantize_input else x, self.weight, self.bias)
        return self.adapter.add_(out, x) if self.adapter else out

    @property
    def is_plain_int8(self) -> bool:
        return is_int8(self.weight) and not self.quantize_input and not getattr(self.weight.params, "tiled", False)

    def in_int8(self, x: Tensor, product: Int8Product, activation: str | None = None) -> Tensor:
        """Without the adapter. Through torch's dispatcher, the call would take longer than a small product."""
        params = self.weight.params
        return product(
            x.contiguous(),
            *self.weight.layout_cls.get_plain_tensors(self.weight),
            bias=self.bias,
            out_dtype=x.dtype,
            convrot=params.convrot,
            convrot_groupsize=params.convrot_groupsize,
            input_act=activation,
        )

    @functools.cached_property
    def input_halves(self) -> list[tuple[slice, Linear]]:
        """A ConvRot layer as a sum of two, each on its own span of the inputs."""
        data, _ = self.weight.layout_cls.get_plain_tensors(self.weight)
        halves = []
        for span in spans(data.shape[1], ceil_div(data.shape[1], 2 * ROTATION) * ROTATION):
            half = data[:, span].contiguous()
            params = self.weight.layout_cls.Params(
                self.weight.params.scale, self.weight.dtype, half.shape, convrot=True
            )
            adapter = self.adapter and Adapter(self.adapter.down[:, span], self.adapter.up)
            weight = kitchen.QuantizedTensor(half, self.weight._layout_cls, params)
            halves.append((span, Linear(weight, adapter=adapter)))
        return halves


@dataclass(frozen=True)
class SideBySide:
    """Separate layers for Q, K and V. With few tokens, joining their results takes less than stacking their weights."""

    parts: Sequence[Projection]

    def __call__(self, x: Tensor, int8_product: Int8Product = comfy_kitchen.int8_linear) -> Tensor:
        return torch.cat([multiply(part, x, int8_product) for part in self.parts], dim=1)


def multiply(projection: Projection, x: Tensor, int8_product: Int8Product) -> Tensor:
    """A host's own layer chooses its product itself."""
    return projection(x, int8_product) if isinstance(projection, (Linear, SideBySide)) else projection(x)


@dataclass(frozen=True)
class Layer:
    """A host's linear layer. What `borrow` yields is valid until the context ends."""

    borrow: Callable[[], AbstractContextManager[Projection]] = field(compare=False)
    shape: tuple[int, ...]  # outputs and inputs
    access: Access
    convrot: bool  # the weight is stored so, even if this layer multiplies by its floats
    quantized: bool  # the product rounds its input
    int8: bool  # a backend may pick the INT8 kernel for it
    copy_bytes: int = 0  # what borrowing allocates
    rank: int = 0  # of its adapter

    @classmethod
    def of(cls, weight: Any, borrow: Any, copy_bytes: int, rank: int, as_floats: bool = False) -> Layer:
        access = Access.SLICEABLE if as_floats else access_to(weight)
        kinds = is_convrot(weight), is_quantized(weight) and not as_floats, is_int8(weight) and not as_floats
        return cls(borrow, tuple(weight.shape), access, *kinds, copy_bytes, rank)

    @classmethod
    def opaque(cls, module: Projection, weight: Any = None, copy_bytes: int = 0) -> Layer:
        kinds = is_convrot(weight), is_quantized(weight), False
        return cls(lambda: nullcontext(module), (), Access.OPAQUE, *kinds, copy_bytes)


@dataclass(frozen=True)
class AttentionLayers:
    qkv: tuple[Layer, ...]  # one layer for all three, or one each
    out: Layer
    heads: int
    head_dim: int
    gate: Layer | None = None  # VSA's

    @property
    def projections(self) -> tuple[Layer, ...]:
        return (*self.qkv, self.gate) if self.gate else self.qkv

    @property
    def all(self) -> tuple[Layer, ...]:
        return *self.projections, self.out

    @property
    def rank(self) -> int:
        return max(sum(layer.rank for layer in self.projections), self.out.rank)

    @property
    def copy_bytes(self) -> int:
        return max(sum(layer.copy_bytes for layer in self.projections), self.out.copy_bytes)

    def with_gate(self, gated: bool) -> AttentionLayers:
        """Dense attention leaves a checkpoint's gate unread."""
        return self if gated or not self.gate else AttentionLayers(self.qkv, self.out, self.heads, self.head_dim)


@dataclass(frozen=True)
class MlpLayers:
    expand: Layer
    contract: Layer
    gate_first: bool

    @property
    def all(self) -> tuple[Layer, ...]:
        return self.expand, self.contract

    @property
    def rank(self) -> int:
        return max(self.expand.rank, self.contract.rank)

    @property
    def copy_bytes(self) -> int:
        return self.expand.copy_bytes + self.contract.copy_bytes


def select_heads(projections: Sequence[Projection], columns: slice, inner: int) -> Projection:
    """The projection onto a few heads of Q, K, V and any gate. Slicing a weight by output rows is exact."""
    if len(projections) == 1 and columns.stop - columns.start == inner:
        return projections[0]
    rows = [slice(start + columns.start, start + columns.stop) for start in range(0, 3 * inner, inner)]
    linears = [each for each in projections if isinstance(each, Linear)]
    if len(linears) == len(projections) and are_stackable([each.weight for each in linears]):
        return _stacked(linears, rows, inner)
    if len(projections) > 1:
        return SideBySide([select_heads([each], columns, inner) for each in projections])

    def project_all_then_select(x: Tensor) -> Tensor:
        result = projections[0](x)
        return torch.cat([result[:, span] for span in rows], dim=1)

    return project_all_then_select


def _stacked(linears: Sequence[Linear], rows: Sequence[slice], inner: int) -> Linear:
    weight = stack_rows([each.weight for each in linears], rows)
    bias = None if linears[0].bias is None else stack_rows([each.bias for each in linears], rows)
    loras, first = [], 0
    for each in linears:
        if each.adapter:
            loras.append(Lora(each.adapter.down, stack_rows([each.adapter.up], rows), first_output=first))
        first += len(each.weight) // inner * (rows[0].stop - rows[0].start)
    return Linear(weight, linears[0].quantize_input, bias, Adapter.of(loras, len(weight), weight.device, weight.dtype))
