"""Which operations serve a sublayer, given the platform and its weights."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ..geometry import Widths
from ..plan import Route
from ..settings import Settings
from ..weights.layers import AttentionLayers, Layer, MlpLayers
from .library import PortableOps
from .select import Platform


class Kernels:
    def __init__(self, settings: Settings, device: torch.device, stream_dtype: torch.dtype, widths: Widths) -> None:
        self.stream_dtype, self.widths, self._settings = stream_dtype, widths, settings
        dtype = torch.float16 if settings.precision == "fp16" else stream_dtype
        usual_heads = (widths.head_dim, widths.rotary) == (Widths.head_dim, Widths.rotary)
        self.platform = Platform(device, dtype, settings.kernels, usual_heads)

    def try_out(self, attention: AttentionLayers, mlp: MlpLayers) -> None:
        """Shortens the first wait for what blocks like this one will ask for."""
        kinds = ["int8" if self._settings.attention == "int8" else "exact", *["sparse"] * bool(self._settings.sparse)]
        fused = [layer for layer in (*attention.all, *mlp.all) if layer.route is Route.FUSED]
        self.platform.try_together(kinds, {layer.rank > 0 for layer in fused})

    def route(self, layers: AttentionLayers | MlpLayers) -> Route:
        if isinstance(layers, MlpLayers):
            # The host's layer costs memory by what it returns, and `contract` returns little.
            route = max(layers.expand.route, min(layers.contract.route, Route.WEIGHTS))
        else:
            route = max(*(layer.route for layer in layers.qkv), min(layers.out.route, Route.WEIGHTS))
        return Route.WEIGHTS if route is Route.FUSED and self._why_not_fused(layers.all) else route

    def ops(self, layers: AttentionLayers | MlpLayers, input_dtype: torch.dtype) -> Any:
        dtype = self.platform.dtype
        if self.route(layers) is not Route.FUSED:
            return self.portable(dtype, protected=input_dtype != dtype)
        from .hopper import FusedOps  # imports Gluon

        return FusedOps(dtype)

    def portable(self, dtype: torch.dtype, protected: bool = False) -> PortableOps:
        return PortableOps(self.platform.why_no_triton() is None, dtype, protected)

    def describe(self, routes: Iterable[Route], layers: Iterable[Layer]) -> str:
        if max(routes) is Route.FUSED:
            return "Hopper INT8 kernels"
        layers = list(layers)
        text = "library kernels"
        if all(layer.route is Route.FUSED for layer in layers):
            text += f" (as {self._why_not_fused(layers)})"
        if self.platform.dtype != self.stream_dtype:
            text += " in protected fp16"
        if opaque := sum(layer.route is Route.OPAQUE for layer in layers):
            text += f", {opaque} layers through the host's own code"
        no_triton = self.platform.why_no_triton()
        return text + (f", torch glue (as {no_triton})" if no_triton else ", Triton glue")

    def _why_not_fused(self, layers: Iterable[Layer]) -> str | None:
        kinds = {layer.rank > 0 for layer in layers}
        return next(filter(None, map(self.platform.why_no_hopper_matmul, kinds)), None)
