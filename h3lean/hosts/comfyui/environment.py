"""What decides a result besides the graph: the code, the card and the launch flags."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import torch
from comfy.cli_args import args

from ...errors import CheckpointError

STARTED = time.time_ns()
OURS = Path(__file__).parents[2]
HOST = Path(folder_paths.__file__).parent

# A flag counts unless its name has one of these words, so that one we have never heard of does.
HARMLESS = {
    *("listen", "port", "tls", "cors", "upload", "compress", "launch", "user", "api", "database", "front", "manager"),
    *("directory", "paths", "verbose", "log", "print", "debug", "preview", "metadata", "asset", "assets", "feature"),
}


@functools.cache
def describe() -> list[Any]:
    flags = {
        name: sorted(map(str, value)) if isinstance(value, set) else str(value)
        for name, value in vars(args).items()
        if HARMLESS.isdisjoint(name.split("_")) and not name.startswith("cache_")
    }
    device = comfy.model_management.get_torch_device()
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    code = [_sources(place) for place in (OURS, HOST / "comfy", HOST / "comfy_extras", HOST / "nodes.py")]
    return [flags, card, torch.__version__, importlib.metadata.version("comfy-kitchen"), code]


def is_core(node_class: Any) -> bool:
    return getattr(node_class, "RELATIVE_PYTHON_MODULE", "nodes").split(".")[0] in ("nodes", "comfy_extras")


def is_ours(node_class: Any) -> bool:
    return node_class.__module__.startswith(__name__.rpartition(".")[0] + ".")


def pack_sources(node_class: Any) -> list[Any]:
    """The state of the code of the pack that a node comes from."""
    try:
        source = Path(inspect.getfile(node_class))
    except (TypeError, OSError):
        source = Path()
    packs = set(map(Path, folder_paths.get_folder_paths("custom_nodes")))
    pack = next((place for place in (source, *source.parents) if place.parent in packs), None)
    if pack is None:
        raise CheckpointError(f"the code of {node_class.__name__} is not in custom_nodes")
    return _sources(pack)


@functools.cache
def _sources(place: Path) -> list[Any]:
    found = sorted((str(path.relative_to(place)), path.stat()) for path in _python_files(place) if path.exists())
    if any(STARTED < status.st_mtime_ns <= time.time_ns() for _, status in found):
        raise CheckpointError(f"{place.name} was updated after ComfyUI started")
    return [(name, status.st_size, status.st_mtime_ns) for name, status in found]


def _python_files(place: Path) -> Iterator[Path]:
    if place.is_file():
        yield place
    for folder, subfolders, files in os.walk(place):
        subfolders[:] = filter(str.isidentifier, subfolders)
        yield from (Path(folder, name) for name in files if name.endswith(".py"))
