"""Video Sparse Attention (Zhang et al., 2025), as FastH3 was trained with it.

The video is cut into cubes of 4 x 4 x 4 tokens, and all that comes before it into tiles of 64. The fine branch
attends from a cube to the prefix, its two neighbours and the best other cubes. The coarse branch attends from
every tile's mean to all the means, and joins the result through a learned gate.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ..geometry import CUBE_SIDE, KEY_BLOCK, Layout
from ..kernels.portable import cubes as kernels
from ..kernels.portable.cubes import Cubes
from .sparse import sol_attn


def make_cubes(layout: Layout, density: float, device: torch.device) -> Cubes:
    """Padding is -1 until each tile's live tokens have moved to its front."""
    *prefix, video = (torch.arange(start, stop, dtype=torch.int32) for start, stop, _ in layout.segments)
    tiles = [functional.pad(each, (0, -len(each) % KEY_BLOCK), value=-1) for each in prefix]
    padding = [amount for side in reversed(layout.grid) for amount in (0, -side % CUBE_SIDE)]
    grid = functional.pad(video.view(layout.grid), padding, value=-1)
    for axis in range(3):
        grid = grid.unfold(axis, CUBE_SIDE, CUBE_SIDE)
    table = torch.cat([*tiles, grid.flatten()]).view(-1, KEY_BLOCK)
    table = table.gather(1, (table < 0).byte().argsort(dim=1, stable=True))
    live = table >= 0
    slots = live.flatten().nonzero()[table[live].argsort(), 0]
    tables = table.where(live, table[:, :1]).flatten(), live.sum(1), slots
    sources, lengths, slots = (each.int().to(device) for each in tables)
    prefix_tiles, cubes = layout.tiles
    return Cubes(sources, lengths, slots, prefix_tiles, kept_cubes(cubes, density))


def kept_cubes(cubes: int, density: float) -> int:
    return min(cubes - 1, max(1, round(density * cubes)))


def kitchen_vsa(
    cubes: Cubes,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None = None,
    *,
    dtype: torch.dtype,
    triton: bool,
) -> Tensor:
    """The coarse branch is ours, which spares the gate a copy and Kitchen two tables of all tiles by all tiles."""
    gather, attend_coarsely, scatter = kernels.TRITON if triton else kernels.TORCH
    (q, q_means), (k, k_means), (v, v_means) = (gather(each, cubes, zeros=True) for each in (q, k, v))
    ratio = cubes.kept / (len(cubes.lengths) - cubes.prefix)  # always below 1, as Kitchen wants it
    prefix, result_dtype = [0, cubes.prefix], q.dtype
    fine = sol_attn(
        dtype, q, k, v, topk_ratio=ratio, tail=False, block_len=cubes.lengths, sink_blocks=prefix, sink_q=prefix
    )
    del q, k, v
    return scatter(fine, cubes, gate, attend_coarsely(q_means, k_means, v_means, None)).to(result_dtype)
