"""Triton where it is installed. Without it the kernel files still import, for their torch twins."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = None

if triton and "do_not_specialize_on_alignment" not in inspect.signature(triton.jit).parameters:  # before 3.2
    triton = tl = None


def jit(function: Callable[..., Any], dialect: Any = triton) -> Any:
    """Compile once for all clips and plans: the arguments that vary with them are never specialised on."""
    if dialect is None:
        return function
    # Triton builds symbol names from the module's, which under ComfyUI is a file path.
    function.__module__ = "h3lean"
    varying = ["tokens", "heads", "dense_tiles", "kept", "rank", "height", "columns_in", "before", "front"]
    return dialect.jit(function, do_not_specialize=varying, do_not_specialize_on_alignment=["scales"])
