"""An MP4 file that is written as the frames arrive, encoded as ComfyUI's Save Video would."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import torch
from torch import Tensor

from ..files import written_whole
from ..geometry import FPS

SAMPLE_RATE = 32000
CRF = 23  # x264's default

# FFmpeg's numbers for BT.709 primaries and matrix, the sRGB curve and limited range.
SRGB_TAGS = {"color_primaries": 1, "colorspace": 1, "color_trc": 13, "color_range": 1}


def soundtrack(waveforms: Tensor, frames: int) -> Tensor:
    """`[2, samples]` for clips of `frames` each, played in turn. Loud ones are turned down as by VAE Decode Audio."""
    waveforms = waveforms.float().cpu()
    waveforms = waveforms / (5 * waveforms.std((1, 2), keepdim=True)).clamp(min=1)
    fitted = torch.nn.functional.pad(waveforms, (0, _samples(frames) - waveforms.shape[2]))
    return fitted.transpose(0, 1).flatten(1)


def _samples(frames: int) -> int:
    return round(frames * SAMPLE_RATE / FPS)


class Mp4Sink:
    def __init__(self, container: Any, width: int, height: int, sound: Tensor | None, crf: float, srgb: bool) -> None:
        self._container, self._sound, self._srgb, self._frames = container, sound, srgb, 0
        self._video = container.add_stream(
            "h264", FPS, {"crf": str(crf)}, width=width, height=height, pix_fmt="yuv420p"
        )
        self._video.codec_context.thread_type = "FRAME"  # faster than PyAV's slices, and a smaller file
        for name, value in SRGB_TAGS.items() if srgb else ():
            setattr(self._video.codec_context, name, value)
        if sound is not None:
            container.add_stream("aac", SAMPLE_RATE, layout="stereo")

    def prepare(self, frame: Tensor) -> Tensor:
        picture = (frame.permute(1, 2, 0) * 255).clamp_(0, 255)  # tiny VAEs overshoot
        return picture.to(torch.uint8, memory_format=torch.contiguous_format)

    def write(self, frame: Tensor) -> None:
        picture = av.VideoFrame.from_numpy_buffer(frame.numpy(), format="rgb24")
        picture = picture.reformat(format="yuv420p", dst_colorspace="ITU709" if self._srgb else None)
        picture.pts, heard = self._frames, _samples(self._frames)
        self._container.mux(self._video.encode(picture))
        self._frames += 1
        if self._sound is not None and heard < self._sound.shape[1]:
            samples = self._sound[:, heard : _samples(self._frames)].contiguous().numpy()
            sound = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
            sound.sample_rate, sound.pts = SAMPLE_RATE, heard
            self._container.mux(self._container.streams.audio[0].encode(sound))


@contextmanager
def mp4_file(
    path: Path, width: int, height: int, sound: Tensor | None, crf: float = CRF, srgb: bool = True
) -> Iterator[Mp4Sink]:
    """Without `srgb`, the colours are BT.601 and untagged. The file appears only once it is whole."""
    options = {"movflags": "faststart"}
    with written_whole(path.absolute()) as temporary, av.open(str(temporary), "w", "mp4", options) as container:
        yield Mp4Sink(container, width, height, sound, crf, srgb)
        for stream in container.streams:
            container.mux(stream.encode(None))  # type: ignore[attr-defined]
