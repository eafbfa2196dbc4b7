"""One shard in each process of `torch.distributed`. Every process has the model and gets the whole result."""

from __future__ import annotations

import contextlib
import dataclasses
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, distributed

from ..errors import UnsupportedError
from ..plan import Room, Workload
from ..settings import Settings
from .costs import Capacity
from .probe import link_speed, measure
from .transport import Wait, as_bytes


class RankTransport:
    def __init__(self, device: torch.device) -> None:
        if not (distributed.is_available() and distributed.is_initialized()):
            raise UnsupportedError(
                'devices="distributed" needs a process group: start the script with torchrun, '
                "and call torch.distributed.init_process_group() first."
            )
        self.device, self.home = device, distributed.get_rank()
        self.homes: Sequence[int] = range(distributed.get_world_size())
        self.devices = {self.home: device}
        self._posted: list[distributed.P2POp] = []

    def turn(self, shard: int) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def send(self, shard: int, peer: int, tensors: Sequence[Tensor]) -> None:
        self._posted += [distributed.P2POp(distributed.isend, as_bytes(tensor), peer) for tensor in tensors]

    def receive(self, shard: int, peer: int, tensors: Sequence[Tensor]) -> None:
        self._posted += [distributed.P2POp(distributed.irecv, as_bytes(tensor), peer) for tensor in tensors]

    def start(self) -> Wait:
        posted, self._posted = self._posted, []
        running = distributed.batch_isend_irecv(posted) if posted else []

        def wait() -> None:
            while running:
                running.pop().wait()
            posted.clear()

        return wait

    def require_same(self, residual: Tensor) -> None:
        samples = self.from_every_rank(residual[:, :16].float())
        # Unlike cards may round the embedding differently.
        if ((samples - samples[0]).norm(dim=2) > 0.1 * samples[0].norm(dim=1)).any():
            raise UnsupportedError("The ranks got different inputs. Give each the same prompt, and the same seed.")

    def agree(self, decision: bool) -> bool:
        return bool(self.from_every_rank(torch.tensor([int(decision)], device=self.device)).all())

    def drain(self) -> None:
        """Transfers end with their peers, and torchrun ends all processes when one fails."""

    def from_every_rank(self, tensor: Tensor) -> Tensor:
        tensors = [torch.empty_like(tensor) for _ in self.homes]
        distributed.all_gather(tensors, tensor.contiguous())
        return torch.stack(tensors)

    def capacities(self, work: Workload, settings: Settings, room: Room) -> list[Capacity]:
        """The same list in every process, so that all arrive at the same split."""
        job = zlib.crc32(repr((dataclasses.replace(work, sm_count=0), settings)).encode())
        jobs = self.from_every_rank(torch.tensor([job], device=self.device))  # NCCL must start with a collective
        if (jobs != job).any():
            raise UnsupportedError(
                "The ranks differ in their clip, model, settings or kernels. "
                'If only some have Hopper cards, give all kernels="kitchen".'
            )
        ranks = len(self.homes)
        link = link_speed(self, [(rank, (rank + 1) % ranks) for rank in self.homes if ranks > 1])
        numbers = [*measure(self.device), link, room.free_bytes, room.weight_bytes]
        table = self.from_every_rank(torch.tensor(numbers, dtype=torch.float64, device=self.device)).tolist()
        return [
            Capacity(f"rank {rank}", speed, int(sm_count), link, Room(int(free), int(weights)), has_model=True)
            for rank, (speed, sm_count, link, free, weights) in enumerate(table)
        ]
