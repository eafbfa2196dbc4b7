"""`H3LeanLoadLatent`: following its file, and saying what it loaded."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from ....files import openable, stamp
from ....store import glance, names, origin
from . import latents
from .graph import constant


def state_of(name: str, segment: int = 1) -> list[Any] | None:
    path = names.look_up(*latents.place_of(name), segment)
    return [str(path), stamp(path)] if path else None


def fingerprint(graph: Any, node_id: str) -> Any:
    """A file that is not there yet may be written by this very prompt, and a computed name could be any."""
    name, segment = (constant(graph, node_id, each) for each in ("filename_prefix", "segment_index"))
    state = state_of(name, segment) if isinstance(name, str) and isinstance(segment, int) else None
    return state or float("nan")  # a new one each time, since ComfyUI's cache takes one NaN object to equal itself


def load(graph: Any, node_id: str, name: str, segment: int, expected_frames: int) -> tuple[dict[str, Any], str]:
    """The LATENT, and what to tell the user."""
    # Under --cache-none ComfyUI takes no fingerprints, and a checkpoint below must know which file this was.
    graph.get_node(node_id).setdefault("is_changed", [fingerprint(graph, node_id)])
    path, latent = latents.read(name, segment, expected_frames)
    facts = glance.in_words(latent.clip if latent.has_picture else None, latent.audio is not None)
    facts += [f"seed {seed!s:.20}" for seed in origin.seeds(latent.origin)[-1:]]
    facts.append(f"saved {datetime.fromtimestamp(openable(path).stat().st_mtime):%Y-%m-%d %H:%M}")
    return latents.to_host(latent), f"Loaded {latents.name_of(path)}\n{', '.join(facts)}"
