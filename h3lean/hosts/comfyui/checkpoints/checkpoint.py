"""`H3LeanCheckpoint`: deciding on a hit before anything above has run, and storing after a miss."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from comfy.nested_tensor import NestedTensor

from ....errors import CheckpointError
from ....units import GIB
from .. import environment
from . import caches, misses, plans
from .doubts import is_foreign
from .graph import CHECKPOINT, FRESH, digest, from_the_top, links
from .upstream import Survey


@dataclass
class Decision:
    key: str = ""
    doubt: str | None = None
    stored: Any = None
    why_missed: str | None = None
    copies: dict[str, Any] = field(default_factory=dict)  # a graph to run instead; its last node is the result


_decisions: weakref.WeakKeyDictionary[Any, dict[str, Decision]] = weakref.WeakKeyDictionary()  # by running prompt
_first_takes: dict[str, int] = {}


async def fingerprint(graph: Any, node_id: str) -> str:
    """Makes ComfyUI's own cache of this node, and of all below it, follow the files above."""
    found = await Survey.of(graph).finding(node_id)
    return digest(found.key, found.replaced)


async def decide(graph: Any, node_id: str, take: int, trust: bool) -> Decision:
    decisions, survey = _decisions.setdefault(graph, {}), Survey.of(graph)
    if node_id not in decisions:
        decision = Decision()
        try:
            decision.key = await _key(survey, node_id, take, trust)
            decision.stored = caches.values().get(decision.key, NestedTensor)
        except CheckpointError as error:
            decision.doubt = str(error)
        if decision.stored is None:
            decision.why_missed = None if decision.doubt else misses.explain(survey, node_id)
            decision.copies = await _fresh_copies(survey, node_id, take)
        decisions[node_id] = decision
    return decisions[node_id]


async def finish(graph: Any, node_id: str, value: Any, limit_gib: float) -> tuple[Any, str]:
    """The value, and what to say about it. A failure to store never fails the run."""
    decision, survey = _decisions[graph].pop(node_id), Survey.of(graph)
    if decision.stored is not None:
        return decision.stored, "Read from disk."
    try:
        if decision.doubt:
            raise CheckpointError(decision.doubt)
        await survey.require_unchanged(node_id)
        caches.values().put(decision.key, value, int(limit_gib * GIB))
    except CheckpointError as error:
        return value, f"Computed, and not stored: {str(error).rstrip('.')}."
    misses.remember(survey, node_id)
    for each, found in survey.above(node_id):
        if found.sampled_with:
            plans.remember(graph, each, *found.sampled_with)
    return value, "\n".join(filter(None, ["Computed and stored.", decision.why_missed]))


async def _key(survey: Survey, node_id: str, take: int, trust: bool) -> str:
    if "value" not in survey.sources(node_id):
        raise CheckpointError("its value is not connected")
    found = await survey.finding(node_id)
    if found.is_list:
        raise CheckpointError("it gets a list of values")
    if doubt := found.doubt or (None if trust else found.distrust):
        raise CheckpointError(doubt)
    await survey.require_unchanged(node_id)
    return digest(found.key, take, environment.describe())


async def _fresh_copies(survey: Survey, node_id: str, take: int) -> dict[str, Any]:
    """Copies of the nodes that ComfyUI would wrongly serve from memory, and of those between them and this one.

    Otherwise a replaced model would give the old result, and we would store that under the new key.
    """
    graph, own = survey.graph, survey.graph.get_node(node_id)
    # ComfyUI takes only the first item of a list from a copy.
    if FRESH in own["inputs"] or "value" not in links(own) or (await survey.finding(node_id)).is_list:
        return {}
    maker = survey.sources(node_id)["value"][0]
    retaken = _first_takes.setdefault((await survey.finding(maker)).key, take) != take

    def sources(each: str) -> list[str]:
        """Without other checkpoints, each of which sees to what is above it."""
        linked = [source for source, _ in links(graph.get_node(each)).values()]
        return [source for source in linked if graph.get_node(source)["class_type"] != CHECKPOINT]

    copies: dict[str, Any] = {}
    new_ids: dict[str, str] = {}
    for current in from_the_top(node_id, sources):
        node = graph.get_node(current)
        moved = {name: [new_ids[source], slot] for name, (source, slot) in links(node).items() if source in new_ids}
        replaced = (await survey.finding(current)).own_replaced
        again = (retaken and current == maker) or (take > 1 and is_foreign(node))
        if replaced or again or moved:
            # A new id as well, because a LoRA loader keeps its file on the node.
            mark = digest(replaced, again and take)[:12]
            new_ids[current] = f"{node_id}.{current}.{mark}"
            copies[new_ids[current]] = {
                "class_type": node["class_type"],
                "inputs": {**node["inputs"], **moved, FRESH: mark},
                "override_display_id": graph.get_display_node_id(current),
            }
    return copies
