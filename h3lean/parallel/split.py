"""From cards' speeds, links and free memory to their shards of heads and tokens. Pure arithmetic.

In heads mode the model's card holds all tokens. In whole-block mode others hold some too.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from .. import plan as single
from ..errors import DoesNotFitError, UnsupportedError
from ..geometry import TILE
from ..plan import Plan, Workload
from ..settings import Settings
from ..units import GIB, MIB
from .costs import Capacity, Shard, SplitCosts

# Heads go in pairs, which is one rotation of the compact form.
PAIR = 2

# Of the splits this close to the fastest, the leanest wins.
TIME_TOLERANCE = 1.02

# A card that only attends takes no larger groups than fit in this. They would fill it no better.
ATTENDING_ALLOWANCE = 768 * MIB

# What more cards must gain to be worth using.
WORTHWHILE = 1.05


@dataclass(frozen=True)
class Split(Plan):
    """As a plan, it is the first card's."""

    shards: tuple[Shard, ...] = ()

    def describe_heads(self, heads: int) -> str:
        shards = ", ".join(
            f"{shard.card.name} ({shard.heads} heads, {shard.tokens:,} tokens, {shard.plan.peak_bytes / GIB:.2f} GiB)"
            for shard in self.shards
        )
        mode = "whole blocks" if self.shards[1].tokens else "heads"
        return f"{mode} in {len(self.shards[0].groups)} rounds on {shards}"


def choose_split(work: Workload, settings: Settings, cards: Sequence[Capacity], all_cards: bool) -> Split | None:
    """Unless `all_cards` must be used, None leaves the job to the first card alone."""
    if work.widths.heads % PAIR or (all_cards and work.widths.heads < PAIR * (len(cards) - 1)):
        raise UnsupportedError(f"{work.widths.heads} heads cannot be dealt in pairs to {len(cards)} cards.")
    forms = work.compact_forms[-1:] if settings.memory == "lowest" else work.compact_forms
    alone = None if all_cards else single.choose(work, settings, cards[0].room)
    for compact in forms:
        planner = Planner(work, settings, compact)
        best, to_beat = None, float("inf")
        if alone:
            if compact and not alone.compact:  # that form can change the result, which more cards must not
                return None
            to_beat = planner.nanoseconds([Shard(cards[0], (work.widths.heads,), work.tokens, alone)]) / WORTHWHILE
        for count in [len(cards)] if all_cards else range(2, len(cards) + 1):
            shards = planner.best([each for team in _teams(cards, count) for each in planner.options(team)])
            if shards and planner.nanoseconds(shards) < to_beat:
                best, to_beat = shards, planner.nanoseconds(shards) / WORTHWHILE
        if best:
            return planner.finish(best)
    if all_cards:
        raise planner.refusal(cards)
    return None


def _teams(cards: Sequence[Capacity], count: int) -> Iterator[list[Capacity]]:
    """The model's card, then others, starting with the best to send weights to. Ranks keep their order."""
    others = sorted(cards[1:], key=lambda card: (not card.takes_tokens, 0 if card.has_model else -card.link))
    return ([cards[0], *team] for team in itertools.combinations(others, count - 1))


def deal(units: int, allowed: Sequence[range], cost: Callable[[int, int], float]) -> list[int] | None:
    """Counts that add up to `units`, each in its range, with the least greatest `cost(place, count)`."""
    if not all(allowed) or not sum(each[0] for each in allowed) <= units <= sum(each[-1] for each in allowed):
        return None
    counts = [each[0] for each in allowed]
    offers = sorted((cost(place, count), place) for place, each in enumerate(allowed) for count in each[1:])
    for _, place in offers[: units - sum(counts)]:
        counts[place] += 1
    return counts


