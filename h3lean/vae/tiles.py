"""Decodes a window's tiles in batches, while the host cuts and blends them one by one.

Geometry and blending change the picture, so they stay the host's. Its code runs twice: first
to collect the tiles that it asks for, given pictures with no channels, then for the result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..geometry import ceil_div
from .recovery import Needs

# Both hosts' defaults. They serve the estimate alone.
TILE_PIXELS, OVERLAP_PIXELS, WINDOW_LATENTS = 256, 64, 7
WINDOW_FRAMES, FINISHED_FRAMES = 28, 17


def window_needs(height: int, width: int, itemsize: int, token_bytes: int) -> Needs:
    """A window's canvas, two runs of finished frames in float32, and a batch of tiles."""
    rows, columns = (max(1, ceil_div(side - OVERLAP_PIXELS, TILE_PIXELS - OVERLAP_PIXELS)) for side in (height, width))
    tokens = WINDOW_LATENTS * min(height, TILE_PIXELS) * min(width, TILE_PIXELS) // 16**2
    pixel_bytes = 3 * (WINDOW_FRAMES * itemsize + 2 * FINISHED_FRAMES * 4)
    return Needs(height * width * pixel_bytes, tokens * token_bytes, rows * columns)


class TileBatches:
    def __init__(self, decoder: Any, batch: Callable[[], int]) -> None:
        self._decode, self._batch = decoder.forward, batch
        self._scale = decoder.patch_size_t, decoder.patch_size, decoder.patch_size
        self._asked: list[Tensor] = []
        self._pictures: Iterator[Tensor] | None = None

    def window(self, host_window: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        try:
            host_window(*args, **kwargs)
            self._pictures = self._decoded(torch.cat(self._asked))
            return host_window(*args, **kwargs)
        finally:
            self._asked, self._pictures = [], None

    def tile(self, latent: Tensor) -> Tensor:
        """Stands in for the decoder."""
        if self._pictures is None:
            self._asked.append(latent)
            size = (side * scale for side, scale in zip(latent.shape[2:], self._scale, strict=True))
            return latent.new_empty(len(latent), 0, *size)
        return torch.stack([next(self._pictures) for _ in latent])

    def _decoded(self, tiles: Tensor) -> Iterator[Tensor]:
        for batch in tiles.tensor_split(ceil_div(len(tiles), self._batch())):
            yield from self._decode(batch)
