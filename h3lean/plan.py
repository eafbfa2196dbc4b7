"""From a memory budget to head groups and chunk sizes. Pure arithmetic.

A block runs in three stages, one after another: attention by head group, the
output projection by token chunk, and the MLP by token chunk. The peak is the
residual stream plus the largest stage.
"""

from __future__ import annotations

import bisect
import enum
import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .errors import DoesNotFitError
from .geometry import ROTATION, TILE, Clip, Widths, ceil_div, spans
from .settings import Settings
from .units import GIB, MIB

# 44 tiles of tokens by the 21 tiles of the hidden width fill an H100's 132 processors exactly.
CHUNKS = (22528, 11264, 5632, 2816, 1408, 512)

# The embedding and the final layer compute in float32, where the chunk size
# changes the rounding. So theirs is fixed, whatever the plan.
EDGE_CHUNK = 2048

# `lowest` may spend this much above the smallest plan. Without it, short clips
# would run in launches too small to fill the card, to save next to nothing.
LOWEST_ALLOWANCE = 320 * MIB

# Of the plans this close to the fastest, the smallest wins.
TIME_TOLERANCE = 1.004

# What a block loses, in nanoseconds, for each byte of weights that the plan pushes off the card:
# a fiftieth of its trip over PCIe at 20 GB/s.
STREAMING_COST = 0.001

# An H100's time for a token's linears in one block, and for one query and key in one head.
LINEAR_NANOSECONDS, ATTENTION_NANOSECONDS = 550, 0.0007

# Other people's kernels index with 32 bits, so no tensor of ours gets this large.
MAX_ELEMENTS = 2**31

# Rotation tables, packed latents and row indices, which the host keeps during a forward.
HOST_BYTES_PER_TOKEN = 1536

# Library workspaces, modulation tables and the allocator's rounding.
OVERHEAD_BYTES = 48 * MIB


class Route(enum.IntEnum):
    """How a sublayer's linears run, from the leanest to the hungriest."""

    FUSED = 0  # our INT8 kernels
    WEIGHTS = 1  # library kernels on borrowed weights
    OPAQUE = 2  # the host's own layer, which computes all of its outputs on every call


@dataclass(frozen=True)
class Workload:
    tokens: int
    widths: Widths
    itemsize: int = 2  # of the products' operands
    stream_itemsize: int = 2
    attention_route: Route = Route.WEIGHTS
    mlp_route: Route = Route.WEIGHTS
    can_compact: bool = False  # out_proj rounds its input to rotated INT8 anyway
    attention_scratch: float = 1.0  # the attention kernel's allocations, result included, in sizes of Q
    keep_heads_together: bool = False  # the attention is foreign and may count its calls
    weight_copy_bytes: int = 0  # weights that have to be copied or dequantised to be borrowed
    guest_bytes_per_token: int = 0  # a guess at what other packs' patches allocate
    processors: int = 132
    query_tile: int = TILE
    density: float = 1.0  # the share of keys that a query attends
    folds_swiglu: bool = False  # the library's INT8 product takes the expansion as it is
    adapter_rank: int = 0  # the largest of any product's unmerged LoRAs


@dataclass(frozen=True)
class Room:
    free_bytes: int  # with every weight evicted that can be
    weight_bytes: int = 0  # what the weights need of that to stay resident


@dataclass(frozen=True)
class Plan:
    heads_per_group: int
    keep_input: bool  # normalise the attention input once, not once for each group
    compact: bool  # hold the attention output as rotated INT8
    chunk: int
    mlp_chunk: int
    peak_bytes: int = 0

    def describe_heads(self, heads: int) -> str:
        return f"{ceil_div(heads, self.heads_per_group)} x {self.heads_per_group} heads"


def padded_rank(rank: int) -> int:
    """Our INT8 product gives its results in pairs of tiles."""
    return ceil_div(rank, 2 * TILE) * 2 * TILE


def adapter_bytes(work: Workload) -> int:
    """A bound on a sublayer's adapters, with the copies that scaling, slicing and rounding them make."""
    return 3 * padded_rank(work.adapter_rank) * (work.widths.hidden + work.widths.ffn) * work.itemsize


def stream_bytes(work: Workload) -> int:
    return work.tokens * (work.widths.hidden * work.stream_itemsize + HOST_BYTES_PER_TOKEN)


def peak_bytes(work: Workload, plan: Plan) -> int:
    """The most that a forward allocates beyond the weights."""
    edges = min(work.tokens, EDGE_CHUNK + TILE) * work.widths.hidden * (work.stream_itemsize + 3 * 4)
    stages = max(_attention_bytes(work, plan), _mlp_bytes(work, plan)) + work.weight_copy_bytes + adapter_bytes(work)
    return stream_bytes(work) + max(edges, stages) + OVERHEAD_BYTES


