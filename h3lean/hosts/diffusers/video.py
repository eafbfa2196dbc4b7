"""From latents to a video file through diffusers' VAEs, a window at a time."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor

from ...errors import UnsupportedError
from ...geometry import FRAME_STEP, Clip
from ...vae.film import Decoders, Film, Segment
from ...vae.frames import Sink, delivery
from ...vae.latents import as_stereo, windows_from
from ...vae.sound import in_windows
from .vae import LeanVae
from .windows import runs

PIXEL_MEAN, PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


def decode_to_file(vae: Any, audio_vae: Any, video: Tensor, audio: Tensor | None, path: Path, **encoding: Any) -> int:
    """The latents are normalised, as samplers return them. Returns the number of frames."""
    film = Film([Segment.checked("The latent", lambda: (video, as_stereo(audio)))])
    film.write(path, decoders(vae, audio_vae), **encoding)
    return film.frames


def decoders(vae: Any, audio_vae: Any) -> Decoders:
    _require(vae, AutoencoderKLMiniMaxH3, "vae")
    if audio_vae is None:
        return Decoders(functools.partial(_picture, vae), None)
    _require(audio_vae, AutoencoderKLMiniMaxH3Audio, "audio_vae")
    return Decoders(
        functools.partial(_picture, vae), functools.partial(in_windows, functools.partial(_sound, audio_vae))
    )


def _require(vae: Any, kind: type, name: str) -> None:
    if not isinstance(vae, kind):
        raise UnsupportedError(f"`{name}` must be diffusers' {kind.__name__}, but is {type(vae).__name__}.")


@torch.no_grad()
@apply_forward_hook  # a pipeline that offloads its parts brings this one back
def _picture(vae: Any, video: Tensor, first_frame: int, sink: Sink) -> None:
    restore = functools.partial(_restored, vae, vae.post_quant_conv)
    like_the_clip = restore(video[:, :, :1]).expand(video.shape)
    video, first_frame = windows_from(video, first_frame)
    frames = Clip.of_latent(*video.shape[2:]).frames
    with (
        delivery(sink, like_the_clip.device, first_frame) as deliver,
        getattr(vae, "h3lean", LeanVae()).decoding(vae, like_the_clip) as recovery,
    ):
        decoded = runs(vae, video, restore)
        for start in range(0, frames, FRAME_STEP):
            recovery.guard(deliver)(next(decoded)[:, :, : frames - start], start, _pixels)


@torch.no_grad()
@apply_forward_hook
def _sound(vae: Any, audio: Tensor) -> Tensor:
    channels = _restored(vae, vae.dec_in_proj, audio.transpose(1, 2).flatten(0, 1))
    return vae.decode(channels).sample.view(len(audio), 2, -1)


def _pixels(raw: Tensor) -> Tensor:
    return _scaled(raw, PIXEL_STD, PIXEL_MEAN).clamp_(0, 1)


def _restored(vae: Any, first_layer: Any, latent: Tensor) -> Tensor:
    return _scaled(latent.to(vae.device), vae.config.latents_std, vae.config.latents_mean).to(first_layer.bias.dtype)


def _scaled(x: Tensor, std: Sequence[float], mean: Sequence[float]) -> Tensor:
    shift, scale = (
        torch.tensor(each).view(-1, *[1] * (x.ndim - 2)).to(x.device, non_blocking=True) for each in (mean, std)
    )
    return torch.addcmul(shift, x, scale)
