"""A key for all that a node depends on, whatever the graph's numbering."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

import nodes
from comfy_execution.graph_utils import is_link
from execution import IsChangedCache

from ....errors import CheckpointError
from .. import environment
from . import named_files

CHECKPOINT = "H3LeanCheckpoint"
PASSING_ON = {"H3LeanSaveLatent": "samples", "H3LeanBarrier": "av_latent", CHECKPOINT: "value"}
FRESH = "h3lean_fresh"  # an input that no node reads, but that ComfyUI's cache tells apart
PATH_INPUT = re.compile(r"file|path|folder|dir(ectory)?$|_name$|url", re.IGNORECASE)
SAYING_NOTHING = (False, [False], [True], [None], [""])  # no fingerprint, or one that nobody computed
WIDGET_TYPES = ("STRING", "COMBO", "INT", "FLOAT", "BOOLEAN")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


def links(node: dict[str, Any]) -> dict[str, list[Any]]:
    return {name: value for name, value in node["inputs"].items() if is_link(value)}


def widgets(node: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in node["inputs"].items() if not is_link(value) and name != FRESH}


def class_of(node: dict[str, Any]) -> Any:
    return nodes.NODE_CLASS_MAPPINGS[node["class_type"]]


def is_foreign(node: dict[str, Any]) -> bool:
    return not (environment.is_core(class_of(node)) or environment.is_ours(class_of(node)))


def ancestry(graph: Any, node_id: str) -> dict[str, Any]:
    """The node and all above it, in the format of ComfyUI's API."""
    found: dict[str, Any] = {}
    waiting = [node_id]
    while waiting:
        if (current := waiting.pop()) not in found:
            node = graph.get_node(current)
            found[current] = {"class_type": node["class_type"], "inputs": node["inputs"]}
            waiting += [source for source, _ in links(node).values()]
    return found


@dataclass(frozen=True)
class Finding:
    key: str
    doubt: str | None  # why the same key may not mean the same value
    is_list: bool
    references: list[named_files.Reference]
    checks_itself: bool


class Survey:
    """One look at a running prompt. With `trust`, other packs' nodes are taken to have no hidden inputs."""

    def __init__(self, graph: Any, trust: bool) -> None:
        self.graph, self.trust = graph, trust
        self.changes = IsChangedCache("", graph, None)
        self.findings: dict[str, Finding] = {}

    def source(self, link: list[Any]) -> list[Any]:
        """Where a link's value is really made."""
        node = self.graph.get_node(link[0])
        passed = links(node).get(PASSING_ON.get(node["class_type"], ""))
        return self.source(passed) if passed and node["inputs"].get("take", 1) == 1 else link

    async def of_link(self, link: list[Any]) -> Finding:
        node_id, slot = self.source(link)
        found = await self.of_node(node_id)
        lists = getattr(class_of(self.graph.get_node(node_id)), "OUTPUT_IS_LIST", None) or ()
        return Finding(digest(found.key, slot), found.doubt, found.is_list or any(lists[int(slot) :][:1]), [], False)

    async def of_node(self, node_id: str) -> Finding:
        if node_id not in self.findings:
            self.findings[node_id] = await self._examine(node_id)
        return self.findings[node_id]

    async def _examine(self, node_id: str) -> Finding:
        node = self.graph.get_node(node_id)
        kind, values = node["class_type"], widgets(node)
        sources = {name: await self.of_link(link) for name, link in sorted(links(node).items())}
        doubt = next((source.doubt for source in sources.values() if source.doubt), None)
        is_list = not getattr(class_of(node), "INPUT_IS_LIST", False) and any(each.is_list for each in sources.values())
        # Our nodes use this hook to be run again, and only the loaders to report a change.
        silent = environment.is_ours(class_of(node)) and kind not in ("H3LeanLoadLatent", "H3Pass1CheckpointLoad")
        fingerprint = False if silent else await self.changes.get(node_id)
        references = list(named_files.references(values))
        state: list[Any] = []
        try:
            references += self._check(node, fingerprint)
            _plain(values, "one of its inputs is an object")
            state = [_plain(fingerprint, "it asks to run every time"), list(map(named_files.identity, references))]
            if is_foreign(node):
                state.append(environment.pack_sources(class_of(node)))
        except CheckpointError as error:
            doubt = doubt or f"{kind} (node {self.graph.get_display_node_id(node_id)}): {error}"
        if kind == CHECKPOINT:
            values = {"take": values.get("take")}
        key = digest(kind, values, {name: source.key for name, source in sources.items()}, state)
        return Finding(key, doubt, is_list, references, fingerprint is not False and not is_foreign(node))

    def _check(self, node: dict[str, Any], fingerprint: Any) -> list[named_files.Reference]:
        """Raises if the node depends on something unseen. Returns what its computed inputs could name."""
        node_class = class_of(node)
        if environment.is_ours(node_class):
            return []
        if getattr(node_class, "NOT_IDEMPOTENT", False):
            raise CheckpointError("it says that equal inputs give different results")
        # Asking a loader for its inputs lists its whole folder.
        schema = node_class.INPUT_TYPES() if links(node) or is_foreign(node) else {}
        declared = {**schema.get("required", {}), **schema.get("optional", {})}
        computed = {name: declared[name] for name in links(node) if name in declared and _is_widget(declared[name])}
        hidden = schema.get("hidden")
        if re.search("DYNPROMPT|EXECUTION_LIST", str(hidden)):
            raise CheckpointError("it steers the running graph")
        if name := next((name for name, spec in computed.items() if _takes_a_file(name, spec)), None):
            raise CheckpointError(f"its {name} is computed, so the file cannot be known beforehand")
        # A fingerprint is made from widgets alone, so it says nothing about inputs that are computed or hidden.
        if is_foreign(node) and not self.trust and (fingerprint in SAYING_NOTHING or computed or hidden):
            raise CheckpointError(
                "another pack's node may read files or draw random numbers. "
                "If this one depends only on its inputs and the files that they name, turn on trust_other_packs"
            )
        return [named_files.EMBEDDINGS] if any(spec[0] == "STRING" for spec in computed.values()) else []


def _is_widget(spec: Any) -> bool:
    return isinstance(spec[0], list | tuple) or str(spec[0]) in WIDGET_TYPES


def _takes_a_file(name: str, spec: Any) -> bool:
    if spec[0] == "STRING":
        return bool(PATH_INPUT.search(name)) and "prefix" not in name
    options = spec[1].get("options", ()) if str(spec[0]) == "COMBO" and len(spec) > 1 else spec[0]
    return isinstance(options, list | tuple) and any(named_files.FILE_NAME.fullmatch(str(each)) for each in options)


def _plain(value: Any, complaint: str) -> Any:
    """As JSON. NaN and objects equal nothing, here as in ComfyUI's own cache."""
    if isinstance(value, list | tuple):
        return [_plain(item, complaint) for item in value]
    if isinstance(value, dict):
        return sorted((repr(name), _plain(item, complaint)) for name, item in value.items())
    if isinstance(value, bool | int | float | str | bytes | None) and value == value:
        return repr(value)
    raise CheckpointError(complaint)
