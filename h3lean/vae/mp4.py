"""A video file that is written as the frames arrive."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import torch
from torch import Tensor

from ..files import written_whole
from ..geometry import FPS
from .encodings import CRF, ENCODINGS, Encoding
from .sound import SAMPLE_RATE, samples_in

# FFmpeg's numbers for BT.709 primaries, the sRGB curve, and so on.
SRGB_TAGS = {"color_primaries": 1, "color_trc": 13}
RGB, BT709, BT601 = 0, 1, 6
LIMITED_RANGE, FULL_RANGE = 1, 2


class Mp4Sink:
    def __init__(self, container: Any, video: Any, sound: Tensor | None) -> None:
        self._container, self._video, self._waiting_sound = container, video, sound
        self._codec = video.codec_context
        self._deep = self._codec.format.components[0].bits > 8
        self._frames = self._samples = 0

    def add_sound(self, sound: Tensor) -> None:
        """More of it, `[2, samples]`. It is written along with its frames."""
        assert self._waiting_sound is not None
        self._waiting_sound = torch.cat([self._waiting_sound, sound], 1)

    def prepare(self, frame: Tensor) -> Tensor:
        picture = frame.permute(1, 2, 0).clamp(0, 1)  # tiny VAEs overshoot
        if self._deep:
            return picture.float().mul_(65535).round_().to(torch.uint16, memory_format=torch.contiguous_format)
        return picture.mul_(255).to(torch.uint8, memory_format=torch.contiguous_format)  # as Save Video rounds

    def write(self, frame: Tensor) -> None:
        picture = av.VideoFrame.from_numpy_buffer(frame.numpy(), format="rgb48le" if self._deep else "rgb24")
        matrix = {BT709: "ITU709", BT601: "ITU601", RGB: None}[self._codec.colorspace]
        picture = picture.reformat(format=self._codec.pix_fmt, dst_colorspace=matrix)
        for tag in (*SRGB_TAGS, "colorspace", "color_range"):  # ProRes repeats them in each frame.
            if hasattr(picture, tag):  # PyAV 16 has only the last two
                setattr(picture, tag, getattr(self._codec, tag))
        picture.pts = self._frames
        self._container.mux(self._video.encode(picture))
        self._frames += 1
        self._write_sound()

    def _write_sound(self) -> None:
        if self._waiting_sound is None or not self._waiting_sound.numel():
            return
        due, self._waiting_sound = self._waiting_sound.tensor_split([samples_in(self._frames) - self._samples], 1)
        sound = av.AudioFrame.from_ndarray(due.contiguous().numpy(), format="fltp", layout="stereo")
        sound.sample_rate, sound.pts = SAMPLE_RATE, self._samples
        self._container.mux(self._container.streams.audio[0].encode(sound))
        self._samples += sound.samples


@contextmanager
def mp4_file(
    path: Path,
    width: int,
    height: int,
    sound: Tensor | None,
    crf: float = CRF,
    srgb: bool = True,
    encoding: Encoding = ENCODINGS["h264"],
) -> Iterator[Mp4Sink]:
    """`sound` is the start of the soundtrack, or None for no track. Without `srgb`, the colour matrix is BT.601."""
    with _container(path) as container:
        options = {**encoding.options, **({"crf": str(crf)} if encoding.takes_crf else {})}
        video = container.add_stream(encoding.codec, FPS, options, width=width, height=height, pix_fmt=encoding.pixels)
        codec = video.codec_context
        codec.thread_type = "FRAME"  # faster than PyAV's slices, and a smaller file
        codec.color_primaries, codec.color_trc = SRGB_TAGS.values()
        codec.colorspace = RGB if codec.format.is_rgb else BT709 if srgb else BT601
        codec.color_range = FULL_RANGE if codec.format.is_rgb else LIMITED_RANGE
        if encoding.tag:
            codec.codec_tag = encoding.tag
        if sound is not None:
            container.add_stream(encoding.sound_codec, SAMPLE_RATE, layout="stereo")
        yield Mp4Sink(container, video, sound)
        for stream in container.streams:
            container.mux(stream.encode(None))


def copy_streams(source: str, path: Path, metadata: Mapping[str, str]) -> None:
    """Into a file of the same kind, with no encoding."""
    with av.open(source) as original, _container(path) as container:
        container.metadata.update(metadata)
        streams = [container.add_stream_from_template(each, opaque=True) for each in original.streams]
        if original.streams.video[0].codec_context.name == "hevc":
            streams[0].codec_context.codec_tag = ENCODINGS["h265"].tag
        for packet in original.demux():
            if packet.size:
                packet.stream = streams[packet.stream_index]
                container.mux(packet)


@contextmanager
def _container(path: Path) -> Iterator[Any]:
    """Of the kind that the name says. The file appears only once it is whole."""
    options = {} if path.suffix.lower() == ".mkv" else {"movflags": "faststart+use_metadata_tags"}
    with written_whole(path.absolute()) as temporary, av.open(str(temporary), "w", container_options=options) as file:
        yield file
