"""Decodes a window's tiles in batches, while the host cuts and blends them one by one.

Geometry and blending change the picture, so they stay the host's. Its code runs twice: first
to collect the tiles that it asks for, given pictures with no channels, then for the result.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..geometry import ceil_div


class TileBatches:
    def __init__(self, decoder: Any, batch: Callable[[], int]) -> None:
        self._decode, self._batch = decoder.forward, batch
        self._scale = decoder.patch_size_t, decoder.patch_size, decoder.patch_size
        self._asked: deque[Tensor] = deque()
        self._pictures: Iterator[Tensor] | None = None

    def window(self, host_window: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        try:
            host_window(*args, **kwargs)
            self._pictures = self._decoded()
            return host_window(*args, **kwargs)
        finally:
            self._asked, self._pictures = deque(), None

    def tile(self, latent: Tensor) -> Tensor:
        """Stands in for the decoder."""
        if self._pictures is None:
            self._asked.extend(latent)
            size = (side * scale for side, scale in zip(latent.shape[2:], self._scale, strict=True))
            return latent.new_empty(len(latent), 0, *size)
        return torch.stack([next(self._pictures) for _ in latent])

    def _decoded(self) -> Iterator[Tensor]:
        for batches_left in range(ceil_div(len(self._asked), self._batch()), 0, -1):
            size = ceil_div(len(self._asked), batches_left)
            pictures = deque(self._decode(torch.stack([self._asked.popleft() for _ in range(size)])))
            while pictures:  # so that the last one takes the batch with it
                yield pictures.popleft()
