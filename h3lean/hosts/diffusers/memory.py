"""Plain torch as the engine's host. It owns no weights, so it can only release its cache."""

from __future__ import annotations

import torch

from ...memory import is_out_of_memory
from ...parallel.cards import free_bytes
from ...plan import Room
from ...units import MIB

# Left to libraries that allocate outside torch.
RESERVE = 256 * MIB


class TorchHost:
    def __init__(self, device: torch.device, incoming_bytes: int) -> None:
        """`incoming_bytes` are weights that offloading hooks will bring onto the device."""
        self.device, self.incoming_bytes = device, incoming_bytes

    def room(self) -> Room:
        return Room(free_bytes(self.device, self.incoming_bytes + RESERVE))

    def make_room(self, free_bytes: int) -> None:
        """Torch gives up its cached blocks by itself when an allocation needs them."""

    def is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_memory(error)

    def abandon_forward(self) -> None:
        torch.cuda.empty_cache()

    def check_interrupt(self) -> None:
        """Python raises KeyboardInterrupt by itself."""
