"""Refusing keyframes of another size than the latent, as after an upscale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ....errors import UnsupportedError
from ....geometry import PIXELS_PER_LATENT, ceil_div


def require_keyframes_fit(keyframes: Sequence[Mapping[str, Any]] | None, video_shape: Sequence[int]) -> None:
    """ComfyUI 0.33 fails on them with a shape mismatch. Later releases put a smaller one in the picture's corner."""
    for keyframe in keyframes or ():
        latent = keyframe.get("latent")
        placed_on_purpose = "latent_x" in keyframe or "latent_y" in keyframe
        if latent is not None and not placed_on_purpose and _patches(latent.shape) != _patches(video_shape):
            size = _pixels(video_shape)
            raise UnsupportedError(
                f"The conditioning has a keyframe of {_pixels(latent.shape)}, but this sampler's latent is {size}. "
                f"Give this sampler its own conditioning: a copy of MiniMax H3 Image to Video set to {size}, "
                "and for Add Guide, a copy with this sampler's latent connected."
            )


def _patches(shape: Sequence[int]) -> list[int]:
    return [ceil_div(side, 2) for side in shape[-2:]]


def _pixels(shape: Sequence[int]) -> str:
    return f"{shape[-1] * PIXELS_PER_LATENT}x{shape[-2] * PIXELS_PER_LATENT}"
