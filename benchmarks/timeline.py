"""Records what the real schedule does on one card, and replays that on several with a given link.

A timeline is a list of entries, each for one lane, which is a share's `work`, `outgoing` or `incoming` queue:
`("work", lane, ms)`, `("mark", lane, name)`, `("wait", lane, name)` and `("copy", source, target, bytes)`.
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

from h3lean.parallel.local import STAGING_BYTES, Copies, Lane, LocalTransport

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
    """When each mark is reached. A card sends one copy at a time and receives one at a time."""
    clocks: dict[Any, float] = collections.defaultdict(float)
    marks = {}
    for kind, lane, *rest in timeline:
        if kind == "work":
            clocks[lane] += rest[0]
        elif kind == "mark":
            marks[rest[0]] = clocks[lane]
        elif kind == "wait":
            clocks[lane] = max(clocks[lane], marks[rest[0]])
        else:
            outgoing, incoming, size = (lane, "outgoing"), (rest[0], "incoming"), rest[1]
            lag = link.milliseconds(min(size, STAGING_BYTES)) if link.staged else 0
            clocks[outgoing] = max(clocks[outgoing], clocks[incoming] - lag) + link.milliseconds(size)
            clocks[incoming] = clocks[outgoing] + lag
    return marks


class Recorder:
    """All shares take turns on one stream, so that each piece of work has the whole card, and is timed by events."""

    def __init__(self) -> None:
        self._entries: Timeline = []
        self._lanes: list[Any] = [MAIN]
        self._names = itertools.count(1)
        self._last = self._now()

    def transport(self, devices: list[torch.device]) -> LocalTransport:
        transport = LocalTransport(devices, lambda *_: True)
        for share, card in enumerate(transport.cards):
            card.work, card.outgoing, card.incoming = (
                _RecordedLane(self, (share, name)) for name in ("work", "outgoing", "incoming")
            )
            card.copy_directly = functools.partial(self._copy, card)
        return transport

    def note(self, kind: str, lane: Any, name: Any = None) -> Any:
        if lane == self._lanes[-1]:
            self._end_work()
        self._entries.append((kind, lane, name or next(self._names)))
        return self._entries[-1][2]

    @contextmanager
    def on(self, lane: Any) -> Iterator[None]:
        self._end_work()
        self._lanes.append(lane)
        yield
        self._end_work()
        self._lanes.pop()

    def timeline(self) -> Timeline:
        torch.cuda.synchronize()
        return [("work", e[1], e[2].elapsed_time(e[3])) if e[0] == "work" else e for e in self._entries]

    def _copy(self, source: Any, target: Any, copies: Copies) -> Any:
        with self.on(None):
            for sent, received in copies:
                received.copy_(sent)
                self._entries.append(("copy", source.work.name[0], target.work.name[0], len(sent)))
        return target.incoming.mark()

    def _end_work(self) -> None:
        self._entries.append(("work", self._lanes[-1], self._last, now := self._now()))
        self._last = now

    def _now(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class _RecordedLane(Lane):
    def __init__(self, recorder: Recorder, name: tuple[int, str]) -> None:
        self.recorder, self.name = recorder, name

    def active(self) -> Any:
        return self.recorder.on(self.name)

    def mark(self) -> Any:
        return self.recorder.note("mark", self.name)

    def wait(self, mark: Any) -> None:
        self.recorder.note("wait", self.name, mark)

    def drain(self) -> None:
        """The one stream is in order already."""
