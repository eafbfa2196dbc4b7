"""Takes finished frames off the GPU on a second thread, while the next window is decoded."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

from ..errors import NonFiniteError


class Sink(Protocol):
    def prepare(self, frame: Tensor) -> Tensor:
        """On the GPU: from `[3, height, width]` in 0 to 1, to a contiguous tensor."""

    def write(self, frame: Tensor) -> None:
        """On the second thread, in order. The frame is in system memory, until the call returns."""


class TensorSink:
    def __init__(self, video: Tensor) -> None:
        self._dtype, self._frames = video.dtype, iter(video.unbind(1))

    def prepare(self, frame: Tensor) -> Tensor:
        return frame.to(self._dtype).contiguous()

    def write(self, frame: Tensor) -> None:
        next(self._frames).copy_(frame)


# Takes a run of `[1, 3, frames, height, width]`, the number of its first frame, and what makes
# new pixels in 0 to 1 of a part of it. That is done frame by frame, so that the run is never held twice.
Deliver = Callable[[Tensor, int, Callable[[Tensor], Tensor]], None]


@contextmanager
def delivery(sink: Sink, device: torch.device, first_frame: int = 0) -> Iterator[Deliver]:
    """At most one run of frames is under way. Frames that a repeated decode brings again are dropped."""
    side = torch.cuda.Stream(device) if device.type == "cuda" else None
    pending: Future[None] | None = None
    delivered = first_frame

    @torch.inference_mode()
    def write(frames: deque[Tensor], staging: Tensor, brightest: Tensor) -> None:
        with torch.cuda.stream(side):
            if math.isnan(brightest):
                raise NonFiniteError("The VAE produced NaN. Its file may be damaged; otherwise try float32.")
            while frames:
                sink.write(staging.copy_(frames.popleft()))

    def deliver(run: Tensor, start: int, finish: Callable[[Tensor], Tensor]) -> None:
        nonlocal pending, delivered
        run = run[:, :, max(0, delivered - start) :]
        if not run.shape[2]:
            return
        if pending:
            pending.result()
        frames, brightest = deque(sink.prepare(finish(each)[0, :, 0]) for each in run.split(1, 2)), run.amax()
        # A copy to pageable memory would hold up the other thread's launches.
        staging = torch.empty_like(frames[0], device="cpu", pin_memory=side is not None)
        if side:
            side.wait_stream(torch.cuda.current_stream(device))
        else:
            frames = deque(frame.cpu() for frame in frames)
        pending = thread.submit(write, frames, staging, brightest)
        delivered += run.shape[2]

    with ThreadPoolExecutor(1, "h3lean") as thread:
        yield deliver
        if pending:
            pending.result()
