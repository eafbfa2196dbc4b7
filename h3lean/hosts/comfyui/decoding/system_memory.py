"""Refusing frames that system RAM cannot hold, before they are decoded."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import comfy.model_management as management
import psutil
import torch

from ....errors import DoesNotFitError
from ....units import GIB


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
