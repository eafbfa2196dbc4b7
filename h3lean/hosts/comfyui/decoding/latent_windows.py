"""Feeds ComfyUI's decode loop a window at a time. Its own `decode` holds a long latent on the card twice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ....geometry import FIRST_LATENTS, FRAME_STEP, LATENT_STEP, WINDOW_LATENTS
from ...modules import is_stock_method


def has_windows(model: Any) -> bool:
    return getattr(model, "clip_length", None) == FRAME_STEP and not getattr(model, "noncausal", False)


def decode_from_anywhere(vae: Any, host_decode: Callable[..., Any], latent: Tensor, buffer: Any, **options: Any) -> Any:
    """`host_decode`, for a latent that need not be on the card."""
    model, length = vae.first_stage_model, latent.shape[2]
    only_sliced = length > WINDOW_LATENTS and length % LATENT_STEP == FIRST_LATENTS  # other lengths are padded
    if only_sliced and not options and has_windows(model) and is_stock_method(host_decode, model, "decode"):
        return model.decode_temporal(LatentWindows(vae, latent), buffer)
    return host_decode(latent.to(vae.device, vae.vae_dtype), output_buffer=buffer, **options)


class LatentWindows:
    """Stands in for the denormalised latent."""

    def __init__(self, vae: Any, latent: Tensor) -> None:
        self.shape, self._vae, self._latent = latent.shape, vae, latent

    def __getitem__(self, index: Any) -> Tensor:
        model, window = self._vae.first_stage_model, self._latent[index].to(self._vae.device, self._vae.vae_dtype)
        mean, std = (each.view(1, -1, 1, 1, 1).to(window) for each in (model.latents_mean, model.latents_std))
        return window * std + mean
