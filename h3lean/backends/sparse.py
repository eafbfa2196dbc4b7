"""Block-sparse attention with text and audio protected: our patterns, and comfy-kitchen's kernel under them.

Protected queries attend every key and protected keys are attended by every query.
Both are rounded outwards to whole blocks, so a block that straddles a boundary is protected.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import comfy_kitchen
import torch
from torch import Tensor

from ..geometry import KEY_BLOCK, TILE, ceil_div
from ..kernels.portable.routing import NEIGHBOURS, Pattern
from ..kernels.portable.scores import key_blocks
from ..settings import Sparse

Spans = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class HostSparse:
    """The settings of the host's own sparse node."""

    method: str  # vsa, sla or sol-attn
    density: float  # 0 for sol-attn, whose threshold is tau
    tau: float
    extra_tokens: int
    sink_blocks: tuple[int, int]
    sink_queries: tuple[int, int]
    min_tokens: int
    dense_blocks: frozenset[int]
    sigmas: tuple[float, float]  # the lowest and the highest of its sparse steps

    def attend(self, dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        sinks = {"sink_blocks": list(self.sink_blocks), "sink_q": list(self.sink_queries)}
        out = sol_attn(dtype, q, k, v, tau=self.tau, topk_ratio=self.density, token_aug=self.extra_tokens, **sinks)
        return out.flatten(1).to(q.dtype)


def sol_attn(dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """Kitchen's kernel on `[tokens, heads, head_dim]`, in a `dtype` that it takes on this card."""
    return comfy_kitchen.sol_attn(*(each.to(dtype)[None] for each in (q, k, v)), **options)[0]


def _touched(protected: Spans, size: int) -> list[int]:
    return sorted(
        {block for start, stop in protected if stop > start for block in range(start // size, ceil_div(stop, size))}
    )


def make_pattern(sparse: Sparse, tokens: int, protected: Spans, device: torch.device) -> Pattern:
    blocks, dense = key_blocks(tokens), _touched(protected, TILE)
    forced = torch.zeros(blocks, dtype=torch.int8)
    forced[_touched(protected, KEY_BLOCK)] = 1
    forced = forced[:-2]
    always = int(forced.sum())
    kept = always + max(NEIGHBOURS, round(sparse.density * (blocks - always)))
    order = torch.tensor(dense + sorted(set(range(blocks // 2)) - set(dense)), dtype=torch.int32)
    kept = min(kept + kept % 2, len(forced))
    return Pattern(order.to(device), len(dense), forced.to(device), kept, pooled=sparse.method == "sol")


class KitchenSparse:
    """Kitchen protects one range of blocks, and references lie between the text and the audio.

    So the protected blocks trade places with others until they all come first. Attention does not depend on order.
    """

    def __init__(self, sparse: Sparse, tokens: int, protected: Spans, dtype: torch.dtype, device: torch.device) -> None:
        blocks, whole = _touched(protected, KEY_BLOCK), tokens // KEY_BLOCK
        # A ragged last block cannot move, so if it is protected, so is all before it.
        self.sinks = whole + 1 if whole in blocks else len(blocks)
        late = [block for block in blocks if block >= self.sinks]
        early = sorted(set(range(self.sinks)) - set(blocks))[: len(late)]
        self.here, self.there = (
            (torch.tensor(each, dtype=torch.long)[:, None] * KEY_BLOCK + torch.arange(KEY_BLOCK)).flatten().to(device)
            for each in (early + late, late + early)
        )
        self.sparse, self.dtype = sparse, dtype

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = sol_attn(
            self.dtype,
            *map(self._trade_, (q, k, v)),
            sink_blocks=[0, self.sinks],
            sink_q=[0, self.sinks],
            topk_ratio=self.sparse.density,
            tail=self.sparse.method == "sol",
        )
        return self._trade_(out).flatten(1).to(q.dtype)

    def _trade_(self, x: Tensor) -> Tensor:
        if len(self.here):
            x[self.here] = x[self.there]
        return x
