"""How far one sample is from another."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .errors import UnsupportedError


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def describe_difference(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str:
    """Of two `(video, audio)` latents."""
    shapes = [[tuple(stream.shape) for stream in latent] for latent in (actual, expected)]
    if len(actual) != 2 or shapes[0] != shapes[1] or actual[0].ndim != 5:
        raise UnsupportedError(
            f"Comparing needs two H3 audio-video latents of the same size, not {shapes[0]} and {shapes[1]}."
        )
    parts = []
    for name, ours, theirs in zip(("video", "audio"), actual, expected, strict=True):
        ours, theirs = ours.cpu().double(), theirs.cpu().double()
        if not theirs.any():
            parts.append(f"{name} is empty in the reference")
            continue
        difference, loudness = relative_error(ours, theirs), ours.norm() / theirs.norm()
        parts.append(f"{name} differs by {difference:.2%} (RMS ratio {loudness:.3f})")
    return "; ".join(parts)
