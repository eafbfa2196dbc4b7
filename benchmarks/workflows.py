"""A saved workflow as a prompt for ComfyUI's API, which is otherwise the frontend's job.

Widgets are read by name, so the workflow must come from a frontend that saves `widgets_values_named`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .comfy_server import Graph

MUTED, BYPASSED = 2, 4  # a node's mode
SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS = -10, -20  # stand for node ids in a subgraph's links
NOTES = ("Note", "MarkdownNote")
DYNAMIC_COMBO = "COMFY_DYNAMICCOMBO_V3"
LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot")

Saved = Mapping[str, Any]


def to_prompt(workflow: Saved, object_info: Saved) -> Graph:
    """Ids are the frontend's: `140:127` is node 127 inside node 140. A type that the server lacks keeps its links."""
    subgraphs = {each["id"]: each for each in workflow.get("definitions", {}).get("subgraphs", [])}
    prompt = Graph()
    for node_id, node, given in _Level(workflow, subgraphs).flattened():
        schema = object_info.get(node["type"], {}).get("input", {})
        widgets = _widgets(schema, {**node.get("widgets_values_named", {}), **given})
        prompt.add(node["type"], node_id, **{**dict(widgets), **given})
    return prompt


def _widgets(schema: Saved, saved: Saved, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A widget that is newer than the workflow gets its default."""
    for name, (kind, *more) in {**schema.get("required", {}), **schema.get("optional", {})}.items():
        options = more[0] if more else {}
        choices = kind if isinstance(kind, list) else options.get("options", [])
        branches = {each["key"]: each["inputs"] for each in choices} if kind == DYNAMIC_COMBO else {}
        value = saved.get(prefix + name, options.get("default", next(iter(branches or choices), None)))
        if value is not None:
            yield prefix + name, value
        if branches:
            yield from _widgets(branches[value], saved, f"{prefix}{name}.")


class _Level:
    """The top graph, or one use of a subgraph by the node `holder` of the level `outer`."""

    def __init__(self, graph: Saved, subgraphs: Saved, outer: _Level | None = None, holder: Any = None) -> None:
        self.graph, self.subgraphs, self.outer, self.holder = graph, subgraphs, outer, holder
        self.prefix = f"{outer.prefix}{holder['id']}:" if outer else ""
        self.nodes = {node["id"]: node for node in graph["nodes"]}
        links = (each if outer else dict(zip(LINK_FIELDS, each, strict=False)) for each in graph["links"])
        self.links = {link["id"]: link for link in links}

    def flattened(self) -> Iterator[tuple[str, Saved, dict[str, Any]]]:
        """Each working node with its id, and what reaches it through links."""
        for node in self.nodes.values():
            if node["type"] in NOTES or node["mode"] in (MUTED, BYPASSED):
                continue
            if node["type"] in self.subgraphs:
                yield from self._inside(node).flattened()
            else:
                yield f"{self.prefix}{node['id']}", node, self._given(node)

    def _inside(self, node: Saved) -> _Level:
        return _Level(self.subgraphs[node["type"]], self.subgraphs, self, node)

    def _given(self, node: Saved) -> dict[str, Any]:
        sources = {each["name"]: self._source(each.get("link")) for each in node.get("inputs", [])}
        return {name: source for name, source in sources.items() if source is not None}

    def _source(self, link_id: int | None) -> Any:
        """A link of the prompt, the value of a widget on a subgraph's node, or None."""
        if link_id is None:
            return None
        origin, slot = self.links[link_id]["origin_id"], self.links[link_id]["origin_slot"]
        if self.outer and origin == SUBGRAPH_INPUTS:
            values = {**self.holder.get("widgets_values_named", {}), **self.outer._given(self.holder)}
            return values.get(self.graph["inputs"][slot]["name"])
        node = self.nodes[origin]
        if node["mode"] == MUTED:
            return None
        if node["mode"] == BYPASSED:
            inputs = [*node["inputs"][slot : slot + 1], *node["inputs"]]
            alike = (each.get("link") for each in inputs if each["type"] == node["outputs"][slot]["type"])
            return self._source(next(alike, None))
        if node["type"] in self.subgraphs:
            return self._inside(node)._output(slot)
        return [f"{self.prefix}{origin}", slot]

    def _output(self, slot: int) -> Any:
        ends = {(link["target_id"], link["target_slot"]): link_id for link_id, link in self.links.items()}
        return self._source(ends.get((SUBGRAPH_OUTPUTS, slot)))
