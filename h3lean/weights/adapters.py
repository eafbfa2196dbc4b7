"""LoRAs that a host leaves unmerged, as one low-rank term beside a layer's weight."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..geometry import ceil_div, padded_rank
from ..kernels.operands import Quantized
from ..kernels.portable.quantize import quantize_rows

RANK_STEP = 8  # tensor cores want rows of a multiple of 16 bytes


@dataclass(frozen=True)
class Lora:
    """Adds `scale * x @ down.T @ up.T` to a layer's outputs, from `first_output` on."""

    down: Tensor
    up: Tensor
    scale: float = 1.0
    first_output: int = 0


@dataclass(frozen=True)
class Adapter:
    """All of a layer's LoRAs side by side, with their scales in `up`."""

    down: Tensor
    up: Tensor

    @classmethod
    def of(
        cls, loras: Sequence[Lora], outputs: int, device: torch.device, dtype: torch.dtype, step: int = RANK_STEP
    ) -> Adapter | None:
        if not loras:
            return None
        rank, start, first = rank_of(loras, step), 0, loras[0]
        if len(loras) == 1 and first.up.shape == (outputs, rank):  # nothing to join or pad
            return cls(
                first.down.to(device, dtype).contiguous(), (first.up.to(device) * first.scale).to(dtype).contiguous()
            )
        down = torch.zeros(rank, first.down.shape[1], device=device, dtype=dtype)
        up = torch.zeros(outputs, rank, device=device, dtype=dtype)
        for lora in loras:
            ranks = slice(start, start := start + len(lora.down))
            down[ranks] = lora.down
            torch.mul(lora.up.to(device), lora.scale, out=up[lora.first_output :][: len(lora.up), ranks])
        return cls(down, up)

    def add_(self, out: Tensor, x: Tensor) -> Tensor:
        return out.addmm_(functional.linear(x, self.down), self.up.T)

    @functools.cached_property
    def rounded_down(self) -> Quantized:
        """As a ConvRot weight, for inputs that exist only in that form."""
        return quantize_rows(functional.pad(self.down, (0, 0, 0, padded_rank(len(self.down)) - len(self.down))))


def rank_of(loras: Sequence[Lora], step: int = RANK_STEP) -> int:
    return ceil_div(sum(len(lora.down) for lora in loras), step) * step
