"""What a share costs its card in memory, and a split in time. The times only rank splits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .. import plan as single
from ..plan import Plan, Room, Workload
from ..settings import Settings

# The host's nanoseconds to queue one card's projection for another, with its copies.
QUEUEING = 400_000


@dataclass(frozen=True)
class Capacity:
    name: str
    speed: float  # as a share of an H100's
    processors: int
    link: float  # bytes a nanosecond, each way
    room: Room
    has_model: bool = False  # and with it the whole residual
    takes_tokens: bool = True


@dataclass(frozen=True)
class Share:
    card: Capacity
    groups: tuple[int, ...]  # the heads that it attends with in each round
    tokens: int
    plan: Plan  # for its tokens, whose head groups are whole rounds. The peak is all that the card holds.

    @property
    def heads(self) -> int:
        return sum(self.groups)


class Costs:
    def __init__(self, work: Workload, settings: Settings, compact: bool) -> None:
        self.work, self.settings, self.compact = work, settings, compact
        widths = work.widths
        self._qkv_bytes = 3 * widths.head_dim * work.itemsize  # for a token and a head
        self._result_bytes = widths.head_dim * (1 if compact else work.itemsize)
        rows = 4 * widths.inner + 3 * widths.ffn
        self._weight_bytes = rows * widths.hidden * (1 if work.can_compact else work.itemsize)
        self._projecting = single.LINEAR_NANOSECONDS * 3 * widths.inner / rows  # for a token
        self._finishing = single.LINEAR_NANOSECONDS - self._projecting

    def with_peak(self, card: Capacity, group: int, tokens: int, plan: Plan) -> Plan:
        work, q_bytes = self.work, self._qkv_bytes // 3
        # This round's Q, K and V with the kernel's own, the next round's arriving, and the last one's result leaving.
        per_head = 2 * self._qkv_bytes + q_bytes * work.attention_scratch + self._result_bytes * (1 + self.compact)
        peak = int(work.tokens * group * per_head)
        if card.has_model:
            peak += single.stream_bytes(replace(work, tokens=work.tokens - tokens))
        if not tokens:
            return replace(plan, peak_bytes=peak + single.OVERHEAD_BYTES)
        # Its tokens cost what a forward of their own would, with two rounds' results in place of the kernel's scratch.
        weights = 2 * work.weight_copy_bytes if card.has_model else self._weight_bytes
        own = replace(
            work, tokens=tokens, attention_scratch=2 * self._result_bytes / q_bytes, weight_copy_bytes=weights
        )
        return replace(plan, peak_bytes=peak + single.peak_bytes(own, plan))

    def head_nanoseconds(self, speed: float, link: float, heads: int, tokens: float) -> float:
        """The attention stage on one card: its work, or the arrival of its heads if that takes longer."""
        work = self.work
        busy = heads * work.tokens**2 * single.ATTENTION_NANOSECONDS * work.density + tokens * self._projecting
        return max(busy / speed, (work.tokens - tokens) * heads * self._qkv_bytes / link)

    def nanoseconds(self, shares: Sequence[Share]) -> float:
        """A block: the first round's copies, the slowest card or link during attention, and the slowest MLP."""
        work, heads = self.work, self.work.widths.heads
        borrowers = [share for share in shares if share.tokens and not share.card.has_model]
        filling = attending = finishing = 0.0
        for share in shares:
            card = share.card
            projected, attended = share.tokens * (heads - share.heads), (work.tokens - share.tokens) * share.heads
            sent = projected * self._qkv_bytes + attended * self._result_bytes
            received = attended * self._qkv_bytes + projected * self._result_bytes
            weights = self._weight_bytes * (len(borrowers) if share is shares[0] else share in borrowers)
            copying = (max(sent, received) + weights) / card.link
            attention = single.attention_nanoseconds(replace(work, processors=card.processors), share.groups)
            filling = max(filling, copying * sum(each.groups[0] for each in shares) / heads)
            attending = max(
                attending, (attention * work.density + share.tokens * self._projecting) / card.speed, copying
            )
            finishing = max(finishing, share.tokens * self._finishing / card.speed)
        projections = (1 + len(borrowers)) * sum(group > 0 for share in shares for group in share.groups)
        return max(filling + attending + finishing, projections * QUEUEING)
