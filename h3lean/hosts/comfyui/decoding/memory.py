"""ComfyUI's memory manager, as the host of an encode or a decode."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import comfy.model_management as management
import torch

from ....units import MIB
from ...modules import replaced
from ..memory import ComfyHost, evict

# Left outside torch's cache, for the buffers that streamed weights pass through.
STAGING_BYTES = 256 * MIB


class StageHost(ComfyHost):
    """For a stage before or after sampling, which uses the weights of one `part` of a model. A `whole` one stays."""

    def __init__(self, patcher: Any, part: Any, whole: bool = False) -> None:
        super().__init__(patcher)
        self._part, self._whole, self._staging = part, whole, STAGING_BYTES

    @functools.cached_property
    def _weights(self) -> int:
        return self.patcher.model_size() if self._part is self.patcher.model else management.module_size(self._part)

    def _weight_and_staging_bytes(self) -> tuple[int, int]:
        return self._weights, self._staging

    def load(self, working_bytes: int) -> None:
        with reloading_quickly(self.patcher):
            management.load_models_gpu([self.patcher], memory_required=working_bytes, force_full_load=self._whole)

    def prepare_for_load(self, working_bytes: int) -> None:
        """So that the host's own load, which we cannot repeat, has nothing left to allocate."""
        if not (self.patcher.is_dynamic() and self.patcher in management.loaded_models()):
            self.load(working_bytes)  # for a streamed model, a second one costs as much as encoding a small image

    def has_room(self, working_bytes: int) -> bool:
        """For all the weights too. It takes no time to tell."""
        missing = self.patcher.model_size() - self.patcher.loaded_size()
        margin = management.extra_reserved_memory() + self._staging
        return management.get_free_memory(self.device) >= working_bytes + missing + margin

    def make_room(self, free_bytes: int) -> None:
        """Other models give way for this one's weights too. The host evicts no streamed model for another."""
        if management.is_device_cpu(self.device):
            return
        margin = management.extra_reserved_memory() + self._staging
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


@contextmanager
def reloading_quickly(patcher: Any) -> Iterator[None]:
    """The host sets up a streamed model's layers on every load, in 0.1 s. Meanwhile, it skips those that are set up."""

    def load(hosts: Callable[..., Any], device_to: Any = None, *args: Any, **kwargs: Any) -> Any:
        model, small_weights = patcher.model, patcher.model.model_loaded_weight_memory
        same_load = model.device == device_to and model.current_weight_patches_uuid == patcher.patches_uuid
        if not (small_weights and same_load) or patcher.object_patches:
            return hosts(device_to, *args, **kwargs)
        with (
            replaced(patcher, "_load_list", lambda *_, **__: []),
            replaced(patcher, "restore_loaded_backups", lambda: 0),
        ):
            result = hosts(device_to, *args, **kwargs)
        model.model_loaded_weight_memory = small_weights
        return result

    with replaced(patcher, "load", functools.partial(load, patcher.load)) if patcher.is_dynamic() else nullcontext():
        yield


class VaeHost(StageHost):
    """For one `activity`, encode or decode, which uses only that half of the VAE's weights."""

    def __init__(self, vae: Any, activity: str) -> None:
        model = vae.first_stage_model
        super().__init__(vae.patcher, getattr(model, f"{activity}r", model), vae.disable_offload)
        self.activity = activity
