"""Brings dynamic VRAM's weights onto the card for each block, in place of the host's own prefetch.

As in the host, a block arrives in one staging buffer while the block before it runs from another. When memory is
short, the attention's weights and the MLP's take turns in one buffer, and the card waits for each.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import comfy.model_management as management
import comfy.model_prefetch as prefetch
import torch

from ....backends.select import Platform
from ....plan import Room
from ....settings import Settings
from ....units import MIB
from ...modules import replaced
from ..memory import ComfyHost
from .merging import DTYPE, Merges
from .patches import blocks_of, network_of

OPTION = "prefetch_dynamic_vbars"

# The idle buffer still takes the small layers outside the blocks, and both grow in steps.
BUFFER_SLACK = 32 * MIB


class Streaming:
    """For one run."""

    _waiting: Any = None  # the running block's MLP, until it is fetched

    def __init__(self, patcher: Any, settings: Settings, note: Callable[[str], None]) -> None:
        self.device, self._note = patcher.load_device, note
        self.merges = Merges(patcher, Platform(self.device, DTYPE, settings.kernels))
        self.may_halve = settings.devices == "disabled"
        self.halved, self._stream_before_ours, self._fetched = False, None, ExitStack()

    @staticmethod
    def applies_to(patcher: Any) -> bool:
        device = patcher.load_device
        has_streams = management.NUM_STREAMS > 0 and management.device_supports_non_blocking(device)
        return patcher.is_dynamic() and device.type == "cuda" and has_streams

    def halve(self) -> None:
        if not self.halved:
            self._note("memory is short, so weights come onto the card half a block at a time, which is slower")
            self.halved, self._stream_before_ours = True, management.get_offload_stream(self.device)
            torch.cuda.synchronize(self.device)
            for stream in management.STREAMS[self.device]:
                management.STREAM_AIMDO_CAST_BUFFERS.pop(stream, None)  # a buffer only ever grows

    def run_block(self, forward: Callable[..., Any], block: Any, *args: Any, **kwargs: Any) -> Any:
        with self._fetched, replaced(self, "_waiting", block.mlp if self.halved else None):
            self._fetch(_without_mlp(block) if self.halved else block)
            return forward(*args, **kwargs)

    def before_mlp(self, mlp: Any) -> None:
        """Once no weight of the attention is borrowed."""
        if mlp is self._waiting:
            self._waiting = None
            self._fetched.close()
            self._fetch(mlp)

    def _fetch(self, unit: Any) -> None:
        self._fetched.enter_context(self._on_the_card(unit))

    @contextmanager
    def _on_the_card(self, unit: Any) -> Iterator[None]:
        for _ in range(management.NUM_STREAMS * self.halved):  # the host takes its streams and their buffers in turn
            if management.get_offload_stream(self.device) is self._stream_before_ours:
                break
        queue = prefetch.make_prefetch_queue([unit], self.device, {OPTION: True})
        with self.merges.hidden_from_host(unit) as layers:
            prefetch.prefetch_queue_pop(queue, self.device, unit)
            try:
                self.merges.merge_(layers, stream=queue[0][0])
                yield
            finally:
                prefetch.prefetch_queue_pop(queue, self.device, None)


def _without_mlp(block: Any) -> Any:
    return torch.nn.ModuleList(each for each in block.children() if each is not block.mlp)


class SamplingHost(ComfyHost):
    def __init__(self, patcher: Any, streaming: Streaming | None) -> None:
        super().__init__(patcher)
        self._streaming = streaming

    def room(self) -> Room:
        return replace(super().room(), squeezed_bytes=self._halving_frees)

    def make_room(self, free_bytes: int) -> None:
        if self._streaming and self._halving_frees and free_bytes > self.room().free_bytes:
            self._streaming.halve()
            # Weights would fill the room that is free between blocks, and stay there while their block needs it.
            if resident := self.patcher.model.dynamic_vbars.get(self.device):
                resident.free_memory(2**50)
        super().make_room(free_bytes)

    def _weight_and_staging_bytes(self) -> tuple[int, int]:
        # With --highvram the weights are on the card from the start and never leave.
        weights = 0 if self.patcher.offload_device == self.device else self.patcher.model_size()
        staging = min(weights, 2 * weights // len(network_of(self.patcher).blocks))
        return weights - staging, staging + (self._streaming.merges.block_bytes if self._streaming else 0)

    @functools.cached_property
    def _halving_frees(self) -> int:
        if not (self._streaming and self._streaming.may_halve):
            return 0
        block = blocks_of(network_of(self.patcher))[0]
        whole, mlp = management.module_size(block), management.module_size(block.mlp)
        kept = max(mlp, whole - mlp) + BUFFER_SLACK + self._streaming.merges.block_bytes
        return max(0, self._weight_and_staging_bytes()[1] - kept)
