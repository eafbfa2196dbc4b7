"""From latents to an MP4 through diffusers' VAEs, a window at a time."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...geometry import FRAME_STEP, Clip
from ...vae.frames import delivery
from ...vae.latents import require_latent
from ...vae.mp4 import mp4_file, soundtrack
from .vae import LeanVae
from .windows import runs

PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


@torch.no_grad()
def decode_to_file(vae: Any, audio_vae: Any, video_latent: Tensor, audio_latent: Tensor | None, path: Path) -> int:
    """The latents are normalised, as samplers return them. A batch plays in turn. Returns the number of frames."""
    require_latent(video_latent, "video")
    size = Clip.of_latent(*video_latent.shape[2:])
    frames, sound = size.frames, None
    if audio_vae is not None and audio_latent is not None:
        require_latent(audio_latent, "audio")
        channels = _restored(audio_latent.transpose(1, 2).flatten(0, 1), audio_vae, audio_vae.dec_in_proj)
        sound = soundtrack(audio_vae.decode(channels).sample.view(len(audio_latent), 2, -1), frames)

    video = _restored(video_latent, vae, vae.post_quant_conv)
    with (
        mp4_file(path, size.width, size.height, sound) as sink,
        delivery(sink, video.device) as deliver,
        getattr(vae, "h3lean", LeanVae()).decoding(vae, video) as recovery,
    ):
        for index, clip in enumerate(video):
            for start, raw in zip(range(0, frames, FRAME_STEP), runs(vae, clip[None]), strict=False):
                recovery.guard(deliver)(raw[:, :, : frames - start], index * frames + start, _pixels)
                del raw
    return len(video) * frames


def _pixels(raw: Tensor) -> Tensor:
    return _scaled(raw, PIXEL_STD, PIXEL_MEAN).clamp_(0, 1)


def _restored(latent: Tensor, vae: Any, first_layer: Any) -> Tensor:
    return _scaled(latent, vae.config.latents_std, vae.config.latents_mean).to(first_layer.bias)


def _scaled(x: Tensor, std: Sequence[float], mean: Sequence[float]) -> Tensor:
    shift, scale = (
        torch.tensor(each).view(-1, *[1] * (x.ndim - 2)).to(x.device, non_blocking=True) for each in (mean, std)
    )
    return torch.addcmul(shift, x, scale)
