"""Which values of `memory` and `budget_gib` give a sample's very bits, so that a checkpoint can take them for one.

That depends on the weights, the kernels and the clip, so it is learnt from the run and kept as a note.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from comfy_execution.utils import get_executing_context

from ....plan import Plan, Room, Workload, candidates, choose
from ....settings import CHOICES, Settings
from ....units import GIB
from . import caches
from .graph import running_graph

if TYPE_CHECKING:
    from ....sampling.job import Job

DIALS = "memory", "budget_gib"

Dials = dict[str, Any]
Spans = dict[str, list[list[float]]]  # for each `memory`, the budgets from and below so many bytes


class Forward(NamedTuple):
    work: Workload
    settings: Settings
    compact: bool
    steady: bool  # of all that a plan chooses, only the form of the attention output can change a bit


_forwards: weakref.WeakKeyDictionary[Any, dict[str, set[Forward]]] = weakref.WeakKeyDictionary()  # by prompt and node


def note(job: Job, plan: Plan, settings: Settings, patcher: Any) -> None:
    """After each forward."""
    if not (running := get_executing_context()):
        return
    # With the legacy patcher, a layer that has a LoRA and is pushed off the card runs in floats.
    steady = job.is_steady and (patcher.is_dynamic() or not patcher.patches)
    forwards = _forwards.setdefault(running_graph(), {}).setdefault(running.node_id, set())
    forwards.add(Forward(job.workload, settings, plan.compact, steady))


def standing_for(key: str, dials: Dials) -> Dials:
    """The dials with which the sampler that has this key first made the same bits."""
    return next((first for first, each in caches.read_note(key) or [] if _allow(each, dials)), dials)


def remember(graph: Any, sampler: str, key: str, dials: Dials) -> None:
    forwards = _forwards.get(graph, {}).pop(sampler, None)
    # Where free memory overruled the dials, or another node did, the run says nothing about them.
    if forwards and all(each.steady and replace(each.settings, **dials) == each.settings for each in forwards):
        known, spans = caches.read_note(key) or [], list(map(_spans, forwards))
        if _allow(spans, dials) and not any(_allow(each, dials) for _, each in known):
            caches.write_note(key, [*known, [dials, spans]])


def _spans(forward: Forward) -> Spans:
    """The planner's choice of form can only change where a form starts to fit."""
    work, settings = forward.work, replace(forward.settings, budget_gib=0)
    plans = candidates(work, settings)
    forms = {plan.compact for plan in plans}
    starts = sorted(min(plan.peak_bytes for plan in plans if plan.compact == form) for form in forms)
    return {
        memory: [
            [start, end]
            for start, end in zip(starts, [*starts[1:], math.inf], strict=True)
            if (plan := choose(work, replace(settings, memory=memory), Room(start))) and plan.compact == forward.compact
        ]
        for memory in CHOICES["memory"]
    }


def _allow(forwards: list[Spans], dials: Dials) -> bool:
    budget = int(dials["budget_gib"] * GIB) or 2**62
    return all(any(start <= budget < end for start, end in spans[dials["memory"]]) for spans in forwards)
