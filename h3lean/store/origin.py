"""The prompts and seeds that made a latent, from the graph that was saved with it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any


def of_metadata(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Of a file that is not ours. ComfyUI's `prompt` is the whole graph, and a script's is plain text."""
    with suppress(KeyError, ValueError, RecursionError):
        if isinstance(graph := json.loads(metadata["prompt"]), dict):
            return {"graph": graph}
    return {name: metadata[name] for name in ("prompt", "seed") if metadata.get(name)}


def prompts(origin: Mapping[str, Any]) -> list[Any]:
    return _values(origin, ("prompt", "text"))


def seeds(origin: Mapping[str, Any]) -> list[Any]:
    return _values(origin, ("seed", "noise_seed"))


def _values(origin: Mapping[str, Any], names: tuple[str, ...]) -> list[Any]:
    graph = origin.get("graph")
    nodes = graph.items() if isinstance(graph, dict) else ()
    inputs = {
        key: node["inputs"] for key, node in nodes if isinstance(node, dict) and isinstance(node.get("inputs"), dict)
    }
    found = []
    for value in (each.get(name) for each in (origin, *inputs.values()) for name in names):
        if isinstance(value, list) and value:  # a link, perhaps from a primitive node
            value = inputs.get(str(value[0]), {}).get("value")
        if isinstance(value, str | int) and value != "":
            found.append(value)
    return list(dict.fromkeys(found))
