"""What the schedule knows about an attention kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..geometry import TILE


@dataclass(frozen=True)
class Attention:
    """`run` takes Q, K and V as `[tokens, heads, head_dim]` views and returns `[tokens, heads * head_dim]`.

    It may overwrite its inputs, and runs on whichever card holds them.
    """

    name: str
    run: Callable[[Tensor, Tensor, Tensor], Tensor]
    scratch: float = 3.0  # what a call allocates, result included, in sizes of Q; the default covers Sage
    foreign: bool = False  # another pack's code, which may expect one call for each block
    query_tile: int = TILE  # queries that one processor takes at a time
    density: float = 1.0  # the share of keys that a query attends


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1).flatten(1)
