"""`H3LeanBarrier`: giving the cards' memory back."""

from __future__ import annotations

import gc
import math

import comfy.model_management as management

from ....units import GIB
from ..memory import evict


def release_all() -> str:
    """Evict every model from every card, and say what that freed."""
    patchers = [each for each in management.loaded_models() if each and not management.is_device_cpu(each.load_device)]
    before = [patcher.loaded_size() for patcher in patchers]
    for patcher in patchers:
        evict(patcher, math.inf)
    gc.collect()
    management.soft_empty_cache()
    freed = [
        f"{(size - patcher.loaded_size()) / GIB:.2f} GiB of {type(patcher.model).__name__} from {patcher.load_device}"
        for patcher, size in zip(patchers, before, strict=True)
        if size > patcher.loaded_size()
    ]
    free = management.get_free_memory(management.get_torch_device())
    return f"released {', '.join(freed) or 'no weights'}; {free / GIB:.2f} GiB is free"
