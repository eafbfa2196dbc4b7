"""`H3LeanSaveLatent`: running whenever the file would otherwise be wrong, and only then."""

from __future__ import annotations

import json
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from comfy.cli_args import args
from comfy_execution.utils import get_executing_context

from ....errors import CheckpointError
from ....files import Stamp, stamp
from ....store import container, names
from . import latents
from .rescue import rescued
from .upstream import Survey, ancestry, digest


@dataclass
class Claim:
    """A file, and the node of the running prompt that answers for it."""

    key: str
    fingerprint: str = field(default_factory=secrets.token_hex)
    owner: tuple[str, str] | None = None
    stamp: Stamp | None = None  # after an owner wrote it


_claims: dict[Path, Claim] = {}
_last_writers: dict[Path, tuple[str, str]] = {}


def path_of(prefix: str, segment: int, myang_name: bool) -> Path:
    return names.path_of(latents.output_folder(), prefix, segment, names.MYANG if myang_name else names.OURS)


async def fingerprint(graph: Any, path: Path, label: int) -> str:
    """Steady while the file holds what this graph wrote. Running always would rerun all that is below, too."""
    running = get_executing_context()
    found = await Survey(graph, trust=True).of_link(graph.get_node(running.node_id)["inputs"]["samples"])
    key, claim = digest(found.key, label), _claims.get(path)
    if not claim or claim.key != key or claim.stamp is None or claim.stamp != stamp(path):
        claim = _claims[path] = Claim(key)
    claim.owner = running.prompt_id, running.node_id
    return claim.fingerprint


def save(graph: Any, samples: dict[str, Any], prefix: str, segment: int, label: int, myang_name: bool) -> Path:
    latent = replace(latents.from_host(samples), segment=segment, label=label)
    running = get_executing_context()
    writer = running.prompt_id, running.node_id
    with rescued(latent.video, latent.audio):  # a computed prefix or segment is only known after sampling
        path = path_of(prefix, segment, myang_name)
        if running.list_index and _last_writers.get(path) == writer:
            raise CheckpointError(f"A list of latents would all go to {path}. Give each its own segment_index.")
    workflow = json.dumps(ancestry(graph, running.node_id), default=str)
    keeps_graph = len(workflow) < container.RECORD_LIMIT // 2 and not args.disable_metadata
    latents.save(path, latent, **({"graph": json.loads(workflow)} if keeps_graph else {}))
    _last_writers[path] = writer
    if path in _claims and _claims[path].owner == writer:
        _claims[path].stamp = stamp(path)
    return path
