"""Takes the frames out of ComfyUI's decode loop as it finishes them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import comfy.utils
import torch
from torch import Tensor

from ....vae.frames import Deliver
from ...modules import replaced

FINISH = "_finalize_pixels"


@contextmanager
def frame_buffer(model: Any, latent: Tensor, deliver: Deliver) -> Iterator[FrameBuffer]:
    with ExitStack() as stack:
        if hasattr(model, FINISH):
            stack.enter_context(replaced(model, FINISH, functools.partial(Unfinished, getattr(model, FINISH))))
        yield FrameBuffer(model.decode_output_shape(latent.shape), deliver)


@dataclass(frozen=True)
class Unfinished:
    """Stands in for a run of frames in float32, which would be the decode's largest tensor."""

    finish: Callable[[Tensor], Tensor]
    raw: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.raw.shape

    def __getitem__(self, index: Any) -> Unfinished:
        return Unfinished(self.finish, self.raw[index])


class FrameBuffer:
    """Stands in for the tensor that the host's decode fills in order, by slicing and `copy_`."""

    def __init__(self, shape: Sequence[int], deliver: Deliver) -> None:
        self.shape, self._deliver, self._start = shape, deliver, 0
        self._progress = comfy.utils.ProgressBar(shape[2])

    def __getitem__(self, index: Any) -> FrameBuffer:
        part = copy.copy(self)
        part._start += (index[2].start or 0) if isinstance(index, tuple) and len(index) > 2 else 0
        return part

    def copy_(self, frames: Tensor | Unfinished) -> None:
        run = frames if isinstance(frames, Unfinished) else Unfinished(Tensor.clone, frames)
        self._deliver(run.raw, self._start, run.finish)
        self._progress.update_absolute(self._start + run.shape[2])
