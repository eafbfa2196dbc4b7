"""How many tiles a decode takes at a time: as many as keep its peak within the host's own.

A block's memory is counted in residuals of one tile.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..geometry import WINDOW_LATENTS, ceil_div
from .recovery import Needs

# Both hosts' defaults. The hosts cut the tiles: here they serve estimates and the choice of code.
TILE_PIXELS, OVERLAP_PIXELS = 256, 64
WINDOW_FRAMES, FINISHED_FRAMES, SHARED_FRAMES = 28, 17, 5

# A block's peak for each tile, by the code that runs it.
PEAKS = {"fused": 7, "library": 7, "host": 17}

# Hopper's products run in waves, which seven tiles fill and fewer do not. The fused MLP
# takes four waves of tokens at a time, and so seven tiles need no more memory than five.
FULL_BATCH, COSTS_AS_MUCH, FUSED_MLP_TOKENS = 7, 5, 8448


@dataclass(frozen=True)
class Allowance:
    """What the host's own decode holds, and ours does not while it runs a block."""

    peak: float = PEAKS["host"]  # in a block
    frames: int = 0  # left over from earlier windows
    joining_frames: int = 0  # while it joins a window's tiles, and so runs no block
    residual_surcharge: int = 0  # what a float32 residual adds to our peak for each tile


UNLIMITED = Allowance(math.inf)


def mlp_chunk(tiles: int, tile_tokens: int, fused: bool) -> int:
    """The libraries' MLP takes twice the attention's memory, so it gets a third of a batch at a time."""
    return FUSED_MLP_TOKENS if fused else max(tile_tokens, ceil_div(tiles * tile_tokens, 3))


def window_needs(height: int, width: int, itemsize: int, channels: int, code: str, allowance: Allowance) -> Needs:
    """A window's canvas, a run of frames both blended and in float32, and a batch of tiles."""
    rows, columns = (max(1, ceil_div(side - OVERLAP_PIXELS, TILE_PIXELS - OVERLAP_PIXELS)) for side in (height, width))
    residual = channels * WINDOW_LATENTS * min(height, TILE_PIXELS) * min(width, TILE_PIXELS) // 16**2
    frame, peak = 3 * height * width, PEAKS[code] + allowance.residual_surcharge
    allowed = max(allowance.peak * residual, allowance.joining_frames * frame) + allowance.frames * frame
    batch = int(min(allowed / (peak * residual), rows * columns))
    if code == "fused" and COSTS_AS_MUCH <= batch < FULL_BATCH:
        batch = FULL_BATCH
    fixed = frame * ((WINDOW_FRAMES + FINISHED_FRAMES + SHARED_FRAMES) * itemsize + FINISHED_FRAMES * 4)
    return Needs(fixed, peak * residual * itemsize, rows * columns, batch)
