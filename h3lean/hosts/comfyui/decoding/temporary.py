"""The decode nodes' files in ComfyUI's temporary folder. Each node keeps those of its latest inputs alone."""

from __future__ import annotations

import secrets
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import InputImpl
from comfy_execution.utils import get_executing_context

from ..checkpoints.graph import ancestry, digest, running_graph


class TemporaryName(str):
    """Its file goes when it does. A trimmed video holds the same name, and so keeps the file too."""


class DecodedVideo(InputImpl.VideoFromFile):
    """The whole of such a file. Trimming or cropping it gives a video of the host's own class."""


@dataclass
class Kept:
    inputs: str
    fingerprint: str = field(default_factory=secrets.token_hex)
    names: weakref.WeakSet[TemporaryName] = field(default_factory=weakref.WeakSet)


_kept: dict[str, Kept] = {}  # by node


def new_name(suffix: str) -> TemporaryName:
    path = Path(folder_paths.get_temp_directory(), f"h3lean_{secrets.token_hex(16)}{suffix}")
    name, running = TemporaryName(path), get_executing_context()
    weakref.finalize(name, _remove, path)
    if running and running.node_id in _kept:
        _kept[running.node_id].names.add(name)
    return name


def fingerprint(*other_inputs: Any) -> str:
    """Steady while the inputs and files stay. No old value returns, so ComfyUI never serves a removed file."""
    node_id = get_executing_context().node_id
    inputs, kept = digest(ancestry(running_graph(), node_id), other_inputs), _kept.get(node_id)
    paths = [Path(name) for name in kept.names] if kept else []
    if not kept or kept.inputs != inputs or not all(path.is_file() for path in paths):
        for path in paths:
            _remove(path)
        kept = _kept[node_id] = Kept(inputs)
    return kept.fingerprint


def _remove(path: Path) -> None:
    with suppress(OSError):  # Windows keeps a file that is open, and ComfyUI clears the folder when it starts
        path.unlink()
