"""A batch of tiles spread over several cards. The others keep the decoder's blocks until the decode ends."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..parallel import cards
from ..parallel.local import LocalTransport
from ..parallel.probe import H100_OPERATIONS, is_direct, link_between, measure
from ..parallel.split import deal
from ..parallel.transport import copy_to, deliver, gather, holding, nonempty_spans
from ..units import GIB
from ..weights.formats import Access
from ..weights.layers import Layer
from .block import BlockRunner, why_not_fused
from .recovery import BATCH_BYTES

logger = logging.getLogger("h3lean")

# A block's weights, in squares of its width.
BLOCK_WEIGHTS = 16

# Windows and tiles overlap, so the decoder sees each latent about this often.
REPEATS = 2.5


def choose_cards(devices: str, runners: Sequence[BlockRunner], latent_shape: Sequence[int]) -> list[torch.device]:
    """A card that cannot help is left out even if it was named, since an error here would cost the sample."""
    platform, blocks = runners[0].platform, [runner.block for runner in runners]
    layers, attention = [layer for block in blocks for layer in block.layers], blocks[0].attention
    itemsize = 1 if all(layer.access is Access.CONVROT for layer in layers) else platform.dtype.itemsize
    needed = len(blocks) * BLOCK_WEIGHTS * (attention.heads * attention.head_dim) ** 2 * itemsize + BATCH_BYTES

    def why_not(device: torch.device) -> str | None:
        if any(layer.access is Access.OPAQUE for layer in layers):
            return "cannot take layers that run through the host's own code"
        if cards.free_bytes(device) < needed:
            return f"has less than {needed / GIB:.1f} GiB free"
        reason = runners[0].fused and why_not_fused(blocks, dataclasses.replace(platform, device=device))
        return f"cannot run the Hopper kernels, as {reason}" if reason else platform.why_not_alike(device)

    (main, *others), faults = cards.usable(devices, platform.device, why_not)
    chosen, tokens = [main], REPEATS * latent_shape[0] * math.prod(latent_shape[2:])
    for device in others:
        # For each weight: the time that this card would save, against the time to send it.
        before, after = (sum(measure(each)[0] for each in team) for team in (chosen, [*chosen, device]))
        saved = 2 * tokens / H100_OPERATIONS * (1 / before - 1 / after)
        if devices == "auto" and saved < platform.dtype.itemsize / link_between(main, device):
            faults.append(f"{device} would not speed up so short a decode")
        else:
            chosen.append(device)
    for fault in faults:
        logger.warning("h3lean: %s", fault)
    return chosen


class ShardedBlocks:
    """Runs `runners`, which must be called in order with nothing reading the tiles in between."""

    def __init__(self, runners: Sequence[BlockRunner], devices: Sequence[torch.device]) -> None:
        self._runners, self._speeds = runners, [measure(device)[0] for device in devices]
        self._transport = LocalTransport(devices, is_direct)
        self._copies: dict[tuple[BlockRunner, int], BlockRunner] = {}
        self._parts: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, runner: BlockRunner, tiles: Tensor, matrices: Tensor) -> Tensor:
        transport = self._transport
        if runner is self._runners[0]:
            self._spread(tiles, matrices.unflatten(0, tiles.shape[:2]))
        for shard in self._parts.keys() - {0}:
            if (runner, shard) not in self._copies:
                self._copies[runner, shard] = runner.copy(tiles, functools.partial(self._copy_to, shard))
        for shard, part in self._parts.items():
            with transport.turn(shard):
                self._copies.get((runner, shard), runner)(*part)
        if runner is self._runners[-1]:
            gather(transport, tiles, self._spans, {shard: part for shard, (part, _) in self._parts.items()})
            self._parts = {}
        return tiles

    def guard(self, window: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Any card may be the one that failed, so the first goes on alone."""
        try:
            return window(*args, **kwargs)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        self._transport.drain()
        self._copies, self._parts, self._speeds = {}, {}, self._speeds[:1]

    def _spread(self, tiles: Tensor, matrices: Tensor) -> None:
        allowed = [range(len(tiles) + 1)] * len(self._speeds)
        self._spans = nonempty_spans(deal(len(tiles), allowed, lambda shard, count: count / self._speeds[shard]) or ())
        self._parts = {
            shard: copy_to(self._transport, shard, (tiles[span], matrices[span].flatten(0, 1)))
            for shard, span in self._spans.items()
        }
        deliver(self._transport)

    def _copy_to(self, shard: int, value: Any) -> Any:
        """A streamed weight is gone once it is returned, so this waits for each copy."""
        if isinstance(value, Layer):
            with value.borrow() as weight:
                return holding(value, self._copy_to(shard, weight))
        copied = copy_to(self._transport, shard, value)
        deliver(self._transport)
        return copied
