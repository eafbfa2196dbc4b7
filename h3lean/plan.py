"""From a memory budget to head groups and chunk sizes. Pure arithmetic.

A block runs in three stages, one after another: attention by head group, the
output projection by token chunk, and the MLP by token chunk. The peak is the
residual stream plus the largest stage.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace

from .backends.costs import AttentionCosts, Costs
from .errors import DoesNotFitError
from .geometry import ROTATION, TILE, Clip, Widths, ceil_div, spans
from .settings import Settings
from .units import GIB, MIB

# 44 tiles of tokens by the 21 tiles of the hidden width fill an H100's 132 SMs exactly.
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

# Of the card's time, what a launch needs for Python to stay ahead. A server's CPU takes half of
# this, and has the next block's weights to fetch besides.
PYTHON_NANOSECONDS = 500_000

# Other people's kernels index with 32 bits, so no tensor of ours gets this large.
MAX_ELEMENTS = 2**31

# Rotation tables, packed latents and row indices, which the host keeps during a forward.
HOST_BYTES_PER_TOKEN = 1536

# Library workspaces and the allocator's rounding.
OVERHEAD_BYTES = 48 * MIB

# CUDA's pool leaves holes while it has room to: as measured, a share of the peak, or so many times a group's Q.
HOLES_IN_PEAK, HOLES_IN_Q, MOST_HOLES_IN_Q = 0.12, 2.3, 600 * MIB

# Those of the video, the audio and their references.
USUAL_TIMESTEPS = 4

# The step cache compares every 17th value of a block's update, which meets all channels equally.
PROBE_STRIDE = 17


@dataclass(frozen=True)
class Guest:
    """Code that runs beside ours, and its bytes for each token."""

    name: str
    held: int = 0  # throughout a block
    attending: int = 0  # while it computes the attention in our place

    @classmethod
    def of_attention(cls, name: str, widths: Widths, itemsize: int) -> Guest:
        """Taken to need what a host's own attention would."""
        return cls(name, attending=(2 * widths.hidden + 6 * widths.inner) * itemsize)


@dataclass(frozen=True)
class Workload:
    tokens: int
    attention: tuple[Costs, ...]  # of each backend that runs some block's
    mlp: tuple[Costs, ...]
    kernels: tuple[AttentionCosts, ...]
    keep_heads_together: bool = False  # the attention is foreign and may count its calls
    weight_copy_bytes: int = 0  # weights that have to be copied or dequantised to be borrowed
    timesteps: int = USUAL_TIMESTEPS  # a soft mask brings hundreds, each with its modulation tables
    guests: tuple[Guest, ...] = ()
    spare_bytes_per_token: int = 0  # left free where possible, for patches of which nothing is known
    step_cache: bool = False
    sm_count: int = 132

    @property
    def widths(self) -> Widths:
        return self.attention[0].widths

    @property
    def itemsize(self) -> int:
        return self.attention[0].itemsize

    @property
    def row_bytes(self) -> int:
        """Of the residual."""
        return self.widths.hidden * self.attention[0].residual_itemsize

    @property
    def compact_forms(self) -> tuple[bool, ...]:
        """A backend with only the compact form uses it under any plan."""
        choices = [each.compact_forms for each in self.attention if each.compact_forms != (True,)]
        return min(choices, key=len, default=(True,))

    @property
    def adapter_bytes(self) -> int:
        return max(each.adapter_bytes for each in (*self.attention, *self.mlp))

    @property
    def density(self) -> float:
        return statistics.mean({each.density for each in self.kernels})


@dataclass(frozen=True)
class Room:
    free_bytes: int  # with every weight evicted that can be
    weight_bytes: int = 0  # what the weights need of that to stay resident
    squeezed_bytes: int = 0  # what the host can free beyond that, by streaming in smaller and slower pieces

    def free_for(self, least_bytes: int) -> int:
        """Below `lowest`'s allowance, a smaller plan costs more time than the smaller pieces do."""
        return self.free_bytes + self.squeezed_bytes * (self.free_bytes < least_bytes + LOWEST_ALLOWANCE)


@dataclass(frozen=True)
class Plan:
    heads_per_group: int
    keep_input: bool  # normalise the attention input once, not once for each group
    compact: bool  # hold the attention output as rotated INT8
    chunk: int
    mlp_chunk: int
    keep_cache: bool = False  # hold the step cache's residual on the card, not in system memory
    peak_bytes: int = 0

    def describe_heads(self, heads: int) -> str:
        return f"{ceil_div(heads, self.heads_per_group)} x {self.heads_per_group} heads"


