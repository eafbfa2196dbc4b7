"""ComfyUI's memory manager, as the engine's host."""

from __future__ import annotations

from typing import Any

import comfy.model_management as management
import comfy.model_prefetch

from ...memory import is_out_of_memory
from ...plan import Room


class ComfyHost:
    """Subclasses say which weights their stage uses."""

    _graph_failed = False

    def __init__(self, patcher: Any) -> None:
        self.patcher = patcher
        self.device = patcher.load_device
        # A dropped VAE lingers in a reference cycle. Collected midway, it would
        # vanish from the list of loaded models while we or the host walk through it.
        self._kept_alive = management.loaded_models()
        management.cleanup_models()  # on Python 3.15, the entry of a collected one stays, and fails the next load

    def room(self) -> Room:
        free = management.get_free_memory(self.device)
        if management.is_device_cpu(self.device):
            return Room(free)
        free += sum(each.model_loaded_memory() for each in self.loaded() if each.model.offload_device != self.device)
        buffers = management.STREAM_AIMDO_CAST_BUFFERS.values()  # which `staging` counts
        free += sum(each.size() for each in buffers if each.device == self.device.index)
        weights, staging = self._weight_and_staging_bytes()
        return Room(int(free - management.extra_reserved_memory() - staging), int(weights))

    def _weight_and_staging_bytes(self) -> tuple[int, int]:
        raise NotImplementedError

    def make_room(self, free_bytes: int) -> None:
        if management.is_device_cpu(self.device):
            return
        free_bytes += management.extra_reserved_memory()
        if management.get_free_memory(self.device) >= free_bytes:
            return
        # Unloading a model whole would strip its patches in the middle of sampling.
        in_use = [each for each in self.loaded() if each.currently_used or each.model.model is self.patcher.model]
        management.free_memory(free_bytes, self.device, keep_loaded=in_use)
        evict(self.patcher, free_bytes)

    def is_out_of_memory(self, error: Exception) -> bool:
        if "aimdo memory compile error" in str(error) and not self._graph_failed:
            self._graph_failed = True  # once: it follows a failed allocation that some library survived
            return True
        return management.is_oom(error) or is_out_of_memory(error)

    def abandon_forward(self) -> None:
        comfy.model_prefetch.cleanup_prefetch_queues()
        # A cast that failed halfway would otherwise count as prefetched, and its stale buffer be read.
        comfy.model_prefetch.cleanup_prefetched_modules(self.patcher.model, list(self.patcher.model.modules()))
        management.soft_empty_cache()

    def check_interrupt(self) -> None:
        management.throw_exception_if_processing_interrupted()

    def loaded(self) -> list[Any]:
        return [each for each in management.current_loaded_models if each.device == self.device and each.model]


def outside_allocation_graph(executor: Any, *args: Any, **kwargs: Any) -> Any:
    """A wrapper that ends the graph which later releases begin around the model, before anything is in it.

    Once an allocation has failed under that graph, the first of its tensors to be freed aborts the process, and
    an exception frees temporaries before any handler runs. Our plan fixes the allocations anyway.
    """
    if hasattr(comfy.model_prefetch, "malloc_graph_end"):
        comfy.model_prefetch.malloc_graph_end()
    return executor(*args, **kwargs)


def evict(patcher: Any, free_bytes: float) -> None:
    """Drop weights from the card until this much is free. Unloading the model would discard its pinned copy too."""
    evictable = 0 if patcher.offload_device == patcher.load_device else patcher.loaded_size()
    if patcher.is_dynamic():  # beyond its streamed pages it would drop the small, patched weights too
        evictable -= patcher.model.model_loaded_weight_memory
    shortfall = min(evictable, free_bytes - management.get_free_memory(patcher.load_device))
    if shortfall > 0:
        patcher.partially_unload(patcher.offload_device, int(shortfall))
