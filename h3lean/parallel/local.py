"""Shards in one process. One thread queues the work of all cards, and copies run on streams of their own."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..geometry import spans
from ..units import MIB
from .transport import Wait, as_bytes

STAGING_BYTES, STAGING_BUFFERS = 16 * MIB, 3

Copies = list[tuple[Tensor, Tensor]]
Posted = dict[tuple[int, int], list[tuple[Sequence[Tensor], Any]]]  # by source and target, each with an event


class Stream:
    """A queue of work: a CUDA stream, or the CPU, whose work is done by the time it is queued."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self.stream = stream

    def active(self) -> AbstractContextManager[Any]:
        """This makes the stream's card the current one too, which is where Triton launches."""
        return torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext()

    def record_event(self) -> Any:
        return self.stream and self.stream.record_event()

    def wait(self, event: Any) -> None:
        if event and self.stream:
            self.stream.wait_event(event)
        elif event:
            event.synchronize()

    def drain(self) -> None:
        if self.stream:
            self.stream.synchronize()


@functools.cache
def _streams(device: torch.device, _shard: int) -> list[torch.cuda.Stream]:
    """Kept, because torch reuses freed memory only on the stream that allocated it."""
    return [torch.cuda.Stream(device, priority) for priority in (0, -1, -1)]


@dataclass
class Staging:
    """Pinned host memory that copies pass through."""

    buffer: Tensor
    emptied: Any = None


class Card:
    def __init__(self, device: torch.device, shard: int) -> None:
        self.device = device
        streams: list[Any] = [*_streams(device, shard)] if device.type == "cuda" else [None] * 3
        if device.type == "cuda" and shard == 0:
            streams[0] = torch.cuda.current_stream(device)
        self.work, self.outgoing, self.incoming = map(Stream, streams)

    @functools.cached_property
    def staging(self) -> collections.deque[Staging]:
        buffers = (
            torch.empty(STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=torch.cuda.is_available())
            for _ in range(STAGING_BUFFERS)
        )
        return collections.deque(map(Staging, buffers))

    def copy_directly(self, target: Card, copies: Copies) -> Any:
        # Between two cards torch orders a copy with the current stream of both.
        with target.incoming.active(), self.outgoing.active():
            for sent, received in copies:
                received.copy_(sent, non_blocking=True)
        return self.outgoing.record_event()

    def copy_through_host(self, target: Card, copies: Copies) -> Any:
        """In pieces, so that one leaves this card while the one before it enters the other."""
        for sent, received in copies:
            for span in spans(len(sent), STAGING_BYTES):
                self.staging.rotate()
                staging = self.staging[0]
                piece = staging.buffer[: span.stop - span.start]
                self.outgoing.wait(staging.emptied)
                with self.outgoing.active():
                    piece.copy_(sent[span], non_blocking=True)
                target.incoming.wait(self.outgoing.record_event())
                with target.incoming.active():
                    received[span].copy_(piece, non_blocking=True)
                staging.emptied = target.incoming.record_event()
        return target.incoming.record_event()


class LocalTransport:
    home = 0
    homes: Sequence[int] = (0,)

    def __init__(
        self, devices: Sequence[torch.device], is_direct: Callable[[torch.device, torch.device], bool]
    ) -> None:
        self.devices, self._is_direct = dict(enumerate(devices)), is_direct
        self.cards = [Card(device, shard) for shard, device in enumerate(devices)]
        self._sent: Posted = collections.defaultdict(list)
        self._received: Posted = collections.defaultdict(list)

    def turn(self, shard: int) -> AbstractContextManager[Any]:
        return self.cards[shard].work.active()

    def send(self, shard: int, peer: int, tensors: Sequence[Tensor]) -> None:
        self._sent[shard, peer].append((tensors, self.cards[shard].work.record_event()))

    def receive(self, shard: int, peer: int, tensors: Sequence[Tensor]) -> None:
        # Work that is still queued may be using the memory that new tensors got.
        self._received[peer, shard].append((tensors, self.cards[shard].work.record_event()))

    def start(self) -> Wait:
        running = []
        # Each card sends to its next neighbour first, so that no two compete for one receiver.
        for pair in sorted(self._sent, key=lambda pair: (pair[1] - pair[0]) % len(self.cards)):
            source, target = (self.cards[shard] for shard in pair)
            copy = source.copy_directly if self._is_direct(source.device, target.device) else source.copy_through_host
            for (sent, written), (received, free) in zip(self._sent.pop(pair), self._received.pop(pair), strict=True):
                source.outgoing.wait(written)
                source.outgoing.wait(free)
                copies = list(zip(map(as_bytes, sent), map(as_bytes, received), strict=True))
                running.append((source, target, copy(target, copies), copies))

        def wait() -> None:
            while running:
                source, target, done, _ = running.pop()
                source.work.wait(done)
                target.work.wait(done)

        return wait

    def require_same(self, residual: Tensor) -> None:
        """There is one process."""

    def agree(self, decision: bool) -> bool:
        return decision

    def drain(self) -> None:
        for card in self.cards:
            for stream in (card.work, card.outgoing, card.incoming):
                stream.drain()
        self._sent.clear()
        self._received.clear()
