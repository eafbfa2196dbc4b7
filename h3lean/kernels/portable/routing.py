"""Which key blocks each tile of queries attends, and the pooled term that stands for the rest.

A tile is 128 queries and a block 64 keys. The last tile's two blocks are always
attended, by the attention loop itself, so they never appear in the lists here.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...geometry import KEY_BLOCK, TILE, ceil_div, power_of_two, spans
from ..contracts import HALVES, expect
from ..language import jit, tl
from .scores import SAMPLES, Rounded

# A tile always attends its own two blocks and one on either side.
NEIGHBOURS = 4


class Pattern(NamedTuple):
    """What routing knows before it sees Q and K."""

    order: Tensor  # query tiles, the dense ones first
    dense_tiles: int
    forced: Tensor  # for each key block, whether every query attends it
    kept: int  # key blocks that a sparse tile attends; even
    pooled: bool


class Routes(NamedTuple):
    order: Tensor
    dense_tiles: int
    kept: int
    blocks: Tensor  # [heads, tiles, kept]
    block_scales: Tensor  # K's scale for each of those
    pooled_mass: Tensor  # [heads, 2 * tiles]: log2 of the skipped keys' weight, for each 64 queries
    pooled_values: Tensor  # [heads, 2 * tiles, 128]: their weighted mean of V


@jit
def _score(
    q_means: tl.tensor, k_means: tl.tensor, forced: tl.tensor, scores: tl.tensor, tokens: int, EITHER: tl.constexpr
) -> None:
    """By the tile's mean query, as SLA LoRAs expect, or by whichever of its halves wants the block more."""
    head, tiles = tl.program_id(2), tl.cdiv(tokens, 128)
    candidates = 2 * tiles - 2
    rows = tl.minimum(tl.program_id(0) * 64 + tl.arange(0, 64), tiles - 1)[:, None]
    blocks = tl.minimum(tl.program_id(1) * 64 + tl.arange(0, 64), candidates - 1)[None, :]
    channels = tl.arange(0, 128)
    queries = q_means + (head * tiles + rows) * 256 + channels[None, :]
    keys = tl.load(k_means + (head * 2 * tiles + blocks) * 128 + channels[:, None])
    first, second = tl.dot(tl.load(queries), keys), tl.dot(tl.load(queries + 128), keys)
    score = tl.maximum(first, second) if EITHER else first + second
    near = (blocks >= 2 * rows - 1) & (blocks <= 2 * rows + 2)
    score = tl.where(near | (tl.load(forced + blocks) != 0), float("inf"), score)
    tl.store(scores + (head * tiles + rows).to(tl.int64) * candidates + blocks, score)


@jit
def best(scores: tl.tensor, inside: tl.tensor, kept: int) -> tl.tensor:
    """Which are the `kept` highest. Of equal ones, the first."""
    bits = scores.to(tl.int32, bitcast=True)
    # The top 24 bits, as integers that sort like the floats.
    ranks = tl.where(inside, ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> 8) + (1 << 23), -1)
    threshold = 0
    for bit in range(23, -1, -1):
        trial = threshold | (1 << bit)
        threshold = tl.where(tl.sum((ranks >= trial).to(tl.int32)) >= kept, trial, threshold)
    above, tied = ranks > threshold, ranks == threshold
    return above | (tied & (tl.cumsum(tied.to(tl.int32)) <= kept - tl.sum(above.to(tl.int32))))


