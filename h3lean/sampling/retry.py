"""Evicting and trying again when memory runs out, for sampling and for the VAE."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, TypeVar

from ..plan import Room

Result = TypeVar("Result")

EVERYTHING = 2**62


class Host(Protocol):
    def room(self) -> Room: ...

    def make_room(self, free_bytes: int) -> None:
        """Evict weights until this much is free, or none are left."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def abandon_forward(self) -> None:
        """Release whatever a failed forward left pinned or cached."""

    def check_interrupt(self) -> None: ...


def retrying(host: Host, attempt: Callable[[], Result], give_way: Callable[[], int], wanted: int = 0) -> Result:
    """`give_way` makes the next attempt smaller, and returns the bytes to free for it. `EVERYTHING` makes it the last.

    `attempt` must start from its inputs each time. `wanted` bytes are freed before the first.
    """
    while True:
        try:
            if wanted:
                host.make_room(wanted)
            return attempt()
        except Exception as error:
            if wanted == EVERYTHING or not host.is_out_of_memory(error):
                raise
        # Outside the handler, so that the traceback no longer holds the failed attempt's tensors.
        host.abandon_forward()
        wanted = give_way()
