"""MiniMax H3 in far less GPU memory, and faster."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

from .errors import CheckpointError, DoesNotFitError, H3LeanError, NonFiniteError, UnsupportedError
from .settings import Settings, Sparse

if TYPE_CHECKING:
    from pathlib import Path

    from torch import Tensor

    from .store.latent import Latent

__all__ = [
    "CheckpointError",
    "DoesNotFitError",
    "H3LeanError",
    "NonFiniteError",
    "Sparse",
    "UnsupportedError",
    "load_latent",
    "optimize",
    "save_latent",
    "save_video",
]
__version__ = "0.3.2"

Module = TypeVar("Module")


def save_latent(path: str | Path, video: Tensor, audio: Tensor | None = None, **details: Any) -> Path:
    """Write a normalised latent, video `[B, 24, T, H/16, W/16]` and audio `[B, 32, 2, A]`, whole or not at all.

    The audio may also be `[2, 32, A]`, as diffusers' pipeline has it.
    The keywords are `video_mask`, `audio_mask`, `segment`, `label` and `origin`, a dictionary of JSON values.
    """
    from .store import latent
    from .vae.latents import as_stereo

    return latent.save(path, latent.Latent(video, as_stereo(audio), **details))


def save_video(
    path: str | Path, video: Tensor, audio: Tensor | None = None, *, vae: Any, audio_vae: Any = None, **encoding: Any
) -> Path:
    """Decode latents, as `save_latent` takes them, straight into a video file, whole or not at all.

    The VAEs are diffusers'. The keywords are `crf` and `format`: `h264`, `h265`, `prores` or `lossless`.
    Without a format, `.mp4` is H.264, `.mov` ProRes and `.mkv` lossless.
    """
    from .files import expanded
    from .hosts.diffusers.video import decode_to_file

    if audio is not None and audio_vae is None:
        raise UnsupportedError("The audio needs `audio_vae`. For a silent video, leave the audio out.")
    path = expanded(path)
    decode_to_file(vae, audio_vae, video, audio, path, **encoding)
    return path


def load_latent(path: str | Path, *, segment: int = 0, expected_frames: int = 0) -> Latent:
    """Read and check a file of ours or of Myang's, onto the CPU. A `segment` or `expected_frames` of 0 takes any."""
    from .store import latent

    return latent.load(path, segment, expected_frames)


def optimize(module: Module, *, scheduler: Any = None, **settings: Any) -> Module:
    """Give diffusers' H3 transformer the lean forward, or its video VAE the lean decode, in place, and return it.

    The keywords are those of the `H3LeanModel` node: `attention`, `memory`, `precision`, `kernels`,
    `budget_gib`, `heads_per_group` and `chunk_tokens`. `sparse=Sparse(...)` turns sparse attention on;
    it finds the current step through the pipeline's video `scheduler`. A second call replaces them all.
    `devices`, `split` and `min_sequence_length` are those of `H3LeanMultiGPU`; under torchrun,
    `devices="distributed"` shares each block among the ranks. A VAE takes `kernels` and `devices` alone.
    """
    from .hosts.diffusers.transformer import make_lean
    from .hosts.diffusers.vae import is_video_vae, make_lean_vae

    if is_video_vae(module):
        make_lean_vae(module, Settings(**settings))
    else:
        make_lean(module, Settings(**settings), scheduler)
    return module