@jit
def _select(
    scores: tl.tensor,
    k_scales: tl.tensor,
    blocks: tl.tensor,
    block_scales: tl.tensor,
    tokens: int,
    kept: int,
    WIDTH: tl.constexpr,
) -> None:
    """Lists a row's `kept` best blocks, and overwrites the row with 1 for those and 0 for the rest."""
    head, tiles = tl.program_id(1), tl.cdiv(tokens, 128)
    row = head * tiles + tl.program_id(0)
    candidates = 2 * tiles - 2
    index = tl.arange(0, WIDTH)
    inside = index < candidates
    pointers = scores + row.to(tl.int64) * candidates + index
    chosen = best(tl.load(pointers, inside, 0.0), inside, kept)
    offsets = row * kept + tl.cumsum(chosen.to(tl.int32)) - 1
    tl.store(blocks + offsets, index, chosen)
    tl.store(block_scales + offsets, tl.load(k_scales + head * 2 * tiles + index, chosen), chosen)
    tl.store(pointers, chosen.to(tl.float32), inside)


@jit
def _average_values(v: tl.tensor, means: tl.tensor, tokens: int, stride: int) -> None:
    head, block = tl.program_id(0), tl.program_id(1)
    channels = tl.arange(0, 128)
    rows = (block * 64 + tl.arange(0, 64)).to(tl.int64)
    values = tl.load(v + rows[:, None] * stride + (head * 128 + channels)[None, :]).to(tl.float32)
    tl.store(means + (head * 2 * tl.cdiv(tokens, 128) + block) * 128 + channels, tl.sum(values, 0) / 64)


