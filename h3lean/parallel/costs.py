"""What a shard costs its card in memory, and a split in time. The times only rank splits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import plan as single
from ..plan import Plan, Room, Workload
from ..settings import Settings

# The host's nanoseconds to queue one card's projection for another, with its copies.
QUEUEING = 700_000

# Copies wait for each other, so a link is busy for at most this share of the time.
LINK_USE = 0.8


@dataclass(frozen=True)
class Capacity:
    name: str
    speed: float  # as a share of an H100's
    sm_count: int
    link: float  # bytes a nanosecond, each way
    room: Room
    has_model: bool = False  # and with it the whole residual
    takes_tokens: bool = True


@dataclass(frozen=True)
class Shard:
    card: Capacity
    groups: tuple[int, ...]  # the heads that it attends with in each round
    tokens: int
    plan: Plan  # for its tokens, whose head groups are whole rounds. The peak is all that the card holds.

    @property
    def heads(self) -> int:
        return sum(self.groups)


class SplitCosts:
    def __init__(self, work: Workload, settings: Settings, compact: bool) -> None:
        self.work, self.settings, self.compact = work, settings, compact
        widths = work.widths
        self._q_bytes = widths.head_dim * work.itemsize  # for a token and a head
        parts = max(each.parts for each in work.kernels)
        self._qkv_bytes = parts * self._q_bytes
        self._result_bytes = widths.head_dim * (1 if compact else work.itemsize)
        rows = (parts + 1) * widths.inner + 3 * widths.ffn
        self._weight_bytes = rows * widths.hidden * (1 if True in work.compact_forms else work.itemsize)
        self._qkv_fraction = parts * widths.inner / rows
        self._projecting = single.LINEAR_NANOSECONDS * self._qkv_fraction  # for a token
        self._finishing = single.LINEAR_NANOSECONDS - self._projecting

    def with_peak(self, card: Capacity, group: int, tokens: int, plan: Plan) -> Plan:
        work, scratch = self.work, max(each.scratch for each in self.work.kernels)
        # This round's Q, K and V with the kernel's own, the next round's arriving, and the last one's result leaving.
        per_head = 2 * self._qkv_bytes + self._q_bytes * scratch + self._result_bytes * (1 + self.compact)
        peak = int(work.tokens * group * per_head) + max(each.fixed_bytes for each in work.kernels)
        if card.has_model:
            peak += single.residual_bytes(replace(work, tokens=work.tokens - tokens))
        if not tokens:
            return replace(plan, peak_bytes=peak + single.OVERHEAD_BYTES)
        # Its tokens cost what a forward of their own would, with two rounds' results in place of the kernel's scratch.
        weights = 2 * work.weight_copy_bytes if card.has_model else self._weight_bytes + work.adapter_bytes
        results = replace(
            max(work.kernels, key=lambda each: each.parts), scratch=2 * self._result_bytes / self._q_bytes
        )
        own = replace(work, tokens=tokens, kernels=(results,), weight_copy_bytes=weights)
        return replace(plan, peak_bytes=peak + single.peak_bytes(own, plan))

    def head_nanoseconds(self, speed: float, link: float, heads: int, tokens: float) -> float:
        """The attention stage on one card: its work, or the arrival of its heads if that takes longer."""
        work = self.work
        busy = heads * work.tokens**2 * single.ATTENTION_NANOSECONDS * work.density + tokens * self._projecting
        return max(busy / speed, (work.tokens - tokens) * heads * self._qkv_bytes / link / LINK_USE)

    def nanoseconds(self, shards: Sequence[Shard]) -> float:
        """A block. Each round takes as long as its slowest card, or as the next round's slowest link."""
        borrowers = [shard for shard in shards if shard.tokens and not shard.card.has_model]
        weights = [self._weight_bytes * (shard in borrowers) for shard in shards]
        weights[0] = sum(weights)
        rounds = list(zip(*(shard.groups for shard in shards), strict=True))
        by_kind = {groups: self._round(shards, groups, weights) for groups in set(rounds)}
        working, copying, returning = zip(*(by_kind[groups] for groups in rounds), strict=True)
        # The other weights travel during the last two rounds.
        rest = max(size / shard.card.link for shard, size in zip(shards, weights, strict=True)) * (
            1 - self._qkv_fraction
        )
        attending = sum(map(max, working[:-2], copying[1:])) + max(sum(working[-2:]), sum(copying[1:][-1:]) + rest)
        finishing = max(shard.tokens / shard.card.speed for shard in shards) * self._finishing
        projections = (1 + len(borrowers)) * sum(group > 0 for groups in rounds for group in groups)
        return max(copying[0] + attending + returning[-1] + finishing, projections * QUEUEING)

    def _round(self, shards: Sequence[Shard], groups: Sequence[int], weights: Sequence[int]) -> tuple[float, ...]:
        """The longest that a card works, that a link copies, and that it spends on the results alone."""
        work, part, times = self.work, sum(groups) / self.work.widths.heads, []
        for shard, group, size in zip(shards, groups, weights, strict=True):
            attention = single.attention_nanoseconds(replace(work, sm_count=shard.card.sm_count), [group])
            working = attention * work.density + shard.tokens * self._projecting * part
            # In tokens times heads: what this shard projects for others, and attends with for others.
            fewer, more = sorted([shard.tokens * (sum(groups) - group), (work.tokens - shard.tokens) * group])
            copied = more * self._qkv_bytes + fewer * self._result_bytes + size * self._qkv_fraction * part
            link = shard.card.link * LINK_USE
            times.append((working / shard.card.speed, copied / link, more * self._result_bytes / link))
        return tuple(map(max, zip(*times, strict=True)))
