"""Skips the later blocks on steps in which the first block's update barely changes, over all rows and over the audio.

A skipped step adds what those blocks added in the last full one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..geometry import Layout, ceil_div, spans
from ..plan import EDGE_CHUNK, PROBE_STRIDE
from .moment import Moment
from .schedule import Schedule

LEAST_STEPS = 10  # it harms models that were distilled to a few
MOST_SKIPS = 3  # in a row

PROBE_CHUNK = 2**21


@dataclass(frozen=True)
class State:
    """One conditioning's."""

    probe: Tensor | None = None  # a sample of the first block's update in the previous step, in system memory
    residual: Tensor | None = None  # what the later blocks added in the last full step
    skips: int = 0  # since then


def may_skip(threshold: float, changes: Sequence[float], skips: int, moment: Moment) -> bool:
    return moment.steps_from_an_end > 0 and skips < MOST_SKIPS and all(change < threshold for change in changes)


class StepCache:
    def __init__(self, threshold: float, note: Callable[[str], None]) -> None:
        self.threshold, self._note = threshold, note
        self.states: dict[Hashable, State] = {}

    def begin(self, conditioning: Hashable, moment: Moment, layout: Layout, schedule: Schedule) -> CachedForward | None:
        if moment.steps >= LEAST_STEPS:
            return CachedForward(self, (conditioning, layout), moment, layout, schedule)
        why = f"it harms runs of fewer than {LEAST_STEPS} steps" if moment.steps else "the sampler gave no sigmas"
        self._note(f"the step cache stays off, as {why}")
        return None

    def leave_the_card(self) -> None:
        for key, state in self.states.items():
            self.states[key] = replace(state, residual=None if state.residual is None else state.residual.cpu())


class CachedForward:
    """Its methods take the residual, `[..., tokens, hidden]`, in this order. A skip leaves `before_rest` out."""

    def __init__(self, cache: StepCache, key: Hashable, moment: Moment, layout: Layout, schedule: Schedule) -> None:
        self._cache, self._key, self._moment, self._layout, self._schedule = cache, key, moment, layout, schedule
        self._new, self._input = State(), torch.empty(0)
        self.skips = False

    def before_first(self, x: Tensor) -> None:
        self._input = _probe(x).clone()

    def after_first(self, x: Tensor) -> None:
        update, self._input = torch.sub(_probe(x), self._input, out=self._input), torch.empty(0)
        old = self._cache.states.get(self._key, State())
        if old.probe is not None and old.residual is not None and old.probe.shape == update.shape:
            parts = [slice(0, self._layout.tokens)], self._layout.spans("audio")
            changes = [_change(update, old.probe, rows, x.shape[-1]) for rows in parts if rows]
            self.skips = self._schedule.agree(may_skip(self._cache.threshold, changes, old.skips, self._moment))
        self._new = State(update.cpu(), old.residual, old.skips + 1) if self.skips else State(update.cpu())

    def before_rest(self, x: Tensor) -> None:
        """The old residual's memory is used again. A repeat of this forward finds none, and so is a full one too."""
        states, rows = self._cache.states, self._targets(x)
        old = states.get(self._key, State())
        states[self._key] = replace(old, residual=None)
        taken = any(state.residual is not None and state.residual.is_cuda for state in states.values())
        device = x.device if self._schedule.plan.keep_cache and not taken else torch.device("cpu")
        fits = old.residual is not None and (old.residual.shape, old.residual.device) == (rows.shape, device)
        place = old.residual if fits and old.residual is not None else rows.new_empty(rows.shape, device=device)
        self._new, self.skips = State(self._new.probe, place.copy_(rows)), False

    def finish_(self, x: Tensor) -> None:
        if self._new.residual is None:  # a patch ran the blocks its own way
            return
        rows = self._targets(x)
        for span in spans(rows.shape[-2], EDGE_CHUNK):
            kept = self._new.residual[..., span, :]
            if self.skips:
                rows[..., span, :] += kept.to(x.device)
            else:
                kept.copy_(rows[..., span, :] - kept.to(x.device))

    def commit(self) -> None:
        self._cache.states[self._key] = self._new

    def _targets(self, x: Tensor) -> Tensor:
        """The rows that the final layer reads."""
        return x[..., min(span.start for span in self._layout.spans("audio", "video")) :, :]


def _probe(x: Tensor) -> Tensor:
    return x.flatten(-2)[..., ::PROBE_STRIDE]


def _change(update: Tensor, previous: Tensor, rows: Sequence[slice], width: int) -> float:
    """mean|update - previous| / mean|previous| over those rows. NaN, which vetoes a skip, if both are zero."""
    sums = update.new_zeros(2, dtype=torch.float64)
    for span in rows:
        part = slice(ceil_div(span.start * width, PROBE_STRIDE), ceil_div(span.stop * width, PROBE_STRIDE))
        for new, old in zip(*(each[..., part].split(PROBE_CHUNK, -1) for each in (update, previous)), strict=True):
            old = old.to(new.device).float()
            sums += torch.stack([(new - old).abs_().sum(), old.abs().sum()])
    return float(sums[0] / sums[1])
