"""ComfyUI's memory manager, as the host of an encode or a decode."""

from __future__ import annotations

from typing import Any

import comfy.model_management as management
import comfy.model_prefetch
import torch

from ....units import MIB
from ..memory import ComfyHost, evict

# Left outside torch's cache, for the buffers that streamed weights pass through.
STAGING_BYTES = 256 * MIB


class VaeHost(ComfyHost):
    """For one `activity`, encode or decode, which uses only that half of the VAE's weights."""

    def __init__(self, vae: Any, activity: str) -> None:
        super().__init__(vae.patcher)
        self.activity, self._whole = activity, vae.disable_offload
        self._weights = management.module_size(getattr(vae.first_stage_model, f"{activity}r", vae.first_stage_model))

    def _weight_and_staging_bytes(self) -> tuple[int, int]:
        return self._weights, STAGING_BYTES

    def load(self, working_bytes: int) -> None:
        management.load_models_gpu([self.patcher], memory_required=working_bytes, force_full_load=self._whole)

    def prepare_for_load(self, working_bytes: int) -> None:
        """So that the host's own load, which we cannot repeat, has nothing left to allocate."""
        if not (self.patcher.is_dynamic() and self.patcher in management.loaded_models()):
            self.load(working_bytes)  # for a streamed model, a second one costs as much as encoding a small image

    def make_room(self, free_bytes: int) -> None:
        """Other models give way for the VAE's weights too. The host evicts no streamed model for another."""
        if management.is_device_cpu(self.device):
            return
        margin = management.extra_reserved_memory() + STAGING_BYTES
        missing = max(0, self._weights - self.patcher.loaded_size())
        for each in reversed(self.loaded()):  # the longest unused first
            if each.model.model is not self.patcher.model:
                evict(each.model, free_bytes + margin + missing)
        if not self._whole:
            evict(self.patcher, free_bytes + margin)
        # Streamed weights take whatever is free, and with expandable segments torch cannot take it
        # back. So the working set is allocated now, and stays in torch's cache.
        reserve = min(free_bytes, management.get_free_memory(self.device) - margin)
        if reserve > 0 and self.patcher.is_dynamic():
            torch.empty(int(reserve), dtype=torch.uint8, device=self.device)

    def abandon_forward(self) -> None:
        # A cast that failed halfway would otherwise count as prefetched, and its stale buffer be read.
        comfy.model_prefetch.cleanup_prefetched_modules(self.patcher.model, list(self.patcher.model.modules()))
        management.soft_empty_cache()
