"""diffusers' video decode, a window at a time. Its own loop keeps two whole windows for the sake of a few frames."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...geometry import FIRST_LATENTS, FRAME_STEP, LATENT_STEP, WINDOW_LATENTS, Clip, ceil_div


def has_usual_windows(vae: Any) -> bool:
    return (vae.config.clip_length, vae.config.token_drop, vae.tokens_chunk_size) == (FRAME_STEP, 3, LATENT_STEP)


def count_windows(latent: Tensor) -> int:
    return max(1, ceil_div(latent.shape[2] - FIRST_LATENTS, LATENT_STEP))


def joined(vae: Any, latent: Tensor) -> Tensor:
    return torch.cat(list(runs(vae, latent)), dim=2)[:, :, : Clip.of_latent(*latent.shape[2:]).frames]


def runs(vae: Any, latent: Tensor, prepare: Callable[[Tensor], Tensor] = lambda window: window) -> Iterator[Tensor]:
    """17 frames at a time, and some beyond the clip's end. Unlike `vae.decode`, this takes clips of any length."""
    tail, skipped = None, vae.frame_pre_padding
    for start in range(0, count_windows(latent) * LATENT_STEP, LATENT_STEP):
        window = vae._decode_clip(_padded(prepare(latent[:, :, start : start + WINDOW_LATENTS])))
        body = window[:, :, skipped : skipped + FRAME_STEP]
        yield body.clone() if tail is None else vae._blend(tail, body, vae.frame_overlap, dim=-3)
        tail = window[:, :, 2 * skipped + FRAME_STEP :].clone()
        del window, body
    if tail is not None:
        yield tail


def _padded(latent: Tensor) -> Tensor:
    """Stills too. ComfyUI 0.33 decodes their one latent alone, which later releases gave up as worse."""
    missing = WINDOW_LATENTS - latent.shape[2]
    return torch.cat([latent, *[latent[:, :, -1:]] * missing], dim=2) if missing else latent
