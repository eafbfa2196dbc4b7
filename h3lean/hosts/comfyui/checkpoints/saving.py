"""`H3LeanSaveLatent`: running whenever the file would otherwise be wrong, and only then."""

from __future__ import annotations

import secrets
import weakref
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from execution import IsChangedCache

from ....errors import CheckpointError
from ....files import Stamp, openable, stamp, try_writing
from ....store import earlier, names, tokens
from ....store import latent as store
from . import latents
from .graph import ancestry, digest, widgets
from .rescue import rescued

SAVERS = "H3LeanSaveLatent", "H3Pass1CheckpointSave"


@dataclass
class Claim:
    """What one graph has written."""

    fingerprint: str = field(default_factory=secrets.token_hex)
    stamps: dict[Path, Stamp | None] = field(default_factory=dict)


_claims: dict[str, Claim] = {}
_running: weakref.WeakKeyDictionary[Any, dict[str, Claim]] = weakref.WeakKeyDictionary()  # by prompt and node


def require_writable(prefix: str) -> None:
    path = names.path_of(latents.output_folder(), prefix, 1)
    try:
        try_writing(path)
    except OSError as error:
        raise CheckpointError(f"Choose another prefix: {path.parent} cannot be written ({error}).") from error


async def fingerprint(graph: Any, node_id: str) -> str:
    """Steady while the files hold what this graph wrote. Running always would rerun all that is below, too."""

    def target(each: str) -> list[Any]:
        return [graph.get_node(each)["inputs"].get(name) for name in ("filename_prefix", "segment_index")]

    # Nodes that share a name displace one another, so they share a claim.
    savers = {each for each in graph.all_node_ids() if graph.get_node(each)["class_type"] in SAVERS}
    sharing = [each for each in savers if target(each) == target(node_id)]
    above = {name: node for each in sharing for name, node in ancestry(graph, each).items()}
    changes = IsChangedCache("", graph, None)
    states = {each: await changes.get(each) for each in above if each not in savers}
    key = digest(above, states, with_widgets(graph, str(target(node_id)[0])))
    if key not in _claims or any(stamp(path) != written for path, written in _claims[key].stamps.items()):
        _claims[key] = Claim()
    _running.setdefault(graph, {})[node_id] = _claims[key]
    return _claims[key].fingerprint


def save(
    graph: Any, node_id: str, samples: dict[str, Any], prefix: str, segment: int, label: int, myang_name: bool
) -> str:
    """Returns what to tell the user."""
    root = latents.output_folder()
    with rescued(*latents.streams(samples["samples"])):
        latent = latents.with_origin(replace(latents.from_host(samples), segment=segment, label=label))
        with store.explained("The latent was not saved"):
            store.check(latent)
        prefix = tokens.with_time(tokens.with_values(with_widgets(graph, prefix), vars(latent.clip)))
        path = names.path_of(root, prefix, segment, names.MYANG if myang_name else names.OURS)
        kept = earlier.save(path, latent)
        if names.look_up(root, prefix, segment) != path:  # it was there already, but the other name is newer
            openable(path).touch()
    if claim := _running.get(graph, {}).get(node_id):
        claim.stamps[path] = stamp(path)
    return f"Saved {latents.name_of(path)}" + (f"\nThe earlier file is kept as {latents.name_of(kept)}" if kept else "")


def with_widgets(graph: Any, prefix: str) -> str:
    """The frontend fills in `%KSampler.seed%` for ComfyUI's own Save nodes alone. A node goes by type or by title."""
    nodes = list(graph.get_original_prompt().values()) if "%" in prefix else []
    named = [(node["class_type"], node) for node in nodes]
    named += [(node.get("_meta", {}).get("title"), node) for node in nodes]
    values = {f"{name}.{widget}": value for name, node in reversed(named) for widget, value in widgets(node).items()}
    return tokens.with_values(prefix, values)