def _groups(pairs: int, rounds: int) -> tuple[int, ...]:
    """Spread evenly. The first is a small one, since little overlaps its copies."""
    return tuple(PAIR * (pairs * (index + 1) // rounds - pairs * index // rounds) for index in range(rounds))


class Planner(SplitCosts):
    def options(self, team: list[Capacity]) -> Iterator[list[Shard]]:
        """Splits that fit, each shard with its leanest plan. The first few of the team hold the tokens."""
        pairs = self.work.widths.heads // PAIR
        most = max(1, min(sum(card.takes_tokens for card in team), self.work.tokens // TILE))
        holder_counts = {"auto": range(1, most + 1), "heads": [1], "blocks": [most]}[self.settings.split]
        for holders, rounds in itertools.product(holder_counts, range(1, pairs + 1)):
            groups = self._deal_heads(team, holders, rounds)
            if groups and (shards := self._deal_tokens(team, holders, groups)):
                yield shards

    def best(self, options: list[list[Shard]]) -> list[Shard] | None:
        if not options:
            return None
        if self.settings.memory == "lowest":
            limit = min(shards[0].plan.peak_bytes for shards in options) + single.LOWEST_ALLOWANCE
            options = [shards for shards in options if shards[0].plan.peak_bytes <= limit]
        good_enough = min(map(self.nanoseconds, options)) * TIME_TOLERANCE
        options = [shards for shards in options if self.nanoseconds(shards) <= good_enough]
        return min(options, key=lambda shards: sum(shard.plan.peak_bytes for shard in shards))

    def finish(self, shards: list[Shard]) -> Split:
        group = max(max(shard.groups) for shard in shards)
        shards = [replace(shard, plan=self._fastest_plan(shard, group)) if shard.tokens else shard for shard in shards]
        return Split(**{**vars(shards[0].plan), "heads_per_group": group}, shards=tuple(shards))

    def refusal(self, cards: Sequence[Capacity]) -> DoesNotFitError:
        free = ", ".join(f"{card.name} has {max(self._limit(card), 0) / GIB:.2f} GiB" for card in cards)
        residual = single.residual_bytes(self.work)
        return DoesNotFitError(
            f"{self.work.tokens:,} tokens do not fit on {len(cards)} cards with split={self.settings.split}: "
            f"{free}. Each needs {self._leanest_plan(cards[1], PAIR, 0, PAIR).peak_bytes / GIB:.2f} GiB to attend and "
            f"more to hold tokens, and the residual takes {residual / GIB:.2f} GiB of the first."
        )

    def _deal_heads(self, team: list[Capacity], holders: int, rounds: int) -> list[tuple[int, ...]] | None:
        work, speed = self.work, sum(card.speed for card in team[:holders])
        largest = min(self.settings.heads_per_group or work.widths.heads, single.most_heads(work))

        def cost(place: int, pairs: int) -> float:
            card = team[place]
            tokens = work.tokens * card.speed / speed if place < holders else 0
            link = min(card.link, team[0].link * holders / (len(team) - 1))  # the senders' links are shared
            return self.head_nanoseconds(card.speed, link, PAIR * pairs, tokens)

        def allowed(place: int) -> range:
            def peak(heads: int) -> int:
                return self._leanest_plan(team[place], heads, 0, PAIR).peak_bytes

            limit = self._limit(team[place])
            if place >= holders:
                limit = min(limit, max(ATTENDING_ALLOWANCE, peak(PAIR)))
            pairs = bisect.bisect_right(range(PAIR, largest + 1, PAIR), limit, key=peak)
            return range(place > 0, min(rounds * pairs, work.widths.heads // PAIR) + 1)

        counts = deal(work.widths.heads // PAIR, list(map(allowed, range(len(team)))), cost)
        return [_groups(pairs, rounds) for pairs in counts] if counts and max(counts) >= rounds else None

    def _deal_tokens(self, team: list[Capacity], holders: int, groups: list[tuple[int, ...]]) -> list[Shard] | None:
        """In whole tiles, since libraries switch to other kernels for a handful of rows."""
        tiles, ragged = divmod(self.work.tokens, TILE)
        width = max(map(sum, zip(*groups, strict=True)))

        def tokens(place: int, count: int) -> int:
            return count * TILE + (ragged if place == holders - 1 else 0)

        def allowed(place: int) -> range:
            def peak(count: int) -> int:
                return self._leanest_plan(team[place], max(groups[place]), tokens(place, count), width).peak_bytes

            return range(tiles > 0, bisect.bisect_right(range(tiles + 1), self._limit(team[place]), key=peak))

        counts = deal(tiles, list(map(allowed, range(holders))), lambda place, count: count / team[place].speed)
        if counts is None:
            return None
        held = [*itertools.starmap(tokens, enumerate(counts)), *[0] * (len(team) - holders)]
        return [
            Shard(card, own, count, self._leanest_plan(card, max(own), count, width))
            for card, own, count in zip(team, groups, held, strict=True)
        ]

    def _limit(self, card: Capacity) -> int:
        spare = self.work.tokens * self.work.spare_bytes_per_token if card.has_model else 0
        return single.usable_bytes(self.settings, card.room.free_bytes) - spare

    def _leanest_plan(self, card: Capacity, group: int, tokens: int, width: int) -> Plan:
        chunk = single.chunk_sizes(self.work, self.settings)[0]
        return self.with_peak(card, group, tokens, Plan(width, False, self.compact, chunk, chunk))

    def _fastest_plan(self, shard: Shard, group: int) -> Plan:
        """Beyond a small allowance, it takes only memory that the weights do not want."""
        own, limit = replace(self.work, tokens=shard.tokens), self._limit(shard.card)
        spare = 0 if self.settings.memory == "lowest" else limit - shard.card.room.weight_bytes
        limit = min(limit, max(spare, shard.plan.peak_bytes + single.LOWEST_ALLOWANCE // 2))
        plans = {
            self.with_peak(
                shard.card,
                max(shard.groups),
                shard.tokens,
                replace(shard.plan, keep_input=each.keep_input, chunk=each.chunk, mlp_chunk=each.mlp_chunk),
            )
            for each in single.candidates(own, replace(self.settings, heads_per_group=group))
        }
        times = {plan: single.block_nanoseconds(own, replace(plan, heads_per_group=group)) for plan in plans}
        return single.leanest_of_the_fastest({plan: time for plan, time in times.items() if plan.peak_bytes <= limit})
