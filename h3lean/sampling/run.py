"""A sampling run, which owns all that lasts from step to step, and the steps that change it when they succeed."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from ..backends.interface import Attention
from ..plan import Plan, Room
from ..settings import Settings
from ..units import GIB
from .attention import clash
from .job import Job, Request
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
        self._jobs: dict[Request, Job] = {}
        self._plans: dict[Job, Plan] = {}

    def job(self, request: Request, host: Host) -> Job:
        """The first one runs the kernels' self-tests, for which the card may be too full."""
        if request not in self._jobs:
            self._jobs[request] = retrying(host, lambda: Job(request, self.settings), lambda: EVERYTHING)
        return self._jobs[request]

    def working_set(self, job: Job, room: Room) -> int:
        """The bytes that the host should leave free. Raises if the job cannot fit."""
        return _with_spare(job, self.placement.choose(job, room))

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
        skipped = bool(step.cached and step.cached.skips)
        self.record.add(job, step.plan, moment, time.perf_counter() - start, step.attentions, skipped, step.repeats)

    def end(self) -> None:
        """Only the record outlives a run."""
        self.cache = None
        self._jobs.clear()
        self._plans.clear()

    def _first_plan(self, job: Job, host: Host) -> Plan:
        if self._plans:  # what the host cached for another length would count as used
            host.abandon_forward()
        plan = self.placement.choose(job, host.room())
        logger.info("h3lean: %s", summary(job, plan))
        host.make_room(_with_spare(job, plan))
        return plan


class Step:
    def __init__(self, run: Run, job: Job, plan: Plan, host: Host, moment: Moment, conditioning: Hashable) -> None:
        self.run, self.job, self.plan, self.host, self.moment = run, job, plan, host, moment
        self.schedule = run.placement.schedule(job, plan, host)
        self.cached: CachedForward | None = None
        self.attentions: set[str] = set()
        self.repeats = 0
        self._conditioning = conditioning
        self._evicted_for: Plan | None = None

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
    return plan.peak_bytes + job.tokens * job.workload.spare_bytes_per_token
