"""What the schedule asks of a backend, and of an attention kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from ..kernels.operands import Gate, Norm, Quantized, Rotary
from .costs import AttentionCosts

# Rows in the form that a backend's products read, and a borrowed layer of the kind that it was chosen for.
Prepared = Any
Borrowed = Any


class Backend(Protocol):
    """A block's operations on `[tokens, width]` rows. `select.py` chooses one for each sublayer."""

    dtype: torch.dtype  # that the products compute in
    always_compact: bool  # it holds the attention output as rotated INT8 under every plan

    def prepare(self, x: Tensor, norm: Norm | None) -> Prepared: ...

    def project_heads(
        self, x: Prepared, qkv: Borrowed, rotary: Rotary, out: Tensor | None, interleaved: bool = False, parts: int = 3
    ) -> Tensor:
        """`[tokens, parts * heads * head_dim]`, with Q and K normed and rotated. A fourth part is VSA's gate."""

    def compact_(self, out: Quantized, x: Tensor) -> None: ...

    def add_projection_(self, residual: Tensor, x: Prepared, linear: Borrowed, gate: Gate) -> None: ...

    def add_mlp_(
        self, residual: Tensor, x: Prepared, expand: Borrowed, contract: Borrowed, gate_first: bool, gate: Gate
    ) -> None: ...

    def expand(self, x: Prepared, linear: Borrowed, gate_first: bool) -> Tensor:
        """With `add_contraction_`, the MLP for a caller that holds one weight at a time."""

    def add_contraction_(
        self, residual: Tensor, x: Tensor, contract: Borrowed, gate_first: bool, gate: Gate
    ) -> None: ...


@dataclass(frozen=True)
class Attention:
    """`run` takes Q, K, V and, if its costs are `gated`, the gate as `[tokens, heads, head_dim]` views.

    It returns `[tokens, heads * head_dim]`, may overwrite its inputs, and runs on whichever card holds them.
    """

    name: str
    run: Callable[..., Tensor] = field(compare=False)
    costs: AttentionCosts = field(default_factory=AttentionCosts)
    foreign: bool = False  # another pack's code, which may expect one call for each block
    is_kitchen_int8: bool = False  # the host's call of it, for which ours can stand in


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1).flatten(1)
