"""Keeps each evaluation of the model on disk, and replays them when the same run comes again.

An entry is replayed only if its inputs, and those of all before it, have the same values as when it was made.
The sampler and every wrapper run as usual, and so rebuild their own state.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import CheckpointError
from ..store.runs import KeptRun
from ..store.values import Snapshot
from .retry import Result


@dataclass(frozen=True)
class Forward:
    """What an entry says about an evaluation of the blocks."""

    tokens: int
    plan: dict[str, Any]
    conditioning: int  # in their order of appearance
    skipped: bool  # by the step cache
    feeds_cache: bool  # later steps need what it left in the step cache


@dataclass(frozen=True)
class Entry:
    inputs: str
    doubted: bool
    forward: Forward | None


class Journal:
    def __init__(self, kept: KeptRun, limit: int, note: Callable[[str], None], introduce: Callable[[], None]) -> None:
        """`introduce` describes the run in its folder."""
        self.kept, self._limit, self._note = kept, limit, note
        self.doubted = False  # something unseen may have changed the model, so the first forward is computed again
        self.forwards = 0
        self._entries = self._read_all()
        self._regenerating = _regenerating(self._entries)
        self._position, self._keeps = 0, True
        self._has_steps = any(entry.forward for entry in self._entries)
        self._worker = ThreadPoolExecutor(1, "h3lean journal")
        self._later(introduce)

    def plan_for(self, tokens: int) -> dict[str, Any] | None:
        """The latest that the kept steps were made with."""
        forwards = (entry.forward for entry in reversed(self._entries))
        return next((each.plan for each in forwards if each and each.tokens == tokens), None)

    def evaluate(
        self,
        inputs: Any,
        compute: Callable[[], Result],
        device: torch.device,
        describe: Callable[[], Forward | None] = lambda: None,
    ) -> tuple[Result, Forward | None]:
        """The result, and the forward that was replayed for it, if one was."""
        index = self._position
        entry = self._entries[index] if index < len(self._entries) else None
        if not (entry or self._keeps):
            return compute(), None
        identity = self._worker.submit(Snapshot(inputs).digest)  # while the card computes
        stored = self.kept.read(index) if entry and entry.inputs == identity.result() else None
        if entry and stored and not self._must_compute(index):
            self._advance(entry.forward)
            return tree_map_only(Tensor, lambda each: each.to(device), stored[1]), entry.forward

        result = compute()
        forward = describe()
        if not (stored and Snapshot(stored[1]).digest() == Snapshot(result).digest()):
            if entry:
                self._note(f"the kept steps are not used from here on, as {self._why_not(stored is not None)}")
                del self._entries[index:]
            # Waiting for the digest is waiting for the previous write, so a slow disk piles nothing up in RAM.
            new = Entry(identity.result(), self.doubted, forward)
            copy = tree_map_only(Tensor, lambda each: each.to("cpu", copy=True), result)
            self._later(lambda: self._write(index, new, copy))
        self._advance(forward)
        return result, None

    def stop(self, why: str) -> None:
        """What is kept so far stays good."""
        if self._keeps:
            self._keeps = False
            self._note(f"no more steps are kept for a resume, as {why}")

    def close(self) -> None:
        self._worker.shutdown()
        if not self._has_steps:
            self.kept.remove()

    def _must_compute(self, index: int) -> bool:
        checks = not self.forwards and (self.doubted or any(entry.doubted for entry in self._entries))
        return checks or index in self._regenerating

    def _advance(self, forward: Forward | None) -> None:
        self._position += 1
        self.forwards += forward is not None

    def _why_not(self, same_inputs: bool) -> str:
        if same_inputs:
            return "a step that was computed again gave another result"
        return "the model gets other inputs than it did then, or runs on other kernels"

    def _write(self, index: int, entry: Entry, result: Any) -> None:
        self.kept.write(index, asdict(entry), result, self._limit)
        if entry.forward and not self._has_steps:  # a run that fails at once pushes no other out
            self._has_steps = True
            self.kept.drop_older()

    def _later(self, write: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                if self._keeps:
                    write()
            except (CheckpointError, OSError) as error:
                self.stop(str(error).rstrip("."))

        self._worker.submit(attempt)

    def _read_all(self) -> list[Entry]:
        """Each is checked now, because what has to be computed again depends on where the sound ones end."""
        entries = []
        for index in itertools.count():
            if not (found := self.kept.read(index)):
                break
            forward = found[0].pop("forward")
            entries.append(Entry(**found[0], forward=forward and Forward(**forward)))
        if self.kept.has(len(entries)):
            self._note("a kept step is damaged, so the run is computed from there")
        return entries


def _regenerating(entries: list[Entry]) -> set[int]:
    """The step cache is too large to keep. Each conditioning's last full forward, and those after it, fill it again."""
    tails: dict[int, list[int]] = {}
    for index, entry in enumerate(entries):
        if forward := entry.forward:
            earlier = tails.get(forward.conditioning, []) if forward.skipped else []
            tails[forward.conditioning] = [*earlier, index] if forward.feeds_cache else []
    return {index for tail in tails.values() for index in tail}
