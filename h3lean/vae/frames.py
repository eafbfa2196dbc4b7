"""Takes finished frames off the GPU on a second thread, while the next window is decoded."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from ..errors import NonFiniteError


class Sink(Protocol):
    def prepare(self, frames: Tensor) -> Tensor:
        """On the GPU: from `[3, frames, height, width]` in 0 to 1, to a contiguous tensor with the frames first."""

    def write(self, frame: Tensor) -> None:
        """On the second thread, in order. The frame is in system memory, until the call returns."""


class TensorSink:
    def __init__(self, video: Tensor) -> None:
        self._dtype, self._frames = video.dtype, iter(video.unbind(1))

    def prepare(self, frames: Tensor) -> Tensor:
        return frames.transpose(0, 1).to(self._dtype, memory_format=torch.contiguous_format, copy=True)

    def write(self, frame: Tensor) -> None:
        next(self._frames).copy_(frame)


Deliver = Callable[[Tensor, int], None]  # frames, and the number of the first


@contextmanager
def delivery(sink: Sink, device: torch.device) -> Iterator[Deliver]:
    """At most one run of frames is under way. Runs that a repeated decode brings again are dropped."""
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    pending: Future[None] | None = None
    delivered = 0

    @torch.inference_mode()
    def write(frames: Tensor, staging: Tensor, total: Tensor) -> None:
        with torch.cuda.stream(side):
            if math.isnan(total):
                raise NonFiniteError("The VAE produced NaN. Its file may be damaged; otherwise try float32.")
            for frame in frames:
                sink.write(staging.copy_(frame))

    def deliver(frames: Tensor, start: int) -> None:
        nonlocal pending, delivered
        if start < delivered:
            return
        if pending:
            pending.result()
        prepared, total = sink.prepare(frames), frames.sum()
        # A copy to pageable memory would hold up the other thread's launches.
        staging = torch.empty_like(prepared[0], device="cpu", pin_memory=side is not None)
        if side:
            side.wait_stream(torch.cuda.current_stream(device))
        pending = thread.submit(write, prepared if side else prepared.cpu(), staging, total)
        delivered = start + len(prepared)

    with ThreadPoolExecutor(1, "h3lean") as thread:
        yield deliver
        if pending:
            pending.result()
