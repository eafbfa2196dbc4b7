"""Sampling runs on disk: a folder each, with a file for every evaluation of the model."""

from __future__ import annotations

import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..errors import CheckpointError
from ..files import is_file, openable, stamp, written_whole
from ..units import GIB
from . import container, tree

FOLDER = re.compile(r"[0-9a-f]{16}")
ENTRY = re.compile(r"([0-9]{5,})\.h3step")
MOST_PROMPTS = 4
LEFT_FREE = GIB  # on the disk, for the video that the run is for


@dataclass(frozen=True)
class KeptRun:
    folder: Path

    @property
    def workflow(self) -> Path:
        return self.folder / "workflow.json"

    @property
    def last_used(self) -> int:
        """In nanoseconds."""
        return (stamp(self.folder) or (0, 0))[1]

    @property
    def size(self) -> int:
        return sum(found[0] for path in self._files() if (found := stamp(path)))

    def about(self) -> dict[str, Any]:
        """Empty if it is missing or damaged."""
        with suppress(OSError, ValueError, RecursionError):
            if isinstance(about := json.loads(openable(self.folder / "run.json").read_bytes()), dict):
                return about
        return {}

    def describe(self, about: dict[str, Any], workflow: Any = None) -> None:
        """`prompt` groups the runs that are kept or dropped together. Those that are `delivered` go first."""
        for path, content in ((self.folder / "run.json", about), (self.workflow, workflow)):
            if content is not None:
                with written_whole(path) as temporary:
                    temporary.write_text(json.dumps(content, default=str), encoding="utf-8")

    def has(self, index: int) -> bool:
        return is_file(self._path(index))

    def read(self, index: int) -> tuple[dict[str, Any], Any] | None:
        """An evaluation's facts and result. None unless a sound entry is there."""
        with suppress(CheckpointError):
            tensors, record, _ = container.read(self._path(index))
            if record and record.get("place") == [self.folder.name, index]:
                return record["facts"], tree.unpack(record["result"], tensors, tuple)
        return None

    def write(self, index: int, facts: dict[str, Any], result: Any, limit: int) -> None:
        """In the place of all entries from `index` on. Every kept run together stays within `limit` bytes."""
        tensors: dict[str, Tensor] = {}
        record = {"place": [self.folder.name, index], "facts": facts, "result": tree.pack(result, tensors)}
        if not all(map(container.is_finite, tensors.values())):
            raise CheckpointError("a step holds NaN or infinity")
        for path in self._files():
            if (entry := ENTRY.fullmatch(path.name)) and int(entry[1]) >= index:
                path.unlink(missing_ok=True)
        self._make_room(sum(tensor.nbytes for tensor in tensors.values()) + len(json.dumps(record)) + 1024, limit)
        container.write(self._path(index), tensors, record)

    def drop_older(self) -> None:
        """Leaves the runs of the last few prompts."""
        others = [(run, run.about().get("prompt")) for run in self._others()]
        prompts = [self.about().get("prompt")]
        for run, prompt in others:
            if prompt not in prompts:
                prompts.append(prompt)
            if prompts.index(prompt) >= MOST_PROMPTS:
                run.remove()

    def remove(self) -> None:
        shutil.rmtree(openable(self.folder), ignore_errors=True)

    def _make_room(self, size: int, limit: int) -> None:
        if (total := self.size + size) > limit:
            raise CheckpointError(f"they would pass the cache's limit of {limit / GIB:g} GiB")
        for run in self._others():
            if (total := total + run.size) > limit:
                run.remove()
        if shutil.disk_usage(self.folder).free < size + LEFT_FREE:
            raise CheckpointError(f"the disk of {self.folder.parent} is nearly full")

    def _others(self) -> list[KeptRun]:
        return [run for run in kept_runs(self.folder.parent) if run != self]

    def _files(self) -> list[Path]:
        """With what a kill has left half written."""
        with suppress(OSError):
            return list(openable(self.folder).rglob("*"))
        return []

    def _path(self, index: int) -> Path:
        return self.folder / f"{index:05}.h3step"


def run_with(folder: Path, key: str) -> KeptRun:
    return KeptRun(folder / key[:16])


def kept_runs(folder: Path) -> list[KeptRun]:
    """Those most worth keeping first."""
    with suppress(OSError):
        runs = [KeptRun(path) for path in folder.iterdir() if FOLDER.fullmatch(path.name)]
        return sorted(runs, key=lambda run: (bool(run.about().get("delivered")), -run.last_used))
    return []
