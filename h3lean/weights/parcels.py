"""Tensors that go to the card again on every step, in parcels that threads pack ahead of their turn.

torch's own `pin_memory` copies on all cores and waits for the slowest, so one busy core would hold up every block.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ..geometry import ceil_div

AHEAD = 2  # parcels, each with a thread
ALIGNMENT = 256


class Parcel:
    """Some tensors' bytes, one after another."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        sizes = (ceil_div(each.nbytes, ALIGNMENT) * ALIGNMENT for each in tensors)
        *self._starts, self.size = itertools.accumulate(sizes, initial=0)

    def pack_(self, packed: Tensor) -> Tensor:
        for start, each in zip(self._starts, self._tensors, strict=True):
            source = each.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            np.copyto(packed.numpy()[start : start + len(source)], source)
        return packed

    def unpacked(self, packed: Tensor) -> list[Tensor]:
        """As views."""
        return [
            packed[start : start + each.nbytes].view(each.dtype).view(each.shape)
            for start, each in zip(self._starts, self._tensors, strict=True)
        ]


class Packer:
    """Expects the parcels to be asked for in their order, round after round. Any other order only takes longer."""

    def __init__(self, parcels: Sequence[Parcel], pinned: bool) -> None:
        self._parcels, self._pinned = parcels, pinned
        self._threads = ThreadPoolExecutor(AHEAD, "h3lean")
        self._packing: dict[int, Future[Tensor]] = {}

    def packed(self, index: int) -> Tensor:
        due = dict.fromkeys((index + ahead) % len(self._parcels) for ahead in range(AHEAD + 1))
        self._packing = {each: self._packing.get(each) or self._start(self._parcels[each]) for each in due}
        return self._packing.pop(index).result()

    def _start(self, parcel: Parcel) -> Future[Tensor]:
        packed = torch.empty(parcel.size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        return self._threads.submit(parcel.pack_, packed)
