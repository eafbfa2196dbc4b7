"""MiniMax H3 in far less GPU memory, and faster."""

from __future__ import annotations

from typing import Any, TypeVar

from .errors import DoesNotFitError, H3LeanError, NonFiniteError, UnsupportedError
from .settings import Settings, Sparse

__all__ = ["DoesNotFitError", "H3LeanError", "NonFiniteError", "Sparse", "UnsupportedError", "optimize"]
__version__ = "0.1.0"

Module = TypeVar("Module")


def optimize(module: Module, *, scheduler: Any = None, **settings: Any) -> Module:
    """Give diffusers' H3 transformer the lean forward, in place, and return it.

    The keywords are those of the `H3LeanModel` node: `attention`, `memory`, `precision`, `kernels`,
    `budget_gib`, `heads_per_group` and `chunk_tokens`. `sparse=Sparse(...)` turns sparse attention on;
    it finds the current step through the pipeline's video `scheduler`. A second call replaces them all.
    """
    from .hosts.diffusers.transformer import make_lean

    make_lean(module, Settings(**settings), scheduler)
    return module
