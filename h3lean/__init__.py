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
    "load_transformer",
    "load_vae",
    "optimize",
    "save_latent",
    "save_video",
]
__version__ = "0.5.1"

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
    """Make diffusers' H3 pipeline lean, or its video or image transformer, or its video VAE, in place, and return it.

    The keywords are those of the `H3LeanModel` node: `attention`, `memory`, `precision`, `kernels`,
    `budget_gib`, `heads_per_group` and `chunk_tokens`. A second call replaces them all.

    `sparse=Sparse(...)` turns sparse attention on: `Sparse("vsa", 0.1, steps="all")` for FastH3's files.
    `step_cache=0.1` skips the later blocks on steps that change less than that. It and `Sparse(steps="middle")`
    find the current step through the video `scheduler`. A pipeline brings its own.

    `devices`, `split` and `min_sequence_length` are those of `H3LeanMultiGPU`; under torchrun,
    `devices="distributed"` shares each block among the ranks. A VAE takes `kernels` and `devices` alone.
    """
    from .hosts.diffusers import library

    library.optimize(module, Settings(**settings), scheduler)
    return module


def load_transformer(
    path: str | Path, *, device: Any = None, dtype: Any = None, scheduler: Any = None, **settings: Any
) -> Any:
    """An optimized `MiniMaxH3Transformer3DModel` from ComfyUI's file, pruned or not, or from diffusers' folder.

    It goes to the GPU if there is one, and computes in bfloat16, or in protected float16 on a card without that.
    INT8 weights stay INT8. The other keywords are those of `optimize`.
    """
    from .files import expanded
    from .hosts.diffusers import library

    return library.load_transformer(expanded(path), device, dtype, Settings(**settings), scheduler)


def load_vae(path: str | Path, *, device: Any = None, dtype: Any = None, **settings: Any) -> Any:
    """diffusers' video VAE, optimized, or its audio VAE, whichever ComfyUI's file or diffusers' folder holds.

    It goes to the GPU if there is one, where the video VAE computes in float16. The audio VAE is always float32.
    """
    from .files import expanded
    from .hosts.diffusers import library

    return library.load_vae(expanded(path), device, dtype, Settings(**settings))
