"""What makes a run the same run: its inputs by their values, and its model by the graph and the files above it."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from ....errors import CheckpointError
from ....settings import Settings
from ....store.values import Snapshot
from .. import environment
from ..checkpoints.doubts import is_foreign
from ..checkpoints.graph import class_of, digest, widgets
from ..checkpoints.plans import DIALS
from ..checkpoints.upstream import Survey

NOISE = "the noise"


@dataclass
class Identity:
    facts: dict[str, str] = field(default_factory=dict)  # digests, under names that a user can be told
    doubted: bool = False  # the same facts may not mean the same model


def identify(graph: Any, sampler: str, settings: Settings, conds: Any, inputs: dict[str, Any]) -> Identity:
    """`inputs` are the sampler's, by name."""
    conditioning = Snapshot(conds)
    # Hooks in a conditioning change the model, and have no values to go by.
    by_value = {"LATENT", "SIGMAS", "NOISE", *(["CONDITIONING"] if conditioning.objects <= {"UUID"} else [])}
    with ThreadPoolExecutor(1) as thread:  # this one is inside ComfyUI's event loop
        identity = thread.submit(asyncio.run, _of_graph(Survey.of(graph), sampler, by_value)).result()
    facts = {**environment.describe(), "the model's settings": replace(settings, **dials_of(Settings()))}
    identity.facts |= {name: digest(value) for name, value in facts.items()}
    identity.facts |= {name: Snapshot(value).digest() for name, value in inputs.items()}
    identity.facts["the conditioning"] = conditioning.digest()
    return identity


def dials_of(settings: Settings) -> dict[str, Any]:
    """These are no part of a run, so that one which ran out of memory can go on with less."""
    return {name: getattr(settings, name) for name in DIALS}


async def _of_graph(survey: Survey, sampler: str, by_value: set[str]) -> Identity:
    graph, identity = survey.graph, Identity()
    sampling, sources = [sampler], []
    for node_id in sampling:
        for source, slot in survey.sources(node_id).values():
            kind = str(class_of(graph.get_node(source)).RETURN_TYPES[slot])
            if kind == "GUIDER":
                sampling.append(source)
            elif kind not in by_value:
                sources.append((source, slot, kind))

    parts: dict[str, list[Any]] = {"the sampler": [], "the model, a LoRA or a patch": []}
    samplers, models = parts.values()
    for node in map(graph.get_node, sampling):
        samplers += [node["class_type"], widgets(node), _foreign_code(node, identity)]
    for source, slot, kind in sources:
        found, facts = await survey.finding(source), models if kind == "MODEL" else samplers
        facts += [found.key, slot]
        for node_id, each in survey.above(source):  # a key leaves these out once it is in doubt
            facts += [[seen.identity for seen in each.sightings], _foreign_code(graph.get_node(node_id), identity)]
        identity.doubted |= bool(found.doubt or found.replaced)
        try:
            await survey.require_unchanged(source)
        except CheckpointError:
            identity.doubted = True
    identity.facts = {name: digest(facts) for name, facts in parts.items()}
    return identity


def _foreign_code(node: dict[str, Any], identity: Identity) -> Any:
    if not is_foreign(node):
        return None
    identity.doubted = True
    return environment.pack_sources(class_of(node))
