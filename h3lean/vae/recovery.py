"""Makes room for a VAE's or the text encoder's work, and repeats a piece of it with less if memory still runs out."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import DoesNotFitError
from ..plan import Room
from ..sampling.retry import EVERYTHING, Host, Result, retrying
from ..units import GIB

logger = logging.getLogger("h3lean")

# More tiles at a time than fit in this gain nothing, even where weights stream or cards share them.
BATCH_BYTES = GIB


@dataclass(frozen=True)
class Needs:
    """Working memory, beyond the weights."""

    fixed_bytes: int
    tile_bytes: int = 1
    tiles: int = 1  # of one window
    usual_batch: int = 1

    def batch(self, room: Room) -> int:
        spare, wanted = room.free_bytes - room.weight_bytes - self.fixed_bytes, self.usual_batch
        if spare < self.tile_bytes:  # the weights must stream, and a larger batch streams them less often
            spare, wanted = room.free_bytes // 3 - self.fixed_bytes, self.tiles
        return max(1, min(self.tiles, wanted, min(spare, BATCH_BYTES) // self.tile_bytes))


class Recovery:
    def __init__(self, host: Host, needs: Needs, activity: str) -> None:
        self.host, self.activity = host, activity
        self._tiled = needs.tiles > 1
        self.batch = needs.batch(host.room()) if self._tiled else 1
        self.wanted = needs.fixed_bytes + self.batch * needs.tile_bytes
        self._failures = 0

    def guard(self, function: Callable[..., Result], making_room: bool = False) -> Callable[..., Result]:
        """`function` must leave its arguments as they were."""
        return functools.partial(self._run, function, making_room)

    def _run(self, function: Callable[..., Result], making_room: bool, *args: Any, **kwargs: Any) -> Result:
        attempt = functools.partial(function, *args, **kwargs)
        try:
            return retrying(self.host, attempt, self._give_way, self.wanted if making_room else 0)
        except Exception as error:
            if not self.host.is_out_of_memory(error):
                raise
            cause = str(error).partition("\n")[0]
        self.host.abandon_forward()
        tiles = " and one tile at a time" * self._tiled
        raise DoesNotFitError(
            f"{self.activity} ran out of memory, even with all weights evicted{tiles}. "
            f"Close other programs that use the GPU. ({cause})"
        )

    def _give_way(self) -> int:
        """Eviction comes first, since another batch size may round differently on library kernels."""
        if self._failures and self.batch == 1:
            self.wanted, remedy = EVERYTHING, "streaming all weights"
        else:
            self.batch //= 2 if self._failures else 1
            self.wanted += GIB
            remedy = "evicting weights" + f", with tiles in batches of {self.batch}" * self._tiled
        self._failures += 1
        logger.warning("h3lean: %s ran out of memory; going on after %s", self.activity.lower(), remedy)
        return self.wanted
