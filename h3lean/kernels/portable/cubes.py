"""VSA around its fine attention: tokens into tiles, the coarse branch, the choice of tiles, and tokens back."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...geometry import KEY_BLOCK, TILE, ceil_div, power_of_two
from ..contracts import expect
from ..language import jit, tl
from .routing import best

TOKENS_PER_PROGRAM = 32


class Cubes(NamedTuple):
    """Tiles of 64 rows: the prefix's, then the video's cubes. Each has its live tokens first."""

    sources: Tensor  # [tiles * 64]: the token in each row; padding repeats its tile's first
    lengths: Tensor  # [tiles]: live rows
    slots: Tensor  # [tokens]: the row of each
    prefix: int  # tiles
    kept: int  # cubes that a cube attends for their scores


class Lists(NamedTuple):
    """For each pair of query tiles, the key tiles that both attend, then by turns two of either's own."""

    order: Tensor  # [pairs]
    dense_pairs: int  # those with a tile of the prefix
    headers: Tensor  # [heads, pairs, 3]: the list's start, its shared rounds and all its rounds
    entries: Tensor  # a key tile times 128, plus its live rows; 0 pads a list
    scales: Tensor  # K's scale for each entry


@jit
def _gather(
    x: tl.tensor,
    out: tl.tensor,
    means: tl.tensor,
    sources: tl.tensor,
    lengths: tl.tensor,
    stride: int,
    ZEROS: tl.constexpr,
) -> None:
    head, heads, tile, tiles = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.num_programs(1)
    rows, channels = tile * 64 + tl.arange(0, 64), tl.arange(0, 128)
    values = tl.load(x + tl.load(sources + rows).to(tl.int64)[:, None] * stride + (head * 128 + channels)[None, :])
    length = tl.load(lengths + tile)
    live = tl.where(tl.arange(0, 64)[:, None] < length, values.to(tl.float32), 0.0)
    tl.store(out + (rows.to(tl.int64)[:, None] * heads + head) * 128 + channels[None, :], live if ZEROS else values)
    tl.store(means + (head * tiles + tile) * 128 + channels, tl.sum(live, 0) / length)


@jit
def _attend_coarsely(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, scores: tl.tensor, tiles: int, SCALE: tl.constexpr
) -> None:
    first = tl.program_id(1) * tiles
    rows = first + tl.minimum(tl.program_id(0) * 32 + tl.arange(0, 32), tiles - 1)
    channels = tl.arange(0, 128)[None, :]
    queries = tl.load(q + rows[:, None] * 128 + channels) * SCALE
    peak, total = tl.full([32], float("-inf"), tl.float32), tl.zeros([32], tl.float32)
    result = tl.zeros([32, 128], tl.float32)
    for start in range(0, tiles, 32):
        columns = start + tl.arange(0, 32)
        offsets = (first + tl.minimum(columns, tiles - 1))[:, None] * 128 + channels
        # K's large mean would take most of plain tf32's ten bits, and the choice of tiles hangs on the rest.
        logits = tl.dot(queries, tl.load(k + offsets).T, input_precision="tf32x3")
        inside = columns[None, :] < tiles
        if scores is not None:
            tl.store(scores + rows.to(tl.int64)[:, None] * tiles + columns[None, :], logits, inside)
        logits = tl.where(inside, logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - higher[:, None]), tl.exp2(peak - higher)
        result = tl.dot(weights, tl.load(v + offsets), result * decay[:, None])
        peak, total = higher, total * decay + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * 128 + channels, result / total[:, None])


@jit
def _attended(scores: tl.tensor, tile: tl.tensor, index: tl.tensor, tiles: int, prefix: int, kept: int) -> tl.tensor:
    video = (index >= prefix) & (index < tiles)
    row = tl.load(scores + tile * tiles + index, video, float("-inf"))
    chosen = best(row - tl.max(row, 0), video, kept)
    always = tl.where(tile < prefix, tiles, prefix)  # the prefix's own queries attend to everything
    return (chosen | (index < always) | (tl.abs(index - tile) <= 1)) & (index < tiles)


