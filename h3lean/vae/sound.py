"""Decoding sound a window at a time, and joining the sound of several clips."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import NonFiniteError
from ..geometry import AUDIO_LATENTS_PER_SECOND, FPS, spans

SAMPLE_RATE = 32000
SAMPLES_PER_LATENT = SAMPLE_RATE // AUDIO_LATENTS_PER_SECOND

# The decoder is all convolutions, and a sample depends on no latent further away than the margin.
SOUND_WINDOW, MARGIN = 256, 32

FADE = SAMPLE_RATE // 100

# From a latent `[B, 32, 2, A]` to a new waveform `[B, 2, 800 * A]`.
DecodeSound = Callable[[Tensor], Tensor]


def samples_in(frames: int) -> int:
    return round(frames * SAMPLE_RATE / FPS)


def in_windows(decode: DecodeSound, latent: Tensor) -> Tensor:
    """What `decode` makes of the whole latent, in system memory."""
    length = latent.shape[-1]
    waveform = torch.empty(len(latent), 2, length * SAMPLES_PER_LATENT, device="cpu")
    for body in spans(length, length if length <= SOUND_WINDOW else SOUND_WINDOW - 2 * MARGIN):
        # All of one length, since the libraries keep a plan for each shape that they convolve.
        start = max(0, min(body.start - MARGIN, length - SOUND_WINDOW))
        window = decode(latent[..., start : start + SOUND_WINDOW])
        wanted = waveform[..., body.start * SAMPLES_PER_LATENT : body.stop * SAMPLES_PER_LATENT]
        wanted.copy_(window.narrow(-1, (body.start - start) * SAMPLES_PER_LATENT, wanted.shape[-1]))
    return waveform


def sound_between(decode: DecodeSound, latent: Tensor, first_frame: int, end_frame: int) -> Tensor:
    """From only the latents that it depends on. Where they end before the frames do, it is silent."""
    start, stop = samples_in(first_frame), samples_in(end_frame)
    skipped = max(0, min(start // SAMPLES_PER_LATENT, latent.shape[-1]) - MARGIN)
    waveform = _finite(decode(latent[..., skipped:]))[..., start - skipped * SAMPLES_PER_LATENT :]
    return torch.nn.functional.pad(waveform, (0, stop - start - waveform.shape[-1]))


def levelled(waveform: Tensor) -> Tensor:
    """A loud clip is turned down in place, as by VAE Decode Audio."""
    return _finite(waveform).div_((5 * waveform.std()).clamp(min=1))


def _finite(waveform: Tensor) -> Tensor:
    if waveform.sum().isnan():
        raise NonFiniteError("The audio VAE produced NaN, so its file may be damaged. Without it the video is silent.")
    return waveform


class Soundtrack:
    """Each clip's sound is placed by the number of its first frame in the film, so no error adds up.

    A clip fades out over its last 10 ms. The next fades in at the same time if they overlap, and otherwise after it.
    """

    def __init__(self) -> None:
        self._frames = self._finished = 0
        self._fading = torch.zeros(2, 0)  # what follows the finished samples

    def add(self, waveform: Tensor, frames: int, repeated: int, last: bool) -> Tensor:
        """Takes `[2, samples]` of a clip whose first `repeated` frames are dropped. Returns what is now finished."""
        first, origin = not self._frames, samples_in(self._frames - repeated) - self._finished
        self._frames += frames - repeated
        mix = torch.zeros(2, samples_in(self._frames) - self._finished)
        start = max(origin, 0)
        waveform = waveform[:, start - origin : mix.shape[1] - origin]
        placed = mix.narrow(1, start, waveform.shape[1]).copy_(waveform)
        ramp = torch.linspace(0, 1, min(FADE, placed.shape[1]))
        fade_out = placed.shape[1] - len(ramp)
        if not first:
            placed[:, : len(ramp)] *= ramp
        if not last:
            placed[:, fade_out:] *= ramp.flip(0)
        mix[:, : self._fading.shape[1]] += self._fading
        finished, fading = mix.tensor_split([mix.shape[1] if last else start + fade_out], 1)
        self._finished, self._fading = self._finished + finished.shape[1], fading.clone()
        return finished
