"""Time, memory and error of a sampling run, and a table to show them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class StepMeter:
    """Wraps each forward. Memory is the peak that torch allocates beyond what was there before: no weights."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds: list[float] = []
        self.peak_bytes = 0

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        measure = self._on_gpu if self.device.type == "cuda" else self._on_cpu
        result, seconds, peak = measure(lambda: forward(*args, **kwargs))
        self.seconds.append(seconds)
        self.peak_bytes = max(self.peak_bytes, peak)
        return result

    def _on_gpu(self, step: Callable[[], Any]) -> tuple[Any, float, int]:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        result = step()
        torch.cuda.synchronize()
        return result, time.perf_counter() - start, torch.cuda.max_memory_allocated() - before

    def _on_cpu(self, step: Callable[[], Any]) -> tuple[Any, float, int]:
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            start = time.perf_counter()
            result = step()
            seconds = time.perf_counter() - start
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())  # type: ignore[union-attr]
        return result, seconds, max(itertools.accumulate(each.nbytes() for each in events if each.name() == "[memory]"))


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    for first, *rest in rows:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), flush=True)
