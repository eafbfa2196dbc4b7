"""What decides a result besides the graph: the code, the card and the launch flags."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.model_management
import folder_paths
import torch
from comfy.cli_args import args

from ...errors import CheckpointError
from . import STARTED

OURS = Path(__file__).parents[2]
HOST = Path(folder_paths.__file__).resolve().parent
CORE_NODES = HOST / "nodes.py", HOST / "comfy_extras"

# A flag counts unless its name has one of these words, so that one we have never heard of does.
HARMLESS = {
    *("listen", "port", "tls", "cors", "upload", "compress", "launch", "user", "api", "database", "front", "manager"),
    *("directory", "paths", "verbose", "log", "print", "debug", "preview", "metadata", "asset", "assets", "feature"),
}


@functools.cache
def describe() -> dict[str, Any]:
    """Under names that a user can be told."""
    flags = {
        f"the launch flag --{name.replace('_', '-')}": sorted(map(str, value)) if isinstance(value, set) else str(value)
        for name, value in vars(args).items()
        if HARMLESS.isdisjoint(name.split("_")) and not name.startswith("cache_")
    }
    device = comfy.model_management.get_torch_device()
    return {
        **flags,
        "the card": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "torch": str(torch.__version__),
        "comfy-kitchen": importlib.metadata.version("comfy-kitchen"),
        "h3lean's code": _sources(OURS),
        "ComfyUI's code": [_sources(place) for place in (HOST / "comfy", *CORE_NODES)],
    }


@functools.cache
def is_core(node_class: Any) -> bool:
    return any(_source_of(node_class).resolve().is_relative_to(place) for place in CORE_NODES)


def is_ours(node_class: Any) -> bool:
    return node_class.__module__.startswith(__name__.rpartition(".")[0] + ".")


def pack_of(code: Any) -> Path | None:
    """The entry of custom_nodes that a class or function comes from."""
    return pack_with(_source_of(code))


def pack_with(file: Path | str) -> Path | None:
    packs = set(map(Path, folder_paths.get_folder_paths("custom_nodes")))
    return next((place for place in (Path(file), *Path(file).parents) if place.parent in packs), None)


def pack_sources(node_class: Any) -> list[Any]:
    """The state of the code of the pack that a node comes from."""
    pack = pack_of(node_class)
    if pack is None:
        raise CheckpointError("it is an API node, or its code is not in custom_nodes")
    return _sources(pack)


def _source_of(code: Any) -> Path:
    return Path(getattr(sys.modules.get(getattr(code, "__module__", "")), "__file__", None) or "")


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
