"""ComfyUI's memory manager, as the engine's host."""

from __future__ import annotations

import gc
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import comfy.model_management as management
import comfy.model_prefetch
import psutil
import torch

from ...errors import DoesNotFitError
from ...plan import GIB, MIB, Room

# Left outside torch's cache, for the buffers that streamed weights pass through.
STAGING_BYTES = 256 * MIB


class ComfyHost:
    def __init__(self, patcher: Any) -> None:
        self.patcher = patcher
        self.device = patcher.load_device
        # A dropped VAE lingers in a reference cycle. Collected midway, it would
        # vanish from the list of loaded models while we or the host walk through it.
        self._kept_alive = management.loaded_models()

    def room(self) -> Room:
        free = management.get_free_memory(self.device)
        if management.is_device_cpu(self.device):
            return Room(free)
        free += sum(each.model_loaded_memory() for each in self._loaded() if each.model.offload_device != self.device)
        weights, staging = self._weight_and_staging_bytes()
        return Room(int(free - management.extra_reserved_memory() - staging), int(weights))

    def _weight_and_staging_bytes(self) -> tuple[int, int]:
        # With --highvram the weights are on the card from the start and never leave.
        weights = 0 if self.patcher.offload_device == self.device else self.patcher.model_size()
        # Streamed weights pass through two staging buffers of one block each.
        staging = min(weights, 2 * weights // len(self.patcher.model.diffusion_model.blocks))
        return weights - staging, staging

    def make_room(self, free_bytes: int) -> None:
        if management.is_device_cpu(self.device):
            return
        free_bytes += management.extra_reserved_memory()
        if management.get_free_memory(self.device) >= free_bytes:
            return
        # Unloading a model whole would strip its patches in the middle of sampling.
        in_use = [each for each in self._loaded() if each.currently_used or each.model.model is self.patcher.model]
        management.free_memory(free_bytes, self.device, keep_loaded=in_use)
        _evict(self.patcher, free_bytes)

    def is_out_of_memory(self, error: Exception) -> bool:
        return management.is_oom(error)

    def abandon_forward(self) -> None:
        comfy.model_prefetch.cleanup_prefetch_queues()  # also drops the failed allocation graph
        management.soft_empty_cache()

    def check_interrupt(self) -> None:
        management.throw_exception_if_processing_interrupted()

    def _loaded(self) -> list[Any]:
        return [each for each in management.current_loaded_models if each.device == self.device and each.model]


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
        for each in reversed(self._loaded()):  # the longest unused first
            if each.model.model is not self.patcher.model:
                _evict(each.model, free_bytes + margin + missing)
        if not self._whole:
            _evict(self.patcher, free_bytes + margin)
        # Streamed weights take whatever is free, and with expandable segments torch cannot take it
        # back. So the working set is allocated now, and stays in torch's cache.
        reserve = min(free_bytes, management.get_free_memory(self.device) - margin)
        if reserve > 0 and self.patcher.is_dynamic():
            torch.empty(int(reserve), dtype=torch.uint8, device=self.device)

    def abandon_forward(self) -> None:
        # A cast that failed halfway would otherwise count as prefetched, and its stale buffer be read.
        comfy.model_prefetch.cleanup_prefetched_modules(self.patcher.model, list(self.patcher.model.modules()))
        management.soft_empty_cache()


def _evict(patcher: Any, free_bytes: float) -> None:
    """Drop weights from the card until this much is free. Unloading the model would discard its pinned copy too."""
    evictable = 0 if patcher.offload_device == patcher.load_device else patcher.loaded_size()
    if patcher.is_dynamic():  # beyond its streamed pages it would drop the small, patched weights too
        evictable -= patcher.model.model_loaded_weight_memory
    shortfall = min(evictable, free_bytes - management.get_free_memory(patcher.load_device))
    if shortfall > 0:
        patcher.partially_unload(patcher.offload_device, int(shortfall))


def release_all() -> str:
    """Evict every model from every card, and say what that freed."""
    patchers = [each for each in management.loaded_models() if each and not management.is_device_cpu(each.load_device)]
    before = [patcher.loaded_size() for patcher in patchers]
    for patcher in patchers:
        _evict(patcher, math.inf)
    gc.collect()
    management.soft_empty_cache()
    freed = [
        f"{(size - patcher.loaded_size()) / GIB:.2f} GiB of {type(patcher.model).__name__} from {patcher.load_device}"
        for patcher, size in zip(patchers, before, strict=True)
        if size > patcher.loaded_size()
    ]
    free = management.get_free_memory(management.get_torch_device())
    return f"released {', '.join(freed) or 'no weights'}; {free / GIB:.2f} GiB is free"


def require_system_memory(shape: Sequence[int], dtype: torch.dtype) -> None:
    """For frames of this shape. Pinned copies of weights give way first, since they can be read again."""
    needed = math.prod(shape) * dtype.itemsize

    def shortfall() -> int:
        beyond_ram = needed - psutil.virtual_memory().available
        with suppress(RuntimeError):  # Windows reports no swap while its performance counters are off
            return beyond_ram - psutil.swap_memory().free if beyond_ram > 0 else 0
        return 0

    for patcher in filter(None, reversed(management.loaded_models())):
        if shortfall() > 0:
            management.synchronize()
            patcher.partially_unload_ram(shortfall())
    if shortfall() > 0:
        raise DoesNotFitError(
            f"These {shape[0] * shape[2]} frames need {needed / GIB:.1f} GiB of system RAM as images, but only "
            f"{(needed - shortfall()) / GIB:.1f} GiB is free, swap included. H3 Lean Decode Video writes them "
            "straight to a file instead."
        )
