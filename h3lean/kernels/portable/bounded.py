"""Attention for the VAE's short sequences, whose logits are bounded.

Its Q and K are RMS-normed with no gain, so with 64 channels a logit lies within 8 of
zero. Every weight then fits float16 as it is, and the softmax needs no maximum.
"""

from __future__ import annotations

import math

from torch import Tensor

from ...geometry import VAE_HEAD_DIM, ceil_div
from ..contracts import HALVES, require
from ..language import jit, tl

# Folded into Q by its norm, so that a product with K is a power of two.
QUERY_GAIN = math.log2(math.e) / math.sqrt(VAE_HEAD_DIM)

# Small tiles let four programs share an SM, so one's exponentials hide behind another's products.
BLOCK = 64


@jit
def _attend(q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, tokens: int, BLOCK: tl.constexpr) -> None:
    first, head, tile = tl.program_id(0) * BLOCK, tl.program_id(1), tl.program_id(2)
    queries = q.load([tile, head, first, 0]).reshape(BLOCK, 64)
    total, sums = tl.zeros([BLOCK, 64], tl.float32), tl.zeros([BLOCK, 4, 2], tl.float32)
    for key in tl.range(0, tokens, BLOCK):
        weights = tl.exp2(tl.dot(queries, k.load([tile, head, key, 0]).reshape(BLOCK, 64).T))
        sums += tl.sum(weights.reshape(BLOCK, BLOCK // 8, 4, 2), 1)  # within each thread's registers
        total = tl.dot(weights.to(queries.dtype), v.load([tile, head, key, 0]).reshape(BLOCK, 64), total)
    # Keys past the end read as zeros: each added nothing to the total, and 1 to the sum.
    mass = tl.sum(tl.sum(sums, 2), 1) - (tl.cdiv(tokens, BLOCK) * BLOCK - tokens)
    result = total * (1.0 / mass)[:, None]
    result = tl.where(result == result, tl.clamp(result, -65504.0, 65504.0), 0.0)  # as ComfyUI's nan_to_num
    rows = (first + tl.arange(0, BLOCK))[:, None]
    starts = ((tile.to(tl.int64) * tokens + rows) * tl.num_programs(1) + head) * 64
    tl.store(out + starts + tl.arange(0, 64)[None, :], result, rows < tokens)


def bounded_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From `[tiles, tokens, heads, 64]` views, with `QUERY_GAIN` in Q."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    tiles, tokens, heads, _ = q.shape
    alike = all((each.shape, each.dtype, each.stride(3)) == (q.shape, q.dtype, 1) for each in (q, k, v))
    require(alike and q.shape[3] == VAE_HEAD_DIM and q.dtype in HALVES, "Q, K and V alike, in 16-bit heads of 64")
    out = q.new_empty(tiles, tokens, heads * VAE_HEAD_DIM)
    operands = (TensorDescriptor.from_tensor(each.transpose(1, 2), [1, 1, BLOCK, VAE_HEAD_DIM]) for each in (q, k, v))
    _attend[ceil_div(tokens, BLOCK), heads, tiles](*operands, out, tokens, BLOCK=BLOCK, num_warps=4, num_stages=3)
    return out


def bounded_attention_torch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (each.transpose(1, 2).double() for each in (q, k, v))
    return ((q @ k.mT * math.log(2)).softmax(3) @ v).transpose(1, 2).flatten(2).nan_to_num()
