"""Runs a window's tiles in batches, while the host cuts and blends them one by one.

Geometry and blending change the picture, so they stay the host's. Its code runs twice: first
to collect the tiles that it asks for, given pictures with no channels, then for the result.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..geometry import ceil_div


class TileBatches:
    """`scale` is the size of `run`'s result over its input's: in frames, rows and columns."""

    def __init__(self, run: Callable[[Tensor], Tensor], scale: Sequence[float], batch: Callable[[], int]) -> None:
        self._run, self._scale, self._batch = run, scale, batch
        self._asked: deque[Tensor] = deque()
        self._pictures: Iterator[Tensor] | None = None

    @classmethod
    def of_decoder(cls, decoder: Any, batch: Callable[[], int]) -> TileBatches:
        return cls(decoder.forward, (decoder.patch_size_t, decoder.patch_size, decoder.patch_size), batch)

    def window(self, host_window: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        try:
            host_window(*args, **kwargs)
            self._pictures = self._results()
            return host_window(*args, **kwargs)
        finally:
            self._asked, self._pictures = deque(), None

    def tile(self, tiles: Tensor) -> Tensor:
        """Stands in for `run`."""
        if self._pictures is None:
            self._asked.extend(tiles)
            size = (int(side * scale) for side, scale in zip(tiles.shape[2:], self._scale, strict=True))
            return tiles.new_empty(len(tiles), 0, *size)
        return torch.stack([next(self._pictures) for _ in tiles])

    def _results(self) -> Iterator[Tensor]:
        for batches_left in range(ceil_div(len(self._asked), self._batch()), 0, -1):
            size = ceil_div(len(self._asked), batches_left)
            pictures = deque(self._run(torch.stack([self._asked.popleft() for _ in range(size)])))
            while pictures:  # so that the last one takes the batch with it
                yield pictures.popleft()
