"""Takes finished frames off the GPU on a second thread, while the next window is decoded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor


class Sink(Protocol):
    def prepare(self, frames: Tensor) -> Tensor:
        """On the GPU, from `[3, frames, height, width]` in 0 to 1. This alone may allocate there."""

    def write(self, prepared: Tensor, start: int) -> None:
        """On the second thread, in order."""


class TensorSink:
    def __init__(self, video: Tensor) -> None:
        self.video = video

    def prepare(self, frames: Tensor) -> Tensor:
        return frames.to(self.video.dtype).contiguous()

    def write(self, prepared: Tensor, start: int) -> None:
        for channel, values in zip(self.video, prepared, strict=True):  # each is contiguous, so nothing is staged
            channel[start : start + len(values)].copy_(values)


Deliver = Callable[[Tensor, int], None]  # frames, and the number of the first


@contextmanager
def delivery(sink: Sink, device: torch.device) -> Iterator[Deliver]:
    """At most one run of frames is under way. Runs that a repeated decode brings again are dropped."""
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    pending: Future[None] | None = None
    delivered = 0

    @torch.inference_mode()
    def write(prepared: list[Tensor], start: int, ready: Any) -> None:
        if side is None:
            return sink.write(prepared.pop(), start)
        ready.synchronize()
        with torch.cuda.stream(side):
            sink.write(prepared[0], start)
        side.synchronize()
        return prepared.clear()

    def deliver(frames: Tensor, start: int) -> None:
        nonlocal pending, delivered
        if start < delivered:
            return
        if pending:
            pending.result()
        prepared = sink.prepare(frames)
        ready = torch.cuda.current_stream(device).record_event() if side else None
        pending = thread.submit(write, [prepared if side else prepared.cpu()], start, ready)
        delivered = start + frames.shape[1]

    with ThreadPoolExecutor(1, "h3lean") as thread:
        yield deliver
        if pending:
            pending.result()
