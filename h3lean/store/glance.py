"""The size and length of a saved latent, from its header alone."""

from __future__ import annotations

from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..files import openable
from ..geometry import AUDIO_CHANNELS, FPS, VIDEO_CHANNELS, Clip
from .latent import CORE_TENSOR, TENSORS

STREAMS = TENSORS["video"], TENSORS["audio"], "video", "audio", CORE_TENSOR


def contents(path: Path) -> list[str] | None:
    """None for a file that holds no H3 latent. Only loading it shows whether it is whole."""
    try:
        with safe_open(openable(path), "pt") as file:
            shapes = [file.get_slice(name).get_shape() for name in set(STREAMS).intersection(file.keys())]
    except (OSError, SafetensorError):
        return None
    clips = [Clip.of_latent(*shape[2:]) for shape in shapes if len(shape) == 5 and shape[1] == VIDEO_CHANNELS]
    sound = any(shape[1:-1] == [AUDIO_CHANNELS, 2] for shape in shapes)
    return in_words(clips[0] if clips else None, sound) if clips or sound else None


def in_words(clip: Clip | None, sound: bool) -> list[str]:
    if clip is None:
        return ["sound alone"]
    length = f"{clip.frames} frames ({clip.frames / FPS:.1f} s)"
    return [f"{clip.width}x{clip.height}", length, "with sound" if sound else "silent"]