def residual_bytes(work: Workload) -> int:
    """With all else that lasts through a forward."""
    probe = work.row_bytes // PROBE_STRIDE * work.step_cache
    return work.tokens * (work.row_bytes + HOST_BYTES_PER_TOKEN + probe + sum(each.held for each in work.guests))


def peak_bytes(work: Workload, plan: Plan) -> int:
    """The most that a forward allocates beyond the weights."""
    rows, hidden = min(work.tokens, plan.chunk + TILE), work.widths.hidden
    edges = min(work.tokens, EDGE_CHUNK + TILE) * (work.row_bytes + 3 * 4 * hidden)
    stage = max(
        *(_attention_bytes(work, costs, kernel, plan, rows) for costs in work.attention for kernel in work.kernels),
        *(costs.mlp(min(work.tokens, plan.mlp_chunk + TILE)) for costs in work.mlp),
        *(work.tokens * guest.attending for guest in work.guests),
    )
    # Six tables for each timestep and modality, made through two copies in float32.
    tables = 18 * work.timesteps * work.row_bytes
    block = tables + max(18 * work.timesteps * hidden * 8, stage + work.weight_copy_bytes + work.adapter_bytes)
    cache = work.tokens * work.row_bytes * plan.keep_cache
    lasting = max(each.lasting(work.tokens) for each in work.attention)
    return residual_bytes(work) + cache + lasting + max(edges, block) + OVERHEAD_BYTES


def pool_bytes(work: Workload, plan: Plan) -> int:
    """The peak as the driver counts it. On a full card the holes close, so no job is refused for them."""
    q = work.tokens * plan.heads_per_group * work.widths.head_dim * work.itemsize
    return plan.peak_bytes + int(max(HOLES_IN_PEAK * plan.peak_bytes, min(HOLES_IN_Q * q, MOST_HOLES_IN_Q)))


def stock_bytes(work: Workload) -> int:
    """About what the host's own forward would take. However much is free, a little more speed is not worth more."""
    attending = Guest.of_attention("", work.widths, work.itemsize).attending
    return residual_bytes(work) + work.tokens * attending + work.weight_copy_bytes


