"""A key for all that a node depends on, whatever the graph's numbering."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from comfy_execution.graph import DynamicPrompt
from execution import IsChangedCache

from ....errors import CheckpointError
from ....settings import Settings
from .. import environment
from . import doubts, plans
from .doubts import is_foreign
from .graph import CHECKPOINT, class_of, digest, from_the_top, links, widgets
from .named_files import Reference, Sighting, references

MODEL = "H3LeanModel"
PASSING_ON = {"H3LeanSaveLatent": "samples", "H3LeanBarrier": "av_latent", CHECKPOINT: "value"}
# Of our nodes, only these have a fingerprint that reports a change. The others have one in order to be run again.
READERS = "H3LeanLoadLatent", "H3Pass1CheckpointLoad", "H3LeanDecodeSegments"
NO_PART_OF_THE_RESULT = {MODEL: ("resume", *plans.DIALS), CHECKPOINT: ("trust_other_packs", "limit_gib")}


@dataclass
class Finding:
    """Of one node, with all above it."""

    key: str = ""
    doubt: str | None = None  # why the same key may not mean the same value
    distrust: str | None = None  # likewise, unless the user trusts other packs
    is_list: bool = False
    replaced: str | None = None  # stands for the files that ComfyUI may hold an older copy of
    dials: plans.Dials | None = None  # on their way from a model node to a sampler, where they enter the key
    # The rest is of this node alone.
    facts: dict[str, Any] = field(default_factory=dict)  # what went into the key, under names that a user can be told
    fingerprint: Any = False
    sightings: list[Sighting] = field(default_factory=list)
    own_replaced: str | None = None
    sampled_with: tuple[str, plans.Dials] | None = None  # a key for its note on plans, and the dials


class Survey:
    """The one look that a prompt's checkpoints share, taken when ComfyUI takes its own."""

    def __init__(self, graph: Any) -> None:
        self.graph = weakref.proxy(graph)
        self._findings: dict[str, Finding] = {}
        self._sightings: dict[Reference, Sighting] = {}

    @staticmethod
    def of(graph: Any) -> Survey:
        return _surveys.setdefault(graph, Survey(graph))

    def sources(self, node_id: str) -> dict[str, list[Any]]:
        """Where the value on each of a node's links is really made."""
        return {name: self._maker(link) for name, link in sorted(links(self.graph.get_node(node_id)).items())}

    async def finding(self, node_id: str) -> Finding:
        def unseen(each: str) -> list[str]:
            return [source for source, _ in self.sources(each).values() if source not in self._findings]

        for each in [] if node_id in self._findings else from_the_top(node_id, unseen):
            self._findings[each] = await self._examine(each)
        return self._findings[node_id]

    def above(self, node_id: str) -> Iterator[tuple[str, Finding]]:
        """The findings that a node's own rests on, and that one."""
        found = from_the_top(node_id, lambda each: (source for source, _ in self.sources(each).values()))
        return ((each, self._findings[each]) for each in found)

    async def require_unchanged(self, node_id: str) -> None:
        """A node that runs after its file was written gives what the key does not say."""
        for each, found in self.above(node_id):
            node, fingerprint = self.graph.get_node(each), found.fingerprint
            # A fingerprint may read a whole file, so it is taken again only where there are no stamps to go by.
            if fingerprint is not False and not any(sighting.stamps for sighting in found.sightings):
                anew = DynamicPrompt({each: {"class_type": node["class_type"], "inputs": node["inputs"]}})
                fingerprint = await IsChangedCache("", anew, None).get(each)
            if fingerprint != found.fingerprint or not all(sighting.still_holds() for sighting in found.sightings):
                raise CheckpointError(f"a file of {self.name_of(each)} changed during the run")

    def name_of(self, node_id: str) -> str:
        return f"{self.graph.get_node(node_id)['class_type']} (node {self.graph.get_display_node_id(node_id)})"

    def _maker(self, link: list[Any]) -> list[Any]:
        while True:
            node = self.graph.get_node(link[0])
            passed = links(node).get(PASSING_ON.get(node["class_type"], ""))
            if not passed or node["inputs"].get("take", 1) != 1:
                return link
            link = passed

    async def _examine(self, node_id: str) -> Finding:
        node, sources = self.graph.get_node(node_id), self.sources(node_id)
        kind, node_class = node["class_type"], class_of(node)
        above = {name: self._findings[source] for name, (source, _) in sources.items()}
        ignored = NO_PART_OF_THE_RESULT.get(kind, ())
        found = Finding(facts={name: value for name, value in widgets(node).items() if name not in ignored})
        if kind == CHECKPOINT:
            found.facts.setdefault("take", 1)
        try:
            await self._look_beyond_the_graph(node_id, found)
            self._follow_dials(node, found, above, sources)
        except CheckpointError as error:
            found.doubt = f"{self.name_of(node_id)}: {error}"
        checks_itself = found.fingerprint is not False and not is_foreign(node)
        if stale := [list(each.stamps.values()) for each in found.sightings if each.replaced and not checks_itself]:
            found.own_replaced = digest(stale)
        found.key = _key(kind, found, above, sources)
        found.doubt = next(filter(None, (each.doubt for each in (*above.values(), found))), None)
        found.distrust = next(filter(None, (each.distrust for each in (*above.values(), found))), None)
        replaced = [found.own_replaced, *(each.replaced for each in above.values())]
        found.replaced = digest(replaced) if any(replaced) else None
        found.is_list = not getattr(node_class, "INPUT_IS_LIST", False) and any(map(self._is_list, sources.values()))
        return found

    async def _look_beyond_the_graph(self, node_id: str, found: Finding) -> None:
        node = self.graph.get_node(node_id)
        kind, values, ours = node["class_type"], widgets(node), environment.is_ours(class_of(node))
        if not ours or kind in READERS:
            found.fingerprint = await IsChangedCache("", self.graph, None).get(node_id)
        for reference in [] if ours else references(kind, values):
            found.sightings.append(self._sighting(reference))
        computed, needs_trust = doubts.check(node, found.fingerprint)
        found.sightings += map(self._sighting, computed)
        if is_foreign(node) and any(each.replaced for each in found.sightings):
            raise CheckpointError("it may still hold a replaced file. Restart ComfyUI")
        found.distrust = f"{self.name_of(node_id)}: {doubts.UNTRUSTED}" if needs_trust else None
        doubts.plain(values, "one of its inputs is an object")
        cause = "its file was not there yet, or its name is computed" if ours else "it asks to run every time"
        found.facts["a file"] = [doubts.plain(found.fingerprint, cause), [each.identity for each in found.sightings]]
        if is_foreign(node):
            found.facts["the code"] = environment.pack_sources(class_of(node))

    def _follow_dials(
        self, node: dict[str, Any], found: Finding, above: dict[str, Finding], sources: dict[str, list[Any]]
    ) -> None:
        arriving = {name: each.dials for name, each in above.items() if each.dials}
        dials = next(iter(arriving.values()), None)
        if any(each != dials for each in arriving.values()):
            found.facts["memory and budget_gib"], dials = arriving, None
        if node["class_type"] == MODEL:
            earlier = dials or {name: getattr(Settings, name) for name in plans.DIALS}
            dials = {name: widgets(node).get(name, earlier[name]) for name in plans.DIALS}
        if dials and (set(map(str, class_of(node).RETURN_TYPES)) == {"LATENT"} or node["class_type"] == CHECKPOINT):
            key = digest(_key(node["class_type"], found, above, sources), environment.describe())
            found.sampled_with = key, dials
            found.facts.update(
                {f"{name} in the model": value for name, value in plans.standing_for(key, dials).items()}
            )
        else:
            found.dials = dials

    def _sighting(self, reference: Reference) -> Sighting:
        if reference not in self._sightings:
            self._sightings[reference] = Sighting.of(reference)
        return self._sightings[reference]

    def _is_list(self, link: list[Any]) -> bool:
        lists = getattr(class_of(self.graph.get_node(link[0])), "OUTPUT_IS_LIST", None) or ()
        return self._findings[link[0]].is_list or any(lists[int(link[1]) :][:1])


def _key(kind: str, found: Finding, above: dict[str, Finding], sources: dict[str, list[Any]]) -> str:
    return digest(kind, found.facts, {name: [each.key, sources[name][1]] for name, each in above.items()})


_surveys: weakref.WeakKeyDictionary[Any, Survey] = weakref.WeakKeyDictionary()
