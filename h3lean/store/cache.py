"""Values on disk by key, within a size limit. Those used longest ago go first."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError
from ..files import stamp
from . import container, tree

MARK = "h3lean_cache"
ENTRY = re.compile(r"[0-9a-f]{64}\.h3cache")


@dataclass(frozen=True)
class Cache:
    folder: Path

    def get(self, key: str, nest: tree.Nest = tuple) -> Any:
        """None unless a sound entry is there."""
        path = self._path(key)
        try:
            tensors, record, _ = container.read(path)
            if not record or record.get("key") != key:
                return None
            value = tree.unpack(record.get("value"), tensors, nest)
        except CheckpointError:
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def put(self, key: str, value: Any, limit: int) -> None:
        tensors = {MARK: torch.zeros(0)}
        packed = tree.pack(value, tensors)
        if not all(map(container.is_finite, tensors.values())):
            raise CheckpointError("it holds NaN or infinity")
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size >= limit:
            raise CheckpointError(f"its {size:,} bytes exceed the cache's limit")
        self._shrink(limit - size)  # before writing too, for a disk that is nearly full
        container.write(self._path(key), tensors, {"key": key, "value": packed})
        self._shrink(limit)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.h3cache"

    def _shrink(self, limit: int) -> None:
        paths = (path for path in self.folder.glob("*.h3cache") if ENTRY.fullmatch(path.name))
        entries = sorted((found[1], found[0], path) for path in paths if (found := stamp(path)))
        total = sum(size for _, size, _ in entries)
        for _, size, path in entries:
            if total > limit:
                with suppress(OSError):  # another server may be reading it
                    path.unlink(missing_ok=True)
                    total -= size