@jit
def _pool(
    q_means: tl.tensor,
    k_means: tl.tensor,
    v_means: tl.tensor,
    chosen: tl.tensor,
    mass: tl.tensor,
    values: tl.tensor,
    tokens: int,
) -> None:
    """Attention of each 64 queries' mean over the means of the blocks that their tile skips."""
    head, tiles = tl.program_id(1), tl.cdiv(tokens, 128)
    candidates = 2 * tiles - 2
    rows = head * 2 * tiles + tl.minimum(tl.program_id(0) * 64 + tl.arange(0, 64), 2 * tiles - 1)
    channels = tl.arange(0, 128)[None, :]
    queries = tl.load(q_means + rows[:, None] * 128 + channels)
    peak, total = tl.full([64], -1e30, tl.float32), tl.zeros([64], tl.float32)
    result = tl.zeros([64, 128], tl.float32)
    for start in range(0, candidates, 64):
        blocks = start + tl.arange(0, 64)
        inside = blocks < candidates
        offsets = (head * 2 * tiles + blocks)[:, None] * 128 + channels
        logits = tl.dot(queries, tl.load(k_means + offsets, inside[:, None], 0.0).T)
        taken = tl.load(chosen + (rows // 2).to(tl.int64)[:, None] * candidates + blocks[None, :], inside[None, :], 1.0)
        logits = tl.where(taken == 0.0, logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - higher[:, None]), tl.exp2(peak - higher)
        pooled = tl.load(v_means + offsets, inside[:, None], 0.0)
        result = tl.dot(weights.to(pooled.dtype), pooled, result * decay[:, None])
        peak, total = higher, total * decay + tl.sum(weights, 1)
    total = tl.maximum(total, 1e-30)
    tl.store(mass + rows, peak + tl.log2(total * 64))
    tl.store(values + rows[:, None] * 128 + channels, result / total[:, None])


def route(q: Rounded, k: Rounded, v: Tensor, pattern: Pattern) -> Routes:
    tokens, (heads, blocks, _) = len(v), k.means.shape
    tiles, candidates = blocks // 2, blocks - 2
    expect("V", v, (tokens, heads * TILE), HALVES, rows_apart=True)
    expect("the order of query tiles", pattern.order, (tiles,), (torch.int32,))
    expect("the forced blocks", pattern.forced, (candidates,), (torch.int8,))
    routes = Routes(
        pattern.order,
        pattern.dense_tiles,
        pattern.kept,
        v.new_empty(heads, tiles, pattern.kept, dtype=torch.int32),
        v.new_empty(heads, tiles, pattern.kept, dtype=torch.float32),
        v.new_full((heads, blocks), float("-inf"), dtype=torch.float32),
        v.new_zeros(heads, blocks, TILE, dtype=torch.float32),
    )
    scores = v.new_empty(heads, tiles, candidates, dtype=torch.float32)
    _score[ceil_div(tiles, 64), ceil_div(candidates, 64), heads](
        q.means, k.means, pattern.forced, scores, tokens, EITHER=pattern.pooled
    )
    width = max(512, power_of_two(candidates))
    _select[tiles, heads](
        scores,
        k.scales,
        routes.blocks,
        routes.block_scales,
        tokens,
        pattern.kept,
        WIDTH=width,
        num_warps=max(1, width // 2048),
    )
    if pattern.pooled:
        v_means = torch.empty_like(k.means)
        _average_values[heads, candidates](v, v_means, tokens, v.stride(0))
        _pool[ceil_div(blocks, 64), heads](
            q.means, k.means, v_means, scores, routes.pooled_mass, routes.pooled_values, tokens
        )
    return routes


def choose_torch(q: Tensor, k: Tensor, pattern: Pattern) -> Tensor:
    """`[heads, tiles, blocks]`: whether a tile attends a block exactly. Q and K are `[tokens, heads, 128]`."""
    candidates = len(pattern.forced)
    halves = _pooled_logits(q, k, pattern).unflatten(1, (-1, 2))
    scores = halves.amax(2) if pattern.pooled else halves.sum(2)
    distance = torch.arange(candidates, device=q.device) - 2 * torch.arange(scores.shape[1], device=q.device)[:, None]
    scores = scores.masked_fill(((distance >= -1) & (distance <= 2)) | pattern.forced.bool(), float("inf"))
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(2, scores.topk(pattern.kept).indices, True)
    chosen[:, pattern.order[: pattern.dense_tiles].long()] = True
    return torch.nn.functional.pad(chosen, (0, 2), value=True)


def sparse_attention_torch(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, chosen: Tensor | None = None) -> Tensor:
    """The twin of routing and the attention loop together, in float32."""
    chosen = choose_torch(q, k, pattern) if chosen is None else chosen
    scale, keys = q.shape[2] ** -0.5, _centred(k).permute(1, 2, 0)
    values = torch.cat([v.float().transpose(0, 1), _means(v, len(pattern.forced))], dim=1)
    pooled = _pooled_logits(q, k, pattern) * scale + math.log(KEY_BLOCK)
    out = v.new_empty(v.shape)
    for tile, span in enumerate(spans(len(q), TILE)):
        exact = chosen[:, tile, None]
        logits = q[span].float().transpose(0, 1) @ keys * scale
        logits.masked_fill_(~exact.repeat_interleave(KEY_BLOCK, dim=2)[..., : len(k)], float("-inf"))
        rest = pooled[:, torch.arange(span.start, span.stop, device=q.device) // KEY_BLOCK]
        rest.masked_fill_(exact[..., :-2] | (not pattern.pooled), float("-inf"))
        out[span] = (torch.cat([logits, rest], dim=2).softmax(2) @ values).transpose(0, 1)
    return out.flatten(1)


def _centred(k: Tensor) -> Tensor:
    """Rows share their block's pooled logits, so K's mean would not cancel in the softmax."""
    return k.float() - k[torch.arange(SAMPLES, device=k.device) * len(k) // SAMPLES].float().mean(0)


def _pooled_logits(q: Tensor, k: Tensor, pattern: Pattern) -> Tensor:
    return _means(q, len(pattern.forced) + 2) @ _means(_centred(k), len(pattern.forced)).transpose(1, 2)


def _means(x: Tensor, blocks: int) -> Tensor:
    """`[heads, blocks, 128]`. The last row stands in for those past the end."""
    rows = torch.arange(blocks * KEY_BLOCK, device=x.device).clamp(max=len(x) - 1)
    return x[rows].float().unflatten(0, (blocks, KEY_BLOCK)).mean(1).transpose(0, 1)
