"""Telling H3's latents from others, before a VAE fails on them obscurely, and finding frames in them."""

from __future__ import annotations

from torch import Tensor

from ..errors import NonFiniteError, UnsupportedError
from ..geometry import AUDIO_CHANNELS, FIRST_FRAMES, FRAME_STEP, LATENT_STEP, VIDEO_CHANNELS
from ..store.container import is_finite
from ..store.latent import is_sound


def kind_of(latent: Tensor) -> str | None:
    if latent.numel() and latent.ndim == 5 and latent.shape[1] == VIDEO_CHANNELS:
        return "video"
    return "audio" if latent.numel() and is_sound(latent) else None


def require_latent(latent: Tensor, kind: str, finite: bool = True) -> None:
    found = kind_of(latent)
    if found != kind:
        what = f"H3's {found} latent. Connect the {found} VAE" if found else f"no H3 latent: it is {list(latent.shape)}"
        raise UnsupportedError(f"H3's {kind} VAE was given {what}.")
    if finite and not is_finite(latent):
        raise NonFiniteError(f"The {kind} latent holds NaN or infinity, so sampling failed before the decode.")


def as_stereo(audio: Tensor | None) -> Tensor | None:
    """diffusers' pipeline holds the two channels as a batch, `[2, 32, A]`. Anything else is left as it is."""
    if isinstance(audio, Tensor) and audio.ndim == 3 and len(audio) % 2 == 0 and audio.shape[1] == AUDIO_CHANNELS:
        return audio.unflatten(0, (-1, 2)).transpose(1, 2)
    return audio


def windows_from(video: Tensor, frame: int) -> tuple[Tensor, int]:
    """The end of a latent that decodes to the same pixels from `frame` on, and that frame's number in it."""
    # A window's first frames are blended with the window before it.
    skipped = max(0, (frame - FIRST_FRAMES) // FRAME_STEP)
    return video[:, :, skipped * LATENT_STEP :], frame - skipped * FRAME_STEP
