"""A block's weights as a host lends them, and slices of them by head."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import comfy_kitchen
import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor
from torch.nn import functional

from ..geometry import ROTATION, ceil_div, spans
from ..plan import Route
from .adapters import Adapter, Lora
from .formats import is_convrot, is_int8, is_sliceable, stack_rows

Projection = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Linear:
    """A layer's borrowed weight: floats, or a comfy-kitchen tensor."""

    weight: Any
    quantize_input: Callable[[Tensor], Tensor] | None = None
    bias: Tensor | None = None  # only the VAE's layers have one
    adapter: Adapter | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_plain_int8:
            out = self.int8_product(x)
        else:
            out = functional.linear(self.quantize_input(x) if self.quantize_input else x, self.weight, self.bias)
        return self.adapter.add_(out, x) if self.adapter else out

    @property
    def is_plain_int8(self) -> bool:
        return is_int8(self.weight) and not self.quantize_input and not getattr(self.weight.params, "tiled", False)

    def int8_product(self, x: Tensor, activation: str | None = None) -> Tensor:
        """Without the adapter. Through torch's dispatcher, the call would take longer than a small product."""
        params = self.weight.params
        return comfy_kitchen.int8_linear(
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

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self.parts], dim=1)


@dataclass(frozen=True)
class Layer:
    """A host's linear layer. What `borrow` yields is valid until the context ends."""

    borrow: Callable[[], AbstractContextManager[Projection]]
    route: Route  # the leanest that this layer allows
    convrot: bool = False
    copy_bytes: int = 0  # what borrowing allocates
    rank: int = 0  # of its adapter

    @classmethod
    def opaque(cls, module: Projection, weight: Any = None, copy_bytes: int = 0) -> Layer:
        return cls(lambda: nullcontext(module), Route.OPAQUE, is_convrot(weight), copy_bytes)


@dataclass(frozen=True)
class AttentionLayers:
    qkv: tuple[Layer, ...]  # one layer for all three, or one each
    out: Layer
    heads: int
    head_dim: int

    @property
    def all(self) -> tuple[Layer, ...]:
        return *self.qkv, self.out


@dataclass(frozen=True)
class MlpLayers:
    expand: Layer
    contract: Layer
    gate_first: bool

    @property
    def all(self) -> tuple[Layer, ...]:
        return self.expand, self.contract


def select_heads(qkv: Sequence[Projection], columns: slice, inner: int) -> Projection:
    """The projection onto Q, K and V of a few heads. Slicing a weight by output rows is exact."""
    if len(qkv) == 1 and columns.stop - columns.start == inner:
        return qkv[0]
    starts = range(0, 3 * inner, inner) if len(qkv) == 1 else [0]
    rows = [slice(start + columns.start, start + columns.stop) for start in starts]
    linears = [each for each in qkv if isinstance(each, Linear) and is_sliceable(each.weight)]
    if len(linears) == len(qkv) and len({type(each.weight) for each in linears}) == 1:
        weight = stack_rows([each.weight for each in linears], rows)
        bias = None if linears[0].bias is None else stack_rows([each.bias for each in linears], rows)
        each_rows = len(weight) // len(linears)
        loras = [
            Lora(each.adapter.down, stack_rows([each.adapter.up], rows), first_output=place * each_rows)
            for place, each in enumerate(linears)
            if each.adapter
        ]
        adapter = Adapter.of(loras, len(weight), weight.device, weight.dtype)
        return Linear(weight, linears[0].quantize_input, bias, adapter)

    def project_all_then_select(x: Tensor) -> Tensor:
        return torch.cat([result[:, span] for result in (each(x) for each in qkv) for span in rows], dim=1)

    return project_all_then_select
