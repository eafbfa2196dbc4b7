"""Time and memory of a sampling run, and a table to show them."""

from __future__ import annotations

import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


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
        with Allocations() as allocations:
            start = time.perf_counter()
            return step(), time.perf_counter() - start, allocations.peak


class Allocations(TorchDispatchMode):
    """Torch keeps no count of CPU memory, so this adds up the storages that operations return."""

    live = peak = 0

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        known = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in known:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    return {
        id(each.untyped_storage()): each.untyped_storage()
        for each in tree_leaves(tree)
        if type(each) in (Tensor, torch.nn.Parameter)
    }


def native_dtype(device: torch.device) -> torch.dtype:
    """What ComfyUI would run H3 in on this device."""
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    for first, *rest in rows:
        print("  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), flush=True)