def _attention_bytes(work: Workload, plan: Plan) -> int:
    widths, size, route = work.widths, work.itemsize, work.attention_route
    group = plan.heads_per_group * widths.head_dim
    rows = min(work.tokens, plan.chunk + TILE)
    one_group = plan.heads_per_group >= widths.heads

    stored = work.tokens * (widths.inner + 4 * widths.inner // ROTATION if plan.compact else widths.inner * size)
    qkv = work.tokens * 3 * group * size
    attending = int(work.tokens * group * size * work.attention_scratch)
    if route is Route.FUSED:
        normed, projecting, output_row = widths.hidden, 0, 0
    else:
        normed, projecting = widths.hidden * size, widths.hidden * work.stream_itemsize
        output_row = 2 * widths.inner * size + (3 if route is Route.OPAQUE else 1) * widths.hidden * size
    low_rank = padded_rank(work.adapter_rank) * size
    projecting, output_row = projecting + low_rank, output_row + low_rank

    if plan.keep_input:
        held = work.tokens * normed
        transient = work.tokens * projecting
    else:
        held = 0
        results = {Route.FUSED: 0, Route.WEIGHTS: 3 * group, Route.OPAQUE: 3 * 3 * widths.inner}[route]
        transient = rows * (normed + projecting + results * size)
    group_weights = 3 * group * widths.hidden * (1 if work.can_compact else size)
    if one_group or route is Route.OPAQUE:
        group_weights = 0
    # A single group's plain output needs no second copy.
    grouped = (0 if one_group and not plan.compact else stored) + held + qkv + max(attending, transient + group_weights)
    halved_weights = widths.inner * widths.hidden if plan.compact and route is not Route.FUSED else 0
    return max(grouped, stored + rows * output_row + halved_weights)


def _mlp_bytes(work: Workload, plan: Plan) -> int:
    hidden, ffn, size = work.widths.hidden, work.widths.ffn, work.itemsize
    row = {
        Route.FUSED: hidden + ffn * (size + 1),
        Route.WEIGHTS: (2 * hidden + 3 * ffn) * size,
        Route.OPAQUE: (2 * hidden + 3 * 2 * ffn) * size,
    }[work.mlp_route]
    if work.stream_itemsize > size:  # protected float16 multiplies in float32
        row += 2 * ffn * 4
    elif work.folds_swiglu and work.mlp_route is Route.WEIGHTS:
        row -= ffn * (size - 1)
    return min(work.tokens, plan.mlp_chunk + TILE) * (row + padded_rank(work.adapter_rank) * size)


def attention_nanoseconds(work: Workload, groups: Iterable[int]) -> float:
    """Dense attention runs in waves of one query tile a processor; a group's last wave is partly idle."""
    waves = sum(ceil_div(heads * ceil_div(work.tokens, work.query_tile), work.processors) for heads in groups)
    return waves * work.processors * work.query_tile * work.tokens * ATTENTION_NANOSECONDS


def block_nanoseconds(work: Workload, plan: Plan) -> float:
    """A full-width block's time on an H100. It only ranks plans, so other cards can share it."""
    groups = [heads.stop - heads.start for heads in spans(work.widths.heads, plan.heads_per_group)]
    normalise, reread = {Route.FUSED: (7, 1), Route.WEIGHTS: (8, 12), Route.OPAQUE: (8, 300)}[work.attention_route]
    reread += work.adapter_rank // 64
    per_token = LINEAR_NANOSECONDS + len(groups) * reread + (1 if plan.keep_input else len(groups)) * normalise
    if work.attention_route is not Route.FUSED:
        per_token += (0 if plan.keep_input else 30) + (10 if len(groups) > 1 else 0) + (20 if plan.compact else 0)

    chunks = ceil_div(work.tokens, plan.chunk)
    launches = len(groups) * (4 + (1 if plan.keep_input else 2 * chunks)) + chunks
    launches += 4 * ceil_div(work.tokens, plan.mlp_chunk)
    return attention_nanoseconds(work, groups) + work.tokens * per_token + launches * 15_000


def most_heads(work: Workload) -> int:
    return max(2, (MAX_ELEMENTS - 1) // (work.tokens * 3 * work.widths.head_dim) // 2 * 2)


def chunk_sizes(work: Workload, settings: Settings) -> list[int]:
    longest = (MAX_ELEMENTS - 1) // max(2 * work.widths.ffn, 3 * work.widths.inner) // TILE * TILE - TILE
    whole = ceil_div(work.tokens, TILE) * TILE
    return sorted(
        {min(chunk, longest, whole) for chunk in ([settings.chunk_tokens] if settings.chunk_tokens else CHUNKS)}
    )


@functools.lru_cache(maxsize=4)
def candidates(work: Workload, settings: Settings) -> list[Plan]:
    widths = work.widths
    group_sizes = {2 * ceil_div(widths.heads, 2 * groups) for groups in range(1, widths.heads + 1)}
    if settings.heads_per_group:
        group_sizes = {settings.heads_per_group}
    group_sizes = {min(heads, most_heads(work), widths.heads) for heads in group_sizes}

    chunks = chunk_sizes(work, settings)
    may_keep = work.attention_route is not Route.OPAQUE and work.tokens * widths.hidden < MAX_ELEMENTS
    keep_input = (False, True) if may_keep and not settings.chunk_tokens else (False,)
    compact = (True,) if work.attention_route is Route.FUSED else (False, True) if work.can_compact else (False,)

    plans = itertools.starmap(Plan, itertools.product(sorted(group_sizes), keep_input, compact, chunks, chunks))
    return [replace(plan, peak_bytes=peak_bytes(work, plan)) for plan in plans]


def least_bytes(work: Workload, settings: Settings) -> int:
    return min(plan.peak_bytes for plan in candidates(work, settings))


def choose(work: Workload, settings: Settings, room: Room) -> Plan | None:
    """The fastest plan within the free memory and the user's settings, if any fits."""
    plans = candidates(work, settings)
    least = min(plan.peak_bytes for plan in plans)
    limit = usable_bytes(settings, room.free_bytes)
    if least > limit:
        return None
    limit = max(least, limit - work.tokens * work.guest_bytes_per_token)
    if settings.memory == "lowest":
        limit = min(limit, least + LOWEST_ALLOWANCE)
    plans = [plan for plan in plans if plan.peak_bytes <= limit]

    if settings.memory == "lowest":
        plans = [plan for plan in plans if plan.compact] or plans
    else:
        # These two can change the result, so free memory decides them only when it must.
        plans = [plan for plan in plans if not plan.compact] or plans
        if work.keep_heads_together:
            plans = [plan for plan in plans if plan.heads_per_group >= work.widths.heads] or plans

    spare = room.free_bytes - room.weight_bytes
    times = {plan: block_nanoseconds(work, plan) + max(0, plan.peak_bytes - spare) * STREAMING_COST for plan in plans}
    return leanest_of_the_fastest(times)


def leanest_of_the_fastest(times: dict[Plan, float]) -> Plan:
    good_enough = min(times.values()) * TIME_TOLERANCE
    return min((plan for plan in times if times[plan] <= good_enough), key=lambda plan: (plan.peak_bytes, times[plan]))


def shrink(work: Workload, settings: Settings, plan: Plan) -> Plan | None:
    """The plan to try after `plan` ran out of memory: halfway down to the smallest."""
    plans = candidates(work, settings)
    least = min(each.peak_bytes for each in plans)
    if plan.peak_bytes <= least:
        return None
    same_result = min(each.peak_bytes for each in plans if each.compact == plan.compact)
    floor = same_result if same_result < plan.peak_bytes else least
    return choose(work, settings, Room((plan.peak_bytes + floor) // 2))


def refusal(work: Workload, settings: Settings, free_bytes: int, clip: Clip | None) -> DoesNotFitError:
    """Say what the job needs, what is free and what would fit."""
    limit = usable_bytes(settings, free_bytes)
    source = "budget_gib allows" if limit < free_bytes else "is free for them"
    fitting = bisect.bisect_right(
        range(1, work.tokens), limit, key=lambda tokens: least_bytes(replace(work, tokens=tokens), settings)
    )
    advice = f"At most {fitting:,} tokens would fit" if fitting else "No clip would fit"
    if clip and (shorter := clip.shortened_by(work.tokens - fitting)):
        advice += f": {shorter.frames} frames at {shorter.width}x{shorter.height}"
    if settings.heads_per_group or settings.chunk_tokens:
        advice += ". Setting heads_per_group and chunk_tokens to 0 may need less"
    return DoesNotFitError(
        f"This job has {work.tokens:,} tokens and needs at least {least_bytes(work, settings) / GIB:.2f} GiB for "
        f"activations, but only {max(limit, 0) / GIB:.2f} GiB {source}. {advice}."
    )


def usable_bytes(settings: Settings, free_bytes: int) -> int:
    return min(free_bytes, int(settings.budget_gib * GIB)) if settings.budget_gib else free_bytes
