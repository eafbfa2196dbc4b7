"""Giving one of ComfyUI's objects our methods, in such a way that other nodes' copies of it keep them."""

from __future__ import annotations

import functools
from typing import Any


def mixed_into(instance: Any, mixin: type) -> Any:
    if not isinstance(instance, mixin):
        instance.__class__ = _subclass(mixin, instance.__class__)
    return instance


@functools.cache
def _subclass(mixin: type, host_class: type) -> type:
    return type(host_class.__name__, (mixin, host_class), {})
