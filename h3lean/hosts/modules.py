"""Telling an untouched torch module from one that somebody patched."""

from __future__ import annotations

from typing import Any


def has_own_forward(module: Any) -> bool:
    """Whether `forward` was replaced, on the instance or on its class."""
    # ComfyUI undoes a patch by storing the original bound method, so an instance `forward` proves nothing.
    function = getattr(module.forward, "__func__", None)
    if function is not type(module).forward or module.forward.__self__ is not module:
        return True
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return function.__globals__["__name__"] != owner.__module__


def has_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_patched(module: Any) -> bool:
    return has_own_forward(module) or has_hooks(module)
