"""What ComfyUI's pruned files have in place of the time embedder: a table, which AdaLN reads with no SiLU."""

from __future__ import annotations

from typing import Any

import torch
from diffusers.models.transformers import transformer_minimax_h3 as h3
from torch import Tensor, nn


def prune_(model: Any, rows: int, dtype: torch.dtype) -> None:
    """For a transformer with no weights yet, whose blocks will compute in `dtype`."""
    hidden, width = model.config.hidden_size, model.config.time_embed_dim
    model.time_proj, model.time_embedder = nn.Identity(), TimeTable(rows, width)
    model.norm_out = PrunedNormOut(hidden, width, model.config.final_norm_eps)
    for block in model.transformer_blocks:
        block.adaln_proj = PrunedModulation(width, hidden, dtype)
    model._keep_in_fp32_modules = [*model._keep_in_fp32_modules, "adaln_proj", "norm_out.linear"]


class TimeTable(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(rows, width))

    def forward(self, timestep: Tensor) -> Tensor:
        place = timestep.clamp(0, 1) * (len(self.table) - 1)
        below = place.long().clamp(max=len(self.table) - 2)
        return torch.lerp(self.table[below], self.table[below + 1], (place - below)[:, None])


class PrunedModulation(h3.MiniMaxH3AdaLayerNormModulation):
    def __init__(self, width: int, hidden: int, dtype: torch.dtype) -> None:
        super().__init__(width, hidden)
        self.result_dtype = dtype

    def forward(self, temb: Tensor) -> tuple[Tensor, ...]:
        return self.linear(temb).to(self.result_dtype).view(-1, 6 * self.hidden_size).chunk(6, dim=-1)


class PrunedNormOut(h3.MiniMaxH3AdaLayerNormOut):
    def forward(self, hidden_states: Tensor, temb: Tensor, timestep_indices: Tensor) -> Tensor:
        shift, scale = self.linear(temb).chunk(2, dim=-1)
        return (self.norm(hidden_states) * (1 + scale)[timestep_indices]).add_(shift[timestep_indices])
