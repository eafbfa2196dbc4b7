"""A host block's norm modules and AdaLN tables, turned into kernel operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.operands import Gate, Norm, Rotary, TokenRows


@dataclass(frozen=True)
class Modulation:
    """What surrounds a sublayer: the norm before it and the gate after it."""

    norm: Norm | None
    gate: Gate

    @classmethod
    def neutral(cls, x: Tensor) -> Modulation:
        return cls(None, Gate(x.new_ones(1, x.shape[1]), TokenRows.from_runs([(0, len(x), 0)], x)))

    def __getitem__(self, span: slice) -> Modulation:
        return Modulation(self.norm_at(span), self.gate[span])

    def norm_at(self, span: slice) -> Norm | None:
        return self.norm[span] if self.norm else None


def modulations(block: Any, temb: Tensor, rows: TokenRows, residual: Tensor, dtype: torch.dtype) -> list[Modulation]:
    """Those of the attention and of the MLP. `dtype` is one that the norm modules take."""
    norms, tables = (block.norm1, block.norm2), torch.stack(block.adaln_proj(temb)).float()
    for norm, scale in zip(norms, tables[1::3].add_(1).unbind(), strict=True):
        scale.mul_(norm_weight(norm, residual.device, dtype))
    each = tables.to(residual.dtype).unbind()
    return [
        Modulation(Norm(gain, shift, norm.eps, rows), Gate(gate, rows))
        for norm, (shift, gain, gate) in zip(norms, (each[:3], each[3:]), strict=True)
    ]


def rotary(norms: Sequence[Any], matrices: Tensor, dtype: torch.dtype) -> Rotary:
    """From the norm modules of Q and K."""
    return Rotary(torch.stack([norm_weight(norm, matrices.device, dtype) for norm in norms]), norms[0].eps, matrices)


def norm_weight(norm: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    weight = norm.weight
    # Under a hook, a norm may hold a placeholder until it is called.
    patched = "forward" in vars(norm) or norm._forward_pre_hooks or getattr(norm, "weight_function", None)
    if type(weight) is torch.nn.Parameter and weight.device == device and not patched:
        return weight if weight.dtype == dtype else weight.to(dtype)
    # Read by normalising a constant, so that the host applies its LoRAs and offloading.
    return norm(torch.full((1, *norm.normalized_shape), 1024.0, device=device, dtype=dtype))[0]
