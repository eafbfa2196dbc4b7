"""Records what the real schedule does on one card, and replays that on several with a given link.

A timeline is a list of entries, each for one stream, which is a shard's `work`, `outgoing` or `incoming` queue:
`("work", stream, ms)`, `("event", stream, name)`, `("wait", stream, name)` and `("copy", source, target, bytes)`.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from h3lean.parallel.local import STAGING_BYTES, Copies, LocalTransport, Stream

Timeline = list[tuple[Any, ...]]
MAIN = (0, "work")


@dataclass(frozen=True)
class Link:
    gigabytes: float  # a second, each way
    staged: bool = False  # the last piece enters the target only once it has left the source

    def milliseconds(self, size: int) -> float:
        return 0.01 + size / self.gigabytes / 1e6


LINKS = {"Through the host": Link(12, staged=True), "PCIe 4": Link(25), "PCIe 5": Link(50), "NVLink": Link(370)}


def replay(timeline: Timeline, link: Link) -> dict[Any, float]:
    """When each event is reached. A card sends one copy at a time and receives one at a time."""
    clocks: dict[Any, float] = collections.defaultdict(float)
    events = {}
    for kind, stream, *rest in timeline:
        if kind == "work":
            clocks[stream] += rest[0]
        elif kind == "event":
            events[rest[0]] = clocks[stream]
        elif kind == "wait":
            clocks[stream] = max(clocks[stream], events[rest[0]])
        else:
            outgoing, incoming, size = (stream, "outgoing"), (rest[0], "incoming"), rest[1]
            lag = link.milliseconds(min(size, STAGING_BYTES)) if link.staged else 0
            clocks[outgoing] = max(clocks[outgoing], clocks[incoming] - lag) + link.milliseconds(size)
            clocks[incoming] = clocks[outgoing] + lag
    return events


class Recorder:
    """All shards take turns on one stream, so that each piece of work has the whole card, and is timed by events."""

    def __init__(self) -> None:
        self._entries: Timeline = []
        self._streams: list[Any] = [MAIN]
        self._names = itertools.count(1)
        self._last = self._now()

    def transport(self, devices: list[torch.device]) -> LocalTransport:
        transport = LocalTransport(devices, lambda *_: True)
        for shard, card in enumerate(transport.cards):
            card.work, card.outgoing, card.incoming = (
                _RecordedStream(self, (shard, name)) for name in ("work", "outgoing", "incoming")
            )
            card.copy_directly = functools.partial(self._copy, card)
        return transport

    def note(self, kind: str, stream: Any, name: Any = None) -> Any:
        if stream == self._streams[-1]:
            self._end_work()
        self._entries.append((kind, stream, name or next(self._names)))
        return self._entries[-1][2]

    @contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        self._end_work()
        self._streams.append(stream)
        yield
        self._end_work()
        self._streams.pop()

    def timeline(self) -> Timeline:
        torch.cuda.synchronize()
        return [("work", e[1], e[2].elapsed_time(e[3])) if e[0] == "work" else e for e in self._entries]

    def _copy(self, source: Any, target: Any, copies: Copies) -> Any:
        with self.on(None):
            for sent, received in copies:
                received.copy_(sent)
                self._entries.append(("copy", source.work.name[0], target.work.name[0], len(sent)))
        return target.incoming.record_event()

    def _end_work(self) -> None:
        self._entries.append(("work", self._streams[-1], self._last, now := self._now()))
        self._last = now

    def _now(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class _RecordedStream(Stream):
    def __init__(self, recorder: Recorder, name: tuple[int, str]) -> None:
        self.recorder, self.name = recorder, name

    def active(self) -> Any:
        return self.recorder.on(self.name)

    def record_event(self) -> Any:
        return self.recorder.note("event", self.name)

    def wait(self, event: Any) -> None:
        self.recorder.note("wait", self.name, event)

    def drain(self) -> None:
        """The one stream is in order already."""
