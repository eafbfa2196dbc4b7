"""Qwen3-VL's blocks, with products in float16 around a float32 residual.

What comes out of a norm is bounded, and so are its projections. What goes back into the residual is not: a few
tokens reach far past float16's range. Those rows are divided by a power of two, and multiplied again in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backends.dense import BatchedAttention
from ..geometry import ceil_div, spans

Function = Callable[[Tensor], Tensor]

# Leaves a product 256 times as much room for its sums.
LOUDEST_INPUT = 256

# The values in a chunk's widest result: 2,048 tokens of the language model's MLP. It never depends
# on free memory, because products round differently at different sizes.
CHUNK_VALUES = 2048 * 25600

# Keys are repeated for the queries that share them, this many tokens of one head at a time.
REPEATED_KEYS = 32768


@dataclass(frozen=True)
class Projection:
    """`load` makes the weight ready, as floats. They last as long as the function that it returns."""

    load: Callable[[], Function]
    outputs: int
    has_bias: bool

    def for_chunks(self, chunks: Sequence[slice]) -> Function:
        """Loads once. For a single product, the weight is not held beside the others."""
        return self.load() if len(chunks) > 1 or self.has_bias else lambda x: self.load()(x)


@dataclass(frozen=True)
class Attention:
    norm: Function
    qkv: Sequence[Projection]  # three, or one with Q, K and V side by side
    out: Projection
    heads: tuple[int, int]  # of queries, and of keys
    head_norms: tuple[Function, Function] | None
    attend: BatchedAttention


@dataclass(frozen=True)
class Mlp:
    norm: Function
    expand: Projection
    activate: Function
    multiply: Projection | None
    contract: Projection


def add_attention_(
    x: Tensor, attention: Attention, cos: Tensor, sin: Tensor, dtype: torch.dtype, frames: Sequence[slice] = ()
) -> None:
    """`x` is `[tokens, width]`, and the angles `[tokens, 1, head_dim / 2]`. Given `frames`, each attends to itself."""
    chunks = _chunks(len(x), 2 * sum(each.outputs for each in attention.qkv))  # RoPE works in float32
    q, k, v = _heads(x, attention, cos, sin, dtype, chunks)
    for frame in frames or [slice(None)]:
        _attend_(q[frame], k[frame], v[frame], attention.attend)
    del k, v

    out = attention.out.for_chunks(chunks)
    for chunk in chunks:
        attended = q[chunk].flatten(1)
        scale = _scale_for(_peaks(attended))
        _add_scaled_(x[chunk], out, attended.div_(scale), scale, attention.out.has_bias)


def add_mlp_(target: Tensor, x: Tensor, mlp: Mlp, dtype: torch.dtype) -> None:
    """In a block, `target` is `x`."""
    chunks = _chunks(len(x), mlp.expand.outputs)
    expand, contract = mlp.expand.for_chunks(chunks), mlp.contract.for_chunks(chunks)
    multiply = mlp.multiply.for_chunks(chunks) if mlp.multiply else None
    for chunk in chunks:
        normed = mlp.norm(x[chunk]).to(dtype)
        hidden = mlp.activate(expand(normed))
        if multiply:
            factor = multiply(normed)
            scale = _scale_for(_peaks(hidden) * _peaks(factor))
            hidden.mul_(factor.div_(scale))
            del factor
        else:
            scale = _scale_for(_peaks(hidden))
            hidden.div_(scale)
        _add_scaled_(target[chunk], contract, hidden, scale, mlp.contract.has_bias)
        del hidden


def working_bytes(tokens: int, width: int, mlp_width: int, itemsize: int) -> int:
    """The residual, the vision tower's three features and the queries; the MLP's weights and a chunk of it."""
    chunks = _chunks(tokens, mlp_width)
    weights = (3 if len(chunks) > 1 else 1) * width
    return tokens * width * (4 + 5 * itemsize) + (weights + 3 * chunks[0].stop) * mlp_width * itemsize


def _chunks(tokens: int, width: int) -> list[slice]:
    return list(spans(tokens, ceil_div(tokens, ceil_div(tokens * width, CHUNK_VALUES))))


def _heads(
    x: Tensor, attention: Attention, cos: Tensor, sin: Tensor, dtype: torch.dtype, chunks: Sequence[slice]
) -> list[Tensor]:
    """Q, K and V, each `[tokens, heads, head_dim]`."""
    counts, head_dim = (*attention.heads, attention.heads[1]), 2 * cos.shape[2]
    q, k, v = (x.new_empty(len(x), count, head_dim, dtype=dtype) for count in counts)
    projections = [each.for_chunks(chunks) for each in attention.qkv]
    for chunk in chunks:
        normed = attention.norm(x[chunk]).to(dtype)
        parts: Sequence[Tensor] = [project(normed).unflatten(1, (-1, head_dim)) for project in projections]
        if len(parts) == 1:
            parts = parts[0].split(counts, 1)
        for index, rotated in enumerate((q, k)):
            part = attention.head_norms[index](parts[index].float()) if attention.head_norms else parts[index]
            _rotate(part, cos[chunk], sin[chunk], out=rotated[chunk])
        v[chunk] = parts[2]
    return [q, k, v]


def _attend_(q: Tensor, k: Tensor, v: Tensor, attend: BatchedAttention) -> None:
    """The result takes the queries' place."""
    sharing = q.shape[1] // k.shape[1]
    for group in spans(k.shape[1], max(1, REPEATED_KEYS // len(q)) if sharing > 1 else k.shape[1]):
        queries = q[:, group.start * sharing : group.stop * sharing]
        keys, values = (each[:, group, None].expand(-1, -1, sharing, -1).flatten(1, 2) for each in (k, v))
        queries.copy_(attend(*(each.transpose(0, 1)[None] for each in (queries, keys, values)))[0].transpose(0, 1))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, out: Tensor) -> None:
    (first, second), (first_out, second_out) = x.chunk(2, 2), out.chunk(2, 2)
    torch.addcmul(first * cos, second, sin, value=-1, out=first_out)
    torch.addcmul(second * cos, first, sin, out=second_out)


def _peaks(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, torch.inf, dim=1, keepdim=True).float()


def _scale_for(peaks: Tensor) -> Tensor:
    return peaks.div_(LOUDEST_INPUT).clamp_(min=1).log2_().ceil_().exp2_()


def _add_scaled_(target: Tensor, project: Function, rows: Tensor, scale: Tensor, has_bias: bool) -> None:
    """Adds the projection of `rows * scale`."""
    target.addcmul_(project(rows), scale)
    if has_bias:  # which must count once. With a LoRA, only the layer itself knows it.
        target.addcmul_(project(torch.zeros_like(rows[:1])), 1 - scale)
