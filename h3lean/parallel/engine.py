"""The engine, planning for and running on several cards."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..errors import UnsupportedError
from ..plan import Plan, Room, Route
from ..sampling.engine import Engine, Host, Job
from ..sampling.schedule import Schedule
from ..settings import Settings
from . import cards
from .local import LocalTransport
from .probe import is_direct
from .ranks import RankTransport
from .schedule import ShardedSchedule
from .split import Split, choose_split
from .transport import Transport

LEANEST = Settings(heads_per_group=2, chunk_tokens=1408)


def make_engine(settings: Settings) -> Engine:
    return {"disabled": Engine, "distributed": RankEngine}.get(settings.devices, CardEngine)(settings)


class ShardedEngine(Engine):
    """Subclasses say where the shares are."""

    def _transport(self, job: Job, split: Split) -> Transport:
        raise NotImplementedError

    @contextmanager
    def _schedule(self, job: Job, plan: Plan, host: Host) -> Iterator[Schedule]:
        if not isinstance(plan, Split):
            yield Schedule(plan, job.kernels, host.check_interrupt)
            return
        transport = self._transport(job, plan)
        try:
            yield ShardedSchedule(plan, job.kernels, host.check_interrupt, transport)
        finally:
            transport.drain()


class CardEngine(ShardedEngine):
    """Over the cards of this process."""

    def _choose(self, job: Job, room: Room) -> Plan:
        return self._choose_split(job, room, self.settings) or super()._choose(job, room)

    def _shrink(self, job: Job, plan: Plan, host: Host) -> Plan | None:
        """Any card may be the one that ran out, so all get their leanest plan at once."""
        if not isinstance(plan, Split):
            return super()._shrink(job, plan, host)
        if plan.heads_per_group <= LEANEST.heads_per_group and plan.mlp_chunk <= LEANEST.chunk_tokens:
            return None
        settings = replace(self.settings, heads_per_group=LEANEST.heads_per_group, chunk_tokens=LEANEST.chunk_tokens)
        return self._choose_split(job, host.room(), settings) or super()._choose(job, host.room())

    def _choose_split(self, job: Job, room: Room, settings: Settings) -> Split | None:
        automatic, platform, work = settings.devices == "auto", job.kernels.platform, job.workload
        if automatic and work.tokens < settings.min_sequence_length:
            self.note(f"one card runs this job, as {work.tokens:,} tokens are below min_sequence_length")
            return None
        found, faults = cards.select(
            settings.devices, platform.device, functools.partial(cards.why_not_alike, platform)
        )
        for fault in faults:
            self.note(fault)
        if len(found) == 1:
            self.note("one card runs this job, as this process sees no other that it can use")
            return None
        if reason := _why_only_heads(job):
            if settings.split == "blocks":
                raise UnsupportedError(f"split=blocks cannot run, as {reason}. Use split=auto.")
            self.note(f"the other cards take only heads, as {reason}")
            settings = replace(settings, split="heads")
        capacities = cards.capacities(found, room, all(layer.convrot for layer in job.layers))
        split = choose_split(work, settings, capacities, not automatic)
        for card in capacities[1:]:
            if not split or all(share.card != card for share in split.shares):
                self.note(f"{card.name} is left out: it has too little memory, or would not speed this job up")
        if split and work.keep_heads_together:
            self.note("the other node's attention is called on every card, once for each group of heads")
        return split

    def _transport(self, job: Job, split: Split) -> Transport:
        return LocalTransport([torch.device(share.card.name) for share in split.shares], is_direct)


class RankEngine(ShardedEngine):
    """Over the processes of `torch.distributed`, which must all make the same calls."""

    retries = False  # the others would go on without this one

    def _choose(self, job: Job, room: Room) -> Plan:
        work = job.workload
        capacities = RankTransport(job.kernels.platform.device).capacities(work, self.settings, room)
        split = choose_split(work, self.settings, capacities, all_cards=True) if len(capacities) > 1 else None
        return split or super()._choose(job, room)

    def _transport(self, job: Job, split: Split) -> Transport:
        return RankTransport(job.kernels.platform.device)


def _why_only_heads(job: Job) -> str | None:
    if job.watched:
        return "a patch or hook needs the whole sequence between blocks"
    unlike = any(len({layer.route for layer in attention.qkv}) > 1 for attention, _ in job.blocks)
    if unlike or any(layer.route is Route.OPAQUE for layer in job.layers):
        return "some layers run through the host's own code"
    return None
