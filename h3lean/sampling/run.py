"""A sampling run, which owns all that lasts from step to step, and the steps that change it when they succeed."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from ..backends.interface import Attention
from ..plan import Plan, Room, candidates, pool_bytes, usable_bytes
from ..settings import Settings
from ..units import GIB
from .attention import clash
from .job import Job, Request
from .journal import Forward, Journal
from .moment import Moment
from .placement import OneCard
from .report import Record, summary
from .retry import EVERYTHING, Host, Result, retrying
from .step_cache import CachedForward, StepCache

logger = logging.getLogger("h3lean")


class Run:
    def __init__(self, settings: Settings, placement: type[OneCard] = OneCard) -> None:
        self.settings, self.record = settings, Record()
        self.placement = placement(settings, self.record.note)
        self.cache = StepCache(settings.step_cache, self.record.note) if settings.step_cache else None
        self.journal: Journal | None = None
        self.conditionings: dict[Hashable, int] = {}  # numbered, since a host's names for them do not outlast it
        self._jobs: dict[Request, Job] = {}
        self._plans: dict[Job, Plan] = {}

    def job(self, request: Request, host: Host) -> Job:
        """The first one runs the kernels' self-tests, for which the card may be too full."""
        if request not in self._jobs:
            self._jobs[request] = retrying(host, lambda: Job(request, self.settings), lambda: EVERYTHING)
        return self._jobs[request]

    def working_set(self, job: Job, room: Room) -> int:
        """The bytes that the host should leave free. Raises if the job cannot fit."""
        return _with_spare(job, self._choose(job, room))

    @contextmanager
    def step(self, request: Request, host: Host, moment: Moment, conditioning: Hashable = None) -> Iterator[Step]:
        """Around one evaluation of the model. The body must wait for its result, or the time is not the GPU's."""
        start, job = time.perf_counter(), self.job(request, host)
        for note in job.notes:
            self.record.note(note)
        step = Step(self, job, self._plans.get(job) or self._first_plan(job, host), host, moment, conditioning)
        try:
            yield step
        finally:
            step.schedule.close()
        self._plans[job] = step.plan
        if step.cached:
            step.cached.commit()
        if step.replayed:
            self.record.add_replay(moment)
        seconds = time.perf_counter() - start
        self.record.add(job, step.plan, moment, seconds, step.attentions, step.skipped, step.repeats)

    def end(self) -> None:
        """Only the record outlives a run."""
        if self.journal:
            self.journal.close()
        self.cache = self.journal = None
        self._jobs.clear()
        self._plans.clear()

    def _first_plan(self, job: Job, host: Host) -> Plan:
        if self._plans:  # what the host cached for another length would count as used
            host.abandon_forward()
        plan = self._choose(job, host.room())
        logger.info("h3lean: %s", summary(job, plan))
        host.make_room(_with_spare(job, plan))
        return plan

    def _choose(self, job: Job, room: Room) -> Plan:
        """A resumed run goes on as it began, as far as that fits and can change a bit."""
        plan = self.placement.choose(job, room)
        if not (kept := self.journal and self.journal.plan_for(job.tokens)):
            return plan
        earlier = Plan(**kept)
        if plan.compact != earlier.compact:
            settings = replace(self.settings, memory="lowest" if earlier.compact else "auto")
            plan = type(self.placement)(settings, self.record.note).choose(job, room)
        if plan.compact != earlier.compact:
            self.record.note("the kept steps' plan does not fit now, so the remaining steps round differently")
        elif not job.is_steady and type(plan) is Plan and earlier in candidates(job.workload, self.settings):
            return earlier if earlier.peak_bytes <= usable_bytes(self.settings, room.free_bytes) else plan
        return plan


class Step:
    def __init__(self, run: Run, job: Job, plan: Plan, host: Host, moment: Moment, conditioning: Hashable) -> None:
        self.run, self.job, self.plan, self.host, self.moment = run, job, plan, host, moment
        self.schedule = run.placement.schedule(job, plan, host)
        self.cached: CachedForward | None = None
        self.replayed: Forward | None = None
        self.attentions: set[str] = set()
        self.repeats = 0
        self._conditioning = conditioning
        self._evicted_for: Plan | None = None

    @property
    def skipped(self) -> bool:
        return self.replayed.skipped if self.replayed else bool(self.cached and self.cached.skips)

    def journaled(self, inputs: Any, compute: Callable[[], Result]) -> Result:
        """What `compute` gave for these very `inputs` in an earlier try at this run, or else what it gives now."""
        run, job = self.run, self.job
        if not run.journal:
            return compute()
        key = self._conditioning, job.request.layout
        conditioning = run.conditionings.setdefault(key, len(run.conditionings))

        def describe() -> Forward:
            plan = {each.name: getattr(self.plan, each.name) for each in fields(Plan)}
            feeds_cache = bool(self.cached) and self.moment.step + 1 < self.moment.steps
            return Forward(job.tokens, plan, conditioning, self.skipped, feeds_cache)

        kernels = [job.backends.describe(job.layers), sorted(each.name for each in job.attentions)]
        result, self.replayed = run.journal.evaluate([inputs, kernels], compute, job.request.device, describe)
        if self.replayed and run.cache:  # what it holds is from before this step
            run.cache.states.pop(key, None)
        return result

    def forward(self, network: Callable[[], Result], blocks: int, observed: bool = False) -> Result:
        """Runs `network` until it has memory enough. Other code reads its blocks' results only if `observed`."""

        def attempt() -> Result:
            cache, layout = self.run.cache, self.job.request.layout
            self.cached = cache.begin(self._conditioning, self.moment, layout, self.schedule) if cache else None
            unread = range(0) if observed or self.job.request.observed else range(bool(self.cached), blocks - 1)
            with self.schedule.in_sequence(unread):
                return network()

        return retrying(self.host, attempt, self._give_way) if self.run.placement.retries else attempt()

    def attention(self, users: Attention | None, tokens: int, block: int | None, has_gate: bool) -> Attention:
        sparse = self.job.choice.sparse_at(self.moment, block, has_gate)
        if sparse and tokens != self.job.tokens:
            self.yield_to("a patch that adds or drops tokens")
            sparse = None
        attention = sparse or self.job.choice.dense(users)
        self.attentions.add(attention.name)
        return attention

    def yield_to(self, patch: str) -> None:
        """A patch computes attention by itself. That is fine, unless the user asked us for sparsity."""
        if self.run.settings.sparse:
            raise clash(patch)
        self.attentions.add(Record.FOREIGN)
        self.run.record.note(f"where {patch} replaces the attention, it runs in place of ours and is not chunked")

    def _give_way(self) -> int:
        self.repeats += 1
        smaller = self.run.placement.shrink(self.job, self.plan, self.host)
        if smaller and smaller.compact != self.plan.compact and self.plan is not self._evicted_for:
            smaller = self._evicted_for = self.plan  # that form changes the result, so eviction alone gets a try first
        self.plan = smaller or self.plan
        logger.warning("h3lean: out of memory; evicting weights and repeating the step")
        logger.info("h3lean: %s", summary(self.job, self.plan))
        self.schedule = self.run.placement.schedule(self.job, self.plan, self.host)
        if self.run.cache and not self.plan.keep_cache:
            self.run.cache.leave_the_card()
        return _with_spare(self.job, self.plan) + self.repeats * GIB if smaller else EVERYTHING


def _with_spare(job: Job, plan: Plan) -> int:
    return pool_bytes(job.workload, plan) + job.tokens * job.workload.spare_bytes_per_token
