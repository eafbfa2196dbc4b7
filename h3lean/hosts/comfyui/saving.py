"""`H3LeanSaveLatent`: running whenever the file would otherwise be wrong, and only then."""

from __future__ import annotations

import json
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from comfy.cli_args import args
from comfy_execution.utils import get_executing_context

from ...errors import CheckpointError
from ...files import Stamp, stamp
from ...store import container, names
from . import latents
from .rescue import rescued
from .upstream import Survey, ancestry, digest


@dataclass
class Written:
    key: str
    fingerprint: str = field(default_factory=secrets.token_hex)
    stamp: Stamp | None = None
    writer: tuple[str, str] | None = None


_written: dict[Path, Written] = {}


def path_of(prefix: str, segment: int, myang_name: bool) -> Path:
    return names.path_of(latents.output_folder(), prefix, segment, names.MYANG if myang_name else names.OURS)


async def fingerprint(graph: Any, node_id: str, path: Path, label: int) -> str:
    """Steady while the file holds what this graph wrote. Running always would rerun all that is below, too."""
    found = await Survey(graph, trust=True).of_link(graph.get_node(node_id)["inputs"]["samples"])
    key, last = digest(found.key, label), _written.get(path)
    if not last or last.key != key or last.stamp is None or last.stamp != stamp(path):
        _written[path] = Written(key)
    return _written[path].fingerprint


def save(graph: Any, samples: dict[str, Any], prefix: str, segment: int, label: int, myang_name: bool) -> Path:
    latent = replace(latents.from_host(samples), segment=segment, label=label)
    running = get_executing_context()
    writer = running.prompt_id, running.node_id
    with rescued(latent.video, latent.audio):  # a computed prefix or segment is only known after sampling
        path = path_of(prefix, segment, myang_name)
        written = _written.setdefault(path, Written(""))
        if running.list_index and written.writer == writer:
            raise CheckpointError(f"A list of latents would all go to {path}. Give each its own segment_index.")
    workflow = ancestry(graph, running.node_id)
    fits = len(json.dumps(workflow)) < container.RECORD_LIMIT // 2
    latents.save(path, latent, **({"graph": workflow} if fits and not args.disable_metadata else {}))
    # If two nodes write one file, neither may count on it.
    written.stamp = (
        None if written.writer and written.writer != writer and written.writer[0] == writer[0] else stamp(path)
    )
    written.writer = writer
    return path