def _attention_bytes(work: Workload, costs: Costs, kernel: AttentionCosts, plan: Plan, rows: int) -> int:
    tokens, inner, group = work.tokens, work.widths.inner, plan.heads_per_group * work.widths.head_dim
    compact, one_group = plan.compact or costs.compact_forms == (True,), group >= inner
    q, columns = tokens * group * costs.itemsize, kernel.parts * group
    heads, weights = kernel.parts * q, 0 if one_group and not kernel.gated else costs.sliced_weights(columns)

    if plan.keep_input:
        held, preparing = costs.prepared(tokens), costs.preparing(tokens)
        projecting = costs.projecting(tokens, columns, has_place=False)
    else:
        held = preparing = 0
        projecting = costs.prepared(rows) + max(costs.preparing(rows), costs.projecting(rows, columns, has_place=True))
    attending = int(q * kernel.scratch) + kernel.fixed_bytes
    grouped = max(heads + weights + max(projecting, attending), q + costs.compacting(tokens * group) * compact)

    output = tokens * (inner + 4 * inner // ROTATION if compact else inner * costs.itemsize)
    # A single group's plain output needs no second copy.
    grouped += 0 if one_group and not compact else output
    return max(held + max(preparing, grouped), output + costs.finishing(rows, compact))


def attention_nanoseconds(work: Workload, groups: Iterable[int]) -> float:
    """Dense attention runs in waves of one query tile an SM; a group's last wave is partly idle."""
    query_tile = max(each.query_tile for each in work.kernels)
    waves = sum(ceil_div(heads * ceil_div(work.tokens, query_tile), work.sm_count) for heads in groups)
    return waves * work.sm_count * query_tile * work.tokens * ATTENTION_NANOSECONDS


def block_nanoseconds(work: Workload, plan: Plan) -> float:
    """A full-width block's time on an H100. It only ranks plans, so other cards can share it."""
    groups = [heads.stop - heads.start for heads in spans(work.widths.heads, plan.heads_per_group)]
    per_token = LINEAR_NANOSECONDS + max(
        each.nanoseconds(len(groups), plan.keep_input, plan.compact) for each in work.attention
    )
    if work.step_cache and not plan.keep_cache:
        per_token += 3 * work.row_bytes * STREAMING_COST

    chunks = ceil_div(work.tokens, plan.chunk)
    launches = len(groups) * (4 + (1 if plan.keep_input else 2 * chunks)) + chunks
    launches += 4 * ceil_div(work.tokens, plan.mlp_chunk)
    on_the_card = attention_nanoseconds(work, groups) * work.density + work.tokens * per_token + launches * 15_000
    in_python = launches * PYTHON_NANOSECONDS + len(groups) * max(each.call_nanoseconds for each in work.kernels)
    return max(on_the_card, in_python)


def most_heads(work: Workload) -> int:
    parts = max(each.parts for each in work.kernels)
    return max(2, (MAX_ELEMENTS - 1) // (work.tokens * parts * work.widths.head_dim) // 2 * 2)


def chunk_sizes(work: Workload, settings: Settings) -> list[int]:
    longest = (MAX_ELEMENTS - 1) // max(2 * work.widths.ffn, 4 * work.widths.inner) // TILE * TILE - TILE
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
    may_keep = all(each.may_keep_input for each in work.attention) and work.tokens * widths.hidden < MAX_ELEMENTS
    keep_input = (False, True) if may_keep and not settings.chunk_tokens else (False,)
    keep_cache = (False, True) if work.step_cache and settings.memory == "auto" else (False,)

    choices = sorted(group_sizes), keep_input, work.compact_forms, chunks, chunks, keep_cache
    plans = itertools.starmap(Plan, itertools.product(*choices))
    return [replace(plan, peak_bytes=peak_bytes(work, plan)) for plan in plans]


def least_bytes(work: Workload, settings: Settings) -> int:
    return min(plan.peak_bytes for plan in candidates(work, settings))


def choose(work: Workload, settings: Settings, room: Room) -> Plan | None:
    """The fastest plan within the free memory and the user's settings, if any fits."""
    plans = candidates(work, settings)
    least = min(plan.peak_bytes for plan in plans)
    limit = usable_bytes(settings, free := room.free_for(least))
    if least > limit:
        return None
    limit = max(least, limit - work.tokens * work.spare_bytes_per_token)
    most = min(limit, least + LOWEST_ALLOWANCE) if settings.memory == "lowest" else limit
    plans = [plan for plan in plans if plan.peak_bytes <= most]

    if settings.memory == "lowest":
        plans = [plan for plan in plans if plan.compact] or plans
    else:
        # These two can change the result, so free memory decides them only when it must.
        plans = [plan for plan in plans if not plan.compact] or plans
        if work.keep_heads_together:
            plans = [plan for plan in plans if plan.heads_per_group >= work.widths.heads] or plans
        most = max(stock_bytes(work), least + LOWEST_ALLOWANCE)
        plans = [plan for plan in plans if pool_bytes(work, plan) <= most] or plans

    limit = max(limit, min(pool_bytes(work, plan) for plan in plans))
    plans = [plan for plan in plans if pool_bytes(work, plan) <= limit]
    spare = free - room.weight_bytes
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
    """Say what to do, and then what the job needs and what is free."""
    limit, needed = usable_bytes(settings, free_bytes), least_bytes(work, settings)
    fitting = bisect.bisect_right(
        range(1, work.tokens), limit, key=lambda tokens: least_bytes(replace(work, tokens=tokens), settings)
    )
    remedies = [f"raise budget_gib to {math.ceil(100 * needed / GIB) / 100}"] if needed <= free_bytes else []
    if clip and (shorter := clip.shortened_by(work.tokens - fitting)):
        remedies.append(f"shorten the clip to {shorter.frames} frames at {shorter.width}x{shorter.height}")
    elif fitting:
        remedies.append(f"use a smaller size or fewer references, for at most {fitting:,} tokens")
    if (settings.heads_per_group or settings.chunk_tokens) and needed > least_bytes(work, Settings()):
        remedies.append("set heads_per_group and chunk_tokens to 0")
    advice = ", or ".join(remedies or ["close other programs that use the card"])
    source = "budget_gib allows" if limit < free_bytes else "is free for them"
    text = (
        f"{advice[0].upper()}{advice[1:]}. This job has {work.tokens:,} tokens and needs at least "
        f"{needed / GIB:.2f} GiB for activations, but only {max(limit, 0) / GIB:.2f} GiB {source}."
    )
    if work.guests:
        alone = least_bytes(replace(work, guests=()), settings)
        text += f" Without {' and '.join(each.name for each in work.guests)}, it would need {alone / GIB:.2f} GiB."
    return DoesNotFitError(text)


def usable_bytes(settings: Settings, free_bytes: int) -> int:
    return min(free_bytes, int(settings.budget_gib * GIB)) if settings.budget_gib else free_bytes
