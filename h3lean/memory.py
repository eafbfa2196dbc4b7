"""Telling a lack of memory from other errors."""

from __future__ import annotations

import torch

from .errors import H3LeanError

# The driver, Triton, cuBLAS, cuDNN and ComfyUI's staging buffers report theirs as plain RuntimeErrors.
WORDS = ("out of memory", "out_of_memory", "alloc_failed", "allocation_failed", "vram grow failed")


def is_out_of_memory(error: BaseException) -> bool:
    """Guards nest, and what an inner one has given up on is final."""
    if isinstance(error, H3LeanError):
        return False
    text = str(error).lower() if isinstance(error, RuntimeError) else ""
    return isinstance(error, torch.OutOfMemoryError) or any(word in text for word in WORDS)
