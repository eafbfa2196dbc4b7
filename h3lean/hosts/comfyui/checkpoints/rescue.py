"""Keeping a finished sample when its decode fails."""

from __future__ import annotations

import hashlib
import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy.model_management import is_oom
from comfy.nested_tensor import NestedTensor
from torch import Tensor

from ....errors import H3LeanError
from ....store import names
from . import latents

FOLDER = "latents/rescued"


@contextmanager
def rescued(video: Tensor, audio: Tensor | None = None) -> Iterator[None]:
    """An error that leaves the body saves the latent first, and says how to load it. A cancel does not."""
    try:
        yield
    except Exception as error:
        if hasattr(error, "h3lean_rescued"):
            raise
        kind = type(error) if isinstance(error, H3LeanError) else H3LeanError
        cause = str(error) if isinstance(error, H3LeanError) else f"{type(error).__name__}: {error}"
        explained: Any = (torch.OutOfMemoryError if is_oom(error) else kind)(f"{cause}\n\n{_save(video, audio, cause)}")
        explained.h3lean_rescued = True
        raise explained from error


def _save(video: Tensor, audio: Tensor | None, cause: str) -> str:
    try:
        latent = latents.from_host(_whole_latent(video) or {"samples": (video, audio)})
        # Named by content, so that trying again and again leaves one file.
        digest = hashlib.sha256(repr(video.shape).encode())
        for tensor in latent.tensors.values():
            digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
        prefix = f"{FOLDER}/{latent.clip}_{digest.hexdigest()[:12]}"
        path = names.path_of(latents.output_folder(), prefix, 1)
        latents.save(path, latent, rescued_from=cause[:500])
    except Exception as error:
        return f"The latent could not be saved either: {error}"
    return (
        f"The {'latent' if latent.audio is not None else 'video latent, without its audio,'} is saved in {path}\n"
        f"Load it with H3 Lean Load Latent: filename_prefix {prefix}, segment_index 1, expected_frames 0. "
        "The command `h3lean decode` finishes it without ComfyUI."
    )


def _whole_latent(stream: Tensor) -> dict[str, Any] | None:
    """A stock decode node hands its VAE one stream alone, but still holds the other and the masks."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        for value in frame.f_locals.values():
            samples = value.get("samples") if type(value) is dict else None
            if isinstance(samples, NestedTensor) and any(each is stream for each in samples.unbind()):
                return value
    return None
