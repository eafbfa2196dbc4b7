"""Telling H3's latents from others, before a VAE fails on them obscurely."""

from __future__ import annotations

from torch import Tensor

from ..errors import NonFiniteError, UnsupportedError
from ..geometry import AUDIO_CHANNELS, VIDEO_CHANNELS


def kind_of(latent: Tensor) -> str | None:
    if latent.numel() and latent.ndim == 5 and latent.shape[1] == VIDEO_CHANNELS:
        return "video"
    return "audio" if latent.numel() and latent.ndim == 4 and latent.shape[1:3] == (AUDIO_CHANNELS, 2) else None


def require_latent(latent: Tensor, kind: str) -> None:
    found = kind_of(latent)
    if found != kind:
        what = f"H3's {found} latent. Connect the {found} VAE" if found else f"no H3 latent: it is {list(latent.shape)}"
        raise UnsupportedError(f"H3's {kind} VAE was given {what}.")
    if not latent.isfinite().all():
        raise NonFiniteError(f"The {kind} latent holds NaN or infinity, so sampling failed before the decode.")
