"""Planning a run for several cards, in one process or in many."""

from __future__ import annotations

from dataclasses import replace

import torch

from ..errors import UnsupportedError
from ..plan import Plan, Room
from ..sampling.job import Job
from ..sampling.placement import OneCard
from ..sampling.retry import Host
from ..sampling.run import Run
from ..sampling.schedule import Schedule
from ..settings import Settings
from ..weights.formats import Access
from . import cards
from .local import LocalTransport
from .probe import is_direct
from .ranks import RankTransport
from .schedule import ShardedSchedule
from .split import Split, choose_split
from .transport import Transport

LEANEST = Settings(heads_per_group=2, chunk_tokens=1408)


def start_run(settings: Settings) -> Run:
    return Run(settings, {"disabled": OneCard, "distributed": Ranks}.get(settings.devices, LocalCards))


class Sharded(OneCard):
    """Subclasses say where the shards are."""

    def schedule(self, job: Job, plan: Plan, host: Host) -> Schedule:
        if not isinstance(plan, Split):
            return super().schedule(job, plan, host)
        return ShardedSchedule(plan, job.backends, host.check_interrupt, self._transport(job, plan))

    def _transport(self, job: Job, split: Split) -> Transport:
        raise NotImplementedError


class LocalCards(Sharded):
    """Over the cards of this process."""

    def choose(self, job: Job, room: Room) -> Plan:
        return self._choose_split(job, room, self.settings) or super().choose(job, room)

    def shrink(self, job: Job, plan: Plan, host: Host) -> Plan | None:
        """Any card may be the one that ran out, so all get their leanest plan at once."""
        if not isinstance(plan, Split):
            return super().shrink(job, plan, host)
        if plan.heads_per_group <= LEANEST.heads_per_group and plan.mlp_chunk <= LEANEST.chunk_tokens:
            return None
        settings = replace(self.settings, heads_per_group=LEANEST.heads_per_group, chunk_tokens=LEANEST.chunk_tokens)
        return self._choose_split(job, host.room(), settings) or super().choose(job, host.room())

    def _choose_split(self, job: Job, room: Room, settings: Settings) -> Split | None:
        automatic, platform, work = settings.devices == "auto", job.backends.platform, job.workload
        if automatic and work.tokens < settings.min_sequence_length:
            self.note(f"one card runs this job, as {work.tokens:,} tokens are below min_sequence_length")
            return None
        found, faults = cards.select(settings.devices, platform.device, platform.why_not_alike)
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
            if not split or all(shard.card != card for shard in split.shards):
                self.note(f"{card.name} is left out: it has too little memory, or would not speed this job up")
        if split and work.keep_heads_together:
            self.note("the other node's attention is called on every card, once for each group of heads")
        return split

    def _transport(self, job: Job, split: Split) -> Transport:
        return LocalTransport([torch.device(shard.card.name) for shard in split.shards], is_direct)


class Ranks(Sharded):
    """Over the processes of `torch.distributed`, which must all make the same calls."""

    retries = False  # the others would go on without this one

    def choose(self, job: Job, room: Room) -> Plan:
        work = job.workload
        capacities = RankTransport(job.backends.platform.device).capacities(work, self.settings, room)
        split = choose_split(work, self.settings, capacities, all_cards=True) if len(capacities) > 1 else None
        return split or super().choose(job, room)

    def _transport(self, job: Job, split: Split) -> Transport:
        return RankTransport(job.backends.platform.device)


def _why_only_heads(job: Job) -> str | None:
    if job.request.observed:
        return "a patch or hook needs the whole sequence between blocks"
    unlike = any(len({layer.access for layer in attention.qkv}) > 1 for attention, _ in job.request.blocks)
    if unlike or any(layer.access is Access.OPAQUE for layer in job.layers):
        return "some layers run through the host's own code"
    return None
