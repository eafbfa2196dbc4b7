"""Telling nested values apart by every bit of their tensors."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import container

DEEPEST = 12  # which also ends a cycle


def is_readable(value: Any) -> bool:
    """Whether it is a tensor of the ordinary kind, and no module's weight."""
    return type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_nested)


class Snapshot:
    """A copy in RAM, which another thread can digest while the original changes."""

    def __init__(self, value: Any) -> None:
        self.objects: set[str] = set()  # the types of what is no plain data, and so counts by its type alone
        self._tensors: dict[str, Tensor] = {}
        self._outline = self._visit(value, DEEPEST)

    def digest(self) -> str:
        result = hashlib.sha256(json.dumps(self._outline).encode())
        for piece in container.pieces(self._tensors):
            result.update(piece)
        return result.hexdigest()

    def _visit(self, value: Any, depth: int) -> Any:
        if is_readable(value):
            name = f"tensor {len(self._tensors)}"
            self._tensors[name] = value.to("cpu", copy=True)
            return name
        if isinstance(value, bool | int | float | str | bytes | None):
            return repr(value)
        if isinstance(value, list | tuple) and depth:
            return [self._visit(item, depth - 1) for item in value]
        if isinstance(value, Mapping) and depth:
            return [[self._visit(key, depth - 1), self._visit(value[key], depth - 1)] for key in sorted(value, key=str)]
        self.objects.add(type(value).__name__)
        return type(value).__name__
