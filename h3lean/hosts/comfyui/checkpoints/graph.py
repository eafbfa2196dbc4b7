"""Reading the running prompt."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import nodes
from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state

CHECKPOINT = "H3LeanCheckpoint"
FRESH = "h3lean_fresh"  # an input that no node reads, but that ComfyUI's cache tells apart
PRIMITIVES = "PrimitiveInt", "PrimitiveString", "PrimitiveStringMultiline"


def running_graph() -> Any:
    """ComfyUI gives `fingerprint_inputs` no graph among the hidden inputs."""
    return get_progress_state().dynprompt


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


def links(node: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: value for name, value in node["inputs"].items() if is_link(value)}


def widgets(node: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node["inputs"].items() if not is_link(value) and name != FRESH}


def class_of(node: dict[str, Any]) -> Any:
    return nodes.NODE_CLASS_MAPPINGS[node["class_type"]]


def constant(graph: Any, node_id: str, name: str) -> Any:
    """What an input is set to, here or on a primitive node. None if it has to be computed."""
    value = graph.get_node(node_id)["inputs"].get(name)
    while is_link(value):
        source = graph.get_node(value[0])
        value = source["inputs"].get("value") if source["class_type"] in PRIMITIVES else None
    return value


def from_the_top(last: str, sources: Callable[[str], Iterable[str]]) -> Iterator[str]:
    """A node and all above it, each once and after its sources. No depth overflows the stack."""
    seen, path = {last}, [(last, iter(sources(last)))]
    while path:
        source = next((each for each in path[-1][1] if each not in seen), None)
        if source is None:
            yield path.pop()[0]
        else:
            seen.add(source)
            path.append((source, iter(sources(source))))


def ancestry(graph: Any, node_id: str) -> dict[str, Any]:
    """The node and all above it, in the format of ComfyUI's API."""
    found = from_the_top(node_id, lambda each: (source for source, _ in links(graph.get_node(each)).values()))
    return {each: {part: graph.get_node(each)[part] for part in ("class_type", "inputs")} for each in found}
