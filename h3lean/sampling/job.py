"""A forward as a host describes it, and the backends, kernels and workload that follow from that."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch

from ..backends.interface import Attention
from ..backends.select import Backends
from ..backends.sparse import HostSparse
from ..geometry import Clip, Layout, Widths
from ..plan import USUAL_TIMESTEPS, Guest, Workload
from ..settings import Settings
from ..weights.formats import Access
from ..weights.layers import AttentionLayers, MlpLayers
from .attention import AttentionChoice

Block = tuple[AttentionLayers, MlpLayers]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Request:
    """Equal requests share a job, so of layers and attentions only the descriptions count."""

    layout: Layout
    widths: Widths
    device: torch.device
    residual_dtype: torch.dtype
    blocks: tuple[Block, ...]
    users_attentions: frozenset[Attention | None]
    host_sparse: HostSparse | None = None
    guests: tuple[Guest, ...] = ()
    guest_blocks: tuple[Block, ...] = ()  # which run through our schedule too
    observed: bool = False  # other code reads the residual between blocks
    timesteps: int = USUAL_TIMESTEPS
    clip: Clip | None = None


class Job:
    def __init__(self, request: Request, settings: Settings) -> None:
        self.request, self.tokens = request, request.layout.tokens
        self.backends = Backends(settings, request.device, request.residual_dtype, request.widths)
        platform, blocks = self.backends.platform, request.blocks + request.guest_blocks
        _test_together(self.backends, request, settings)
        gated = all(attention.gate for attention, _ in request.blocks)
        self.choice = AttentionChoice(settings, platform, request.layout, request.host_sparse, gated)
        self.attentions = self.choice.all(request.users_attentions, always_sparse=not request.guest_blocks)

        with_gates = {each.costs.gated for each in self.attentions}
        attentions = {attention.with_gate(each) for attention, _ in blocks for each in with_gates}
        mlps = {mlp for _, mlp in blocks}
        self.layers = [layer for each, mlp in blocks for layer in each.with_gate(True in with_gates).all + mlp.all]
        self.workload = Workload(
            self.tokens,
            _distinct(map(self.backends.costs, attentions)),
            _distinct(map(self.backends.costs, mlps)),
            _distinct(each.costs for each in self.attentions),
            keep_heads_together=any(each.foreign for each in self.attentions),
            weight_copy_bytes=max(max(each.copy_bytes for each in attentions), *(each.copy_bytes for each in mlps)),
            timesteps=request.timesteps,
            guests=request.guests,
            spare_bytes_per_token=3 * request.widths.hidden * request.residual_dtype.itemsize * request.observed,
            step_cache=settings.step_cache > 0,
            sm_count=platform.sm_count,
        )
        self.notes = [*self.choice.notes, *filter(None, [self.backends.advice(self.layers)])]
        self._one_card = settings.devices == "disabled"

    @property
    def is_steady(self) -> bool:
        """Whether, of all that a plan chooses, only the form of the attention output can change a bit."""
        work = self.workload
        # Float products round by their size, and a library runs a LoRA as one. Unlike cards round differently.
        exact = self.backends.is_hopper(self.layers) or (not work.adapter_bytes and self._one_card)
        alone = not (work.keep_heads_together or self.request.observed)
        return all(layer.access is Access.CONVROT for layer in self.layers) and exact and alone


def _distinct(items: Iterable[Item]) -> tuple[Item, ...]:
    """In an order that is the same in every process."""
    return tuple(sorted(set(items), key=repr))


def _test_together(backends: Backends, request: Request, settings: Settings) -> None:
    users_int8 = any(each and each.is_kitchen_int8 for each in request.users_attentions)
    kinds = {"int8" if settings.attention == "int8" else "exact", *["int8"] * users_int8}
    if sparse := settings.sparse or request.host_sparse:
        kinds |= {"vsa"} if sparse.method == "vsa" else {"sparse"} if settings.sparse else set()
    layers = [layer for block in request.blocks for sublayer in block for layer in sublayer.all]
    backends.platform.test_together(sorted(kinds), {layer.rank > 0 for layer in layers if layer.convrot})