@jit
def _list(
    scores: tl.tensor,
    lengths: tl.tensor,
    k_scales: tl.tensor,
    headers: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    tiles: int,
    prefix: int,
    kept: int,
    dense_size: int,
    sparse_size: int,
    WIDTH: tl.constexpr,
) -> None:
    pair, pairs, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    index, dense_pairs = tl.arange(0, WIDTH), tl.cdiv(prefix, 2)
    scores += head.to(tl.int64) * tiles * tiles
    first = _attended(scores, 2 * pair, index, tiles, prefix, kept)
    second = _attended(scores, tl.minimum(2 * pair + 1, tiles - 1), index, tiles, prefix, kept)
    both, only_first, only_second = (
        (first & second).to(tl.int32),
        (first > second).to(tl.int32),
        (second > first).to(tl.int32),
    )
    shared = tl.cdiv(tl.sum(both), 2)
    own = tl.where(first, tl.cumsum(only_first), tl.cumsum(only_second)) - 1
    place = tl.where(both != 0, tl.cumsum(both) - 1, 2 * shared + own // 2 * 4 + own % 2 + 2 * only_second)

    start = (head * pairs + pair) * sparse_size
    start += (head * dense_pairs + tl.minimum(pair, dense_pairs)) * (dense_size - sparse_size)
    listed = first | second
    tl.store(entries + start + place, index * 128 + tl.load(lengths + index, listed), listed)
    tl.store(scales + start + place, tl.load(k_scales + head * 2 * pairs + index, listed), listed)
    header = headers + (head * pairs + pair) * 3
    tl.store(header, start)
    tl.store(header + 1, shared)
    tl.store(header + 2, shared + tl.cdiv(tl.maximum(tl.sum(only_first), tl.sum(only_second)), 2))


@jit
def _scatter(
    fine: tl.tensor,
    slots: tl.tensor,
    gate: tl.tensor,
    coarse: tl.tensor,
    out: tl.tensor,
    tokens: int,
    tiles: int,
    stride: int,
    ROWS: tl.constexpr,
) -> None:
    head, heads = tl.program_id(0), tl.num_programs(0)
    rows = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), tokens - 1).to(tl.int64)[:, None]
    slot, channels = tl.load(slots + rows).to(tl.int64), tl.arange(0, 128)[None, :]
    result = tl.load(fine + (slot * heads + head) * 128 + channels).to(tl.float32)
    if gate is not None:
        gates = tl.load(gate + rows * stride + head * 128 + channels).to(tl.float32)
        result += gates * tl.load(coarse + (head * tiles + slot // 64) * 128 + channels)
    tl.store(out + (rows * heads + head) * 128 + channels, result)


def gather(x: Tensor, cubes: Cubes, zeros: bool) -> tuple[Tensor, Tensor]:
    """From `[tokens, heads, 128]` to `[tiles * 64, heads, 128]`, and the `[heads, tiles, 128]` means of live rows."""
    heads, tiles = x.shape[1], len(cubes.lengths)
    expect("a part of the heads", x, (len(cubes.slots), heads, TILE), rows_apart=True)
    out, means = x.new_empty(tiles * KEY_BLOCK, heads, TILE), x.new_empty(heads, tiles, TILE, dtype=torch.float32)
    _gather[heads, tiles](x, out, means, cubes.sources, cubes.lengths, x.stride(0), ZEROS=zeros)
    return out, means


def attend_coarsely(q: Tensor, k: Tensor, v: Tensor, scores: Tensor | None) -> Tensor:
    """Among the means. `scores` receives the `[heads, tiles, tiles]` logits, in powers of two."""
    heads, tiles, _ = q.shape
    for means in (q, k, v):
        expect("the tiles' means", means, (heads, tiles, TILE), (torch.float32,))
    out, scale = torch.empty_like(v), math.log2(math.e) / math.sqrt(TILE)
    _attend_coarsely[ceil_div(tiles, 32), heads](q, k, v, out, scores, tiles, SCALE=scale, num_stages=1)
    return out


def list_tiles(scores: Tensor, k_scales: Tensor, cubes: Cubes) -> Lists:
    heads, tiles = len(scores), len(cubes.lengths)
    pairs, dense_pairs = ceil_div(tiles, 2), ceil_div(cubes.prefix, 2)
    expect("the tiles' scores", scores, (heads, tiles, tiles), (torch.float32,))
    expect("K's scales", k_scales, (heads, 2 * pairs), (torch.float32,))
    # Two tiles' worth, with the neighbours, and padding to whole rounds.
    dense_size, sparse_size = 2 * tiles + 4, 2 * min(tiles, cubes.prefix + cubes.kept + 3) + 4
    size = heads * (dense_pairs * dense_size + (pairs - dense_pairs) * sparse_size)
    order = torch.arange(pairs, dtype=torch.int32, device=scores.device)
    lists = Lists(order, dense_pairs, order.new_empty(heads, pairs, 3), order.new_zeros(size), scores.new_zeros(size))
    width = max(512, power_of_two(tiles))
    _list[pairs, heads](
        scores,
        cubes.lengths,
        k_scales,
        lists.headers,
        lists.entries,
        lists.scales,
        tiles,
        cubes.prefix,
        cubes.kept,
        dense_size,
        sparse_size,
        WIDTH=width,
        num_warps=width // 512,
    )
    return lists


def scatter(fine: Tensor, cubes: Cubes, gate: Tensor | None, coarse: Tensor) -> Tensor:
    """`[tokens, heads * 128]`: each token's row of `fine`, plus its gate times its tile's `coarse`."""
    tokens, (heads, tiles, _) = len(cubes.slots), coarse.shape
    expect("the fine branch", fine, (tiles * KEY_BLOCK, heads, TILE))
    expect("the coarse branch", coarse, (heads, len(cubes.lengths), TILE), (torch.float32,))
    if gate is not None:
        expect("the gate", gate, (tokens, heads, TILE), rows_apart=True)
    out, stride = fine.new_empty(tokens, heads * TILE), 0 if gate is None else gate.stride(0)
    _scatter[heads, ceil_div(tokens, TOKENS_PER_PROGRAM)](
        fine, cubes.slots, gate, coarse, out, tokens, tiles, stride, ROWS=TOKENS_PER_PROGRAM
    )
    return out


def _live(cubes: Cubes) -> Tensor:
    return (torch.arange(KEY_BLOCK, device=cubes.lengths.device) < cubes.lengths[:, None]).flatten()


def gather_torch(x: Tensor, cubes: Cubes, zeros: bool) -> tuple[Tensor, Tensor]:
    live = x[cubes.sources].mul_(_live(cubes).view(-1, 1, 1))
    sums = live.unflatten(0, (-1, KEY_BLOCK)).sum(1, dtype=torch.float32)
    return live if zeros else x[cubes.sources], (sums / cubes.lengths.view(-1, 1, 1)).transpose(0, 1).contiguous()


def attend_coarsely_torch(q: Tensor, k: Tensor, v: Tensor, scores: Tensor | None) -> Tensor:
    """Head by head, so that the rounding does not depend on how many there are."""
    out = torch.empty_like(v)
    for head in range(len(q)):
        logits = q[head] @ k[head].T * q.shape[2] ** -0.5
        out[head] = logits.softmax(1) @ v[head]
        if scores is not None:
            scores[head] = logits * math.log2(math.e)
    return out


def scatter_torch(fine: Tensor, cubes: Cubes, gate: Tensor | None, coarse: Tensor) -> Tensor:
    out = fine[cubes.slots]
    if gate is not None:
        out.addcmul_(gate, coarse.to(out.dtype).transpose(0, 1)[cubes.slots // KEY_BLOCK])
    return out.flatten(1)


def choose_torch(scores: Tensor, cubes: Cubes) -> Tensor:
    """`[heads, tiles, tiles]`: whether a query tile attends a key tile."""
    index, video = torch.arange(scores.shape[1], device=scores.device), scores[..., cubes.prefix :]
    chosen = torch.ones_like(scores, dtype=torch.bool)
    chosen[..., cubes.prefix :] = torch.zeros_like(video, dtype=torch.bool).scatter_(2, video.topk(cubes.kept)[1], True)
    return chosen | ((index - index[:, None]).abs() <= 1) | (index[:, None] < cubes.prefix)


def vsa_torch(cubes: Cubes, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None) -> Tensor:
    """The twin of all of these with the fine attention, in float32."""
    (queries, q_means), (keys, k_means), (values, v_means) = (gather_torch(each, cubes, True) for each in (q, k, v))
    scores = q_means.new_empty(q.shape[1], *cubes.lengths.shape * 2)
    coarse = attend_coarsely_torch(q_means, k_means, v_means, scores)
    chosen, live, fine = choose_torch(scores, cubes), _live(cubes), torch.empty_like(values)
    keys, values = keys.float().permute(1, 2, 0), values.float().transpose(0, 1)
    for tile, (rows, result) in enumerate(zip(queries.split(KEY_BLOCK), fine.split(KEY_BLOCK), strict=True)):
        logits = rows.float().transpose(0, 1) @ keys * q.shape[2] ** -0.5
        logits.masked_fill_(~(chosen[:, tile, None].repeat_interleave(KEY_BLOCK, 2) & live), float("-inf"))
        result.copy_((logits.softmax(2) @ values).transpose(0, 1))
    return scatter_torch(fine, cubes, gate, coarse)


TRITON = gather, attend_coarsely, scatter
TORCH = gather_torch, attend_coarsely_torch, scatter_torch
