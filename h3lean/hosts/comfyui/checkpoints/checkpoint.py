"""`H3LeanCheckpoint`: deciding on a hit before anything above has run, and storing after a miss."""

from __future__ import annotations

import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import folder_paths
from comfy.nested_tensor import NestedTensor

from ....errors import CheckpointError
from ....store.cache import Cache
from ....units import GIB
from .. import environment
from . import named_files
from .upstream import CHECKPOINT, FRESH, Survey, digest, is_foreign, links


@dataclass(frozen=True)
class Decision:
    key: str
    doubt: str | None
    stored: Any = None
    copies: dict[str, Any] = field(default_factory=dict)  # a graph to run instead; its last node is the result


_decisions: weakref.WeakKeyDictionary[Any, dict[str, Decision]] = weakref.WeakKeyDictionary()  # by running prompt
_first_takes: dict[str, int] = {}


def cache() -> Cache:
    return Cache(Path(folder_paths.get_system_user_directory("cache"), "h3lean"))


async def fingerprint(graph: Any, node_id: str) -> str:
    """Makes ComfyUI's own cache of this node, and of all below it, follow the files above."""
    survey = Survey(graph, trust=True)
    key = (await survey.of_link(graph.get_node(node_id)["inputs"]["value"])).key
    return digest(key, sorted(filter(None, (_changed_files(survey, each) for each in survey.findings))))


async def decide(graph: Any, node_id: str, take: int, trust: bool) -> Decision:
    decisions = _decisions.setdefault(graph, {})
    if node_id not in decisions:
        survey = Survey(graph, trust)
        key, doubt = await _key(survey, node_id, take)
        stored = None if doubt else cache().get(key, NestedTensor)
        copies = {} if stored is not None else await _fresh_copies(survey, node_id, take)
        decisions[node_id] = Decision(key, doubt, stored, copies)
    return decisions[node_id]


async def finish(graph: Any, node_id: str, value: Any, take: int, trust: bool, limit_gib: float) -> tuple[Any, str]:
    """The value, and a line about it. A failure to store never fails the run."""
    decision = _decisions[graph].pop(node_id)
    if decision.stored is not None:
        return decision.stored, "Read from disk."
    try:
        if decision.doubt:
            raise CheckpointError(decision.doubt)
        if await _key(Survey(graph, trust), node_id, take) != (decision.key, None):
            raise CheckpointError("a file above changed during the run")
        cache().put(decision.key, value, int(limit_gib * GIB))
    except CheckpointError as error:
        return value, f"Computed, and not stored: {str(error).rstrip('.')}."
    return value, "Computed and stored."


async def _key(survey: Survey, node_id: str, take: int) -> tuple[str, str | None]:
    link = links(survey.graph.get_node(node_id)).get("value")
    if link is None:
        return "", "its value is not connected"
    found = await survey.of_link(link)
    try:
        if (await survey.of_node(node_id)).is_list:
            raise CheckpointError("it gets a list of values")
        for each in survey.findings:
            if is_foreign(node := survey.graph.get_node(each)) and _changed_files(survey, each):
                raise CheckpointError(f"{node['class_type']} may still hold a replaced file. Restart ComfyUI")
        return digest(found.key, take, environment.describe()), found.doubt
    except CheckpointError as error:
        return "", str(error)


def _changed_files(survey: Survey, node_id: str) -> str | None:
    found, changes = survey.findings[node_id], []
    for reference in [] if found.checks_itself else found.references:
        with suppress(CheckpointError):  # the survey has reported it
            changes.append(named_files.change_of(reference))
    return digest(changes) if any(change is not None for change in changes) else None


async def _fresh_copies(survey: Survey, node_id: str, take: int) -> dict[str, Any]:
    """Copies of the nodes that ComfyUI would wrongly serve from memory, and of those between them and this one.

    Otherwise a replaced model would give the old result, and we would store that under the new key.
    """
    graph, copies = survey.graph, {}
    own = graph.get_node(node_id)
    # ComfyUI takes only the first item of a list from a copy.
    if FRESH in own["inputs"] or "value" not in links(own) or (await survey.of_node(node_id)).is_list:
        return {}
    maker = survey.source(own["inputs"]["value"])[0]
    retaken = _first_takes.setdefault(survey.findings[maker].key, take) != take
    new_ids: dict[str, str] = {}

    def visit(current: str) -> str:
        if current not in new_ids:
            node = graph.get_node(current)
            inner = node["class_type"] == CHECKPOINT and current != node_id  # it sees to what is above it
            new_ids[current] = current if inner else copy(current, node)
        return new_ids[current]

    def copy(current: str, node: dict[str, Any]) -> str:
        inputs = {**node["inputs"], **{name: [visit(source), slot] for name, (source, slot) in links(node).items()}}
        changes = _changed_files(survey, current) if current in survey.findings else None
        again = (retaken and current == maker) or (take > 1 and is_foreign(node))
        if not (changes or again or inputs != node["inputs"]):
            return current
        # A new id as well, because a LoRA loader keeps its file on the node.
        mark = digest(changes, again and take)[:12]
        new_id, shown_as = f"{node_id}.{current}.{mark}", graph.get_display_node_id(current)
        copies[new_id] = {"class_type": node["class_type"], "inputs": {**inputs, FRESH: mark}}
        copies[new_id]["override_display_id"] = shown_as
        return new_id

    visit(node_id)
    return copies
