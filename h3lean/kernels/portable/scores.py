"""Q and K in the form that INT8 attention reads them.

Three changes leave the softmax as it is and shrink the rounding error. K loses its
mean. Each channel of K is divided, and of Q multiplied, so that both are equally
loud. Then both are rotated, which spreads what outliers remain over all channels.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...geometry import TILE, ceil_div
from ..contracts import HALVES, expect, require
from ..language import jit, tl
from .quantize import hadamard64, larger, round_to_int8

SAMPLES = 512  # any mean and balance are exact, so an estimate will do
BLOCKS_PER_PROGRAM = 4

# Q's factor: attention's scale, with logits in powers of two.
LOGIT_SCALE = math.log2(math.e) / math.sqrt(TILE)


@dataclass(frozen=True)
class Rounded:
    values: Tensor  # int8 [tokens, heads * 128]
    scales: Tensor  # [heads, tokens] for Q, [heads, blocks] for K
    means: Tensor  # [heads, blocks, 128], before rounding


def key_blocks(tokens: int) -> int:
    """Whole tiles' worth, so the last block may be empty."""
    return 2 * ceil_div(tokens, TILE)


@jit
def _measure(q: tl.tensor, k: tl.tensor, tables: tl.tensor, tokens: int, stride: int, SAMPLES: tl.constexpr) -> None:
    head = tl.program_id(0)
    columns = tl.program_id(1) * 16 + tl.arange(0, 16)
    rows = tl.arange(0, SAMPLES).to(tl.int64) * tokens // SAMPLES
    offsets = rows[:, None] * stride + (head * 128 + columns)[None, :]
    queries, keys = tl.load(q + offsets).to(tl.float32), tl.load(k + offsets).to(tl.float32)
    mean = tl.sum(keys, 0) / SAMPLES
    keys -= mean[None, :]
    ratio = (tl.sum(keys * keys, 0) + 1e-12) / (tl.sum(queries * queries, 0) + 1e-12)
    balance = tl.clamp(tl.sqrt(tl.sqrt(ratio)), 0.125, 8.0)
    table = tables + head * 512 + columns
    tl.store(table, 0.0 * mean)
    tl.store(table + 128, balance)
    tl.store(table + 256, mean)
    tl.store(table + 384, 1.0 / balance)


@jit
def _round(
    x: tl.tensor,
    tables: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    means: tl.tensor,
    tokens: int,
    heads: int,
    stride: int,
    FACTOR: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    half = tl.arange(0, 64)
    table = tables + head * 512 + half
    low_mean, high_mean = tl.load(table)[None, :], tl.load(table + 64)[None, :]
    low_gain, high_gain = tl.load(table + 128)[None, :], tl.load(table + 192)[None, :]
    # Rounding loud channels to bf16 again would cost as much as INT8 does. Normed, they are far inside float16's range.
    h = hadamard64(tl.float16)
    blocks = 2 * tl.cdiv(tokens, 128)
    for block in range(tl.program_id(1) * BLOCKS, tl.minimum((tl.program_id(1) + 1) * BLOCKS, blocks)):
        rows = block * 64 + tl.arange(0, 64)
        inside = rows[:, None] < tokens
        wide_rows = tl.minimum(rows, tokens - 1).to(tl.int64)[:, None]
        source = x + wide_rows * stride + (head * 128 + half)[None, :]
        low = tl.dot(((tl.load(source).to(tl.float32) - low_mean) * low_gain).to(tl.float16), h)
        high = tl.dot(((tl.load(source + 64).to(tl.float32) - high_mean) * high_gain).to(tl.float16), h)
        low, high = low + high, low - high
        peak = tl.max(larger(low, high).to(tl.int32, bitcast=True), 1)
        if PER_TOKEN:
            peak = peak.to(tl.float32, bitcast=True)
            tl.store(scales + head * tokens + rows, peak * (FACTOR / 127.0), rows < tokens)
            factor = 127.0 / tl.maximum(peak, 1e-30)[:, None]
        else:
            peak = tl.max(peak, 0).to(tl.float32, bitcast=True)
            tl.store(scales + head * blocks + block, peak * (FACTOR / 127.0))
            factor = 127.0 / tl.maximum(peak, 1e-30)
        target = values + wide_rows * (heads * 128) + (head * 128 + half)[None, :]
        tl.store(target, round_to_int8(low * factor), inside)
        tl.store(target + 64, round_to_int8(high * factor), inside)
        if means is not None:
            mean = means + (head * blocks + block) * 128 + half
            tl.store(mean, tl.sum(low, 0) * (FACTOR / 64))
            tl.store(mean + 64, tl.sum(high, 0) * (FACTOR / 64))


def round_for_attention(q: Tensor, k: Tensor, means: bool = False) -> tuple[Rounded, Rounded]:
    """From `[tokens, heads * 128]` views of one stride. The product of the results is the logit in powers of two."""
    tokens, heads, blocks = len(q), q.shape[1] // TILE, key_blocks(len(q))
    for name, x in (("Q", q), ("K", k)):
        expect(name, x, (tokens, heads * TILE), HALVES, rows_apart=True)
    require(q.stride(0) == k.stride(0) or tokens == 1, "Q and K with one stride")
    tables = q.new_empty(heads, 2, 2, TILE, dtype=torch.float32)
    _measure[heads, TILE // 16](q, k, tables, tokens, q.stride(0), SAMPLES=SAMPLES, num_warps=8)

    def rounded(x: Tensor, table: Tensor, factor: float, per_token: bool) -> Rounded:
        out = Rounded(
            x.new_empty(x.shape, dtype=torch.int8),
            x.new_empty(heads, tokens if per_token else blocks, dtype=torch.float32),
            x.new_empty(heads, blocks if means else 0, TILE),
        )
        _round[heads, ceil_div(blocks, BLOCKS_PER_PROGRAM)](
            x,
            table,
            out.values,
            out.scales,
            out.means if means else None,
            tokens,
            heads,
            x.stride(0),
            FACTOR=factor / math.sqrt(TILE),
            PER_TOKEN=per_token,
            BLOCKS=BLOCKS_PER_PROGRAM,
            num_stages=2,
        )
        return out

    return rounded(q, tables[:, 0], LOGIT_SCALE, True), rounded(k, tables[:, 1], 1.0, False)
