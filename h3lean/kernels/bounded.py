"""Attention for the VAE's short sequences, whose logits are bounded.

Its Q and K are RMS-normed with no gain, so with 64 channels a logit lies within 8 of
zero. Every weight then fits float16 as it is, and the softmax needs no maximum.
"""

from __future__ import annotations

import math

from torch import Tensor

from .language import jit, tl, triton

HEAD_DIM = 64
# Folded into Q by its norm, so that a product with K is a power of two.
QUERY_GAIN = math.log2(math.e) / math.sqrt(HEAD_DIM)

QUERIES, KEYS, LAST_KEYS = 128, 64, 16


@jit
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    tokens: int,
    token_stride: int,
    head_stride: int,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LAST_KEYS: tl.constexpr,
) -> None:
    head, first = tl.program_id(1), tl.program_id(2).to(tl.int64) * tokens
    channels = tl.arange(0, 64)[None, :]
    start = first * token_stride + head * head_stride
    rows = (tl.program_id(0) * QUERIES + tl.arange(0, QUERIES))[:, None]
    queries = tl.load(q + start + (rows * token_stride + channels), rows < tokens, 0.0)
    total, mass = tl.zeros([QUERIES, 64], tl.float32), tl.zeros([QUERIES, 4, 2], tl.float32)

    whole = tokens // KEYS * KEYS
    for key in tl.range(0, whole, KEYS):
        places = (key + tl.arange(0, KEYS))[:, None] * token_stride + channels
        weights = tl.exp2(tl.dot(queries, tl.load(k + start + places).T))
        mass += tl.sum(weights.reshape(QUERIES, KEYS // 8, 4, 2), 1)  # within each thread's registers
        total = tl.dot(weights.to(queries.dtype), tl.load(v + start + places), total)
    sums = tl.sum(tl.sum(mass, 2), 1)
    # A tile has 7 x 256 + 5 tokens, so the ragged end takes small steps.
    for key in tl.range(whole, tokens, LAST_KEYS, num_stages=1):
        keys = key + tl.arange(0, LAST_KEYS)
        last, inside = keys[:, None] * token_stride + channels, keys[:, None] < tokens
        logits = tl.dot(queries, tl.load(k + start + last, inside, 0.0).T)
        last_weights = tl.where(keys[None, :] < tokens, tl.exp2(logits), 0.0)
        sums += tl.sum(last_weights, 1)
        total = tl.dot(last_weights.to(queries.dtype), tl.load(v + start + last, inside, 0.0), total)

    result = total * (1.0 / sums)[:, None]
    result = tl.where(result == result, tl.clamp(result, -65504.0, 65504.0), 0.0)  # as ComfyUI's nan_to_num
    tl.store(out + ((first + rows) * tl.num_programs(1) + head) * 64 + channels, result, rows < tokens)


def bounded_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From `[tiles, tokens, heads, 64]` views of one projection, with `QUERY_GAIN` in Q."""
    tiles, tokens, heads, _ = q.shape
    out = q.new_empty(tiles, tokens, heads * HEAD_DIM)
    _attend[triton.cdiv(tokens, QUERIES), heads, tiles](
        q, k, v, out, tokens, q.stride(1), q.stride(2), QUERIES, KEYS, LAST_KEYS, num_warps=WARPS, num_stages=STAGES
    )
    return out


WARPS, STAGES = 4, 3


def bounded_attention_torch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (each.transpose(1, 2).double() for each in (q, k, v))
    return ((q @ k.mT * math.log(2)).softmax(3) @ v).transpose(1, 2).flatten(2).nan_to_num()
