"""Segments, one after another, into one video file. Only one of them is in memory at a time."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..geometry import Clip
from ..store.container import is_finite
from .encodings import CRF, encoding_for
from .frames import Sink
from .latents import require_latent
from .mp4 import mp4_file
from .sound import DecodeSound, Soundtrack, levelled, samples_in

logger = logging.getLogger("h3lean")

Streams = tuple[Tensor, Tensor | None]  # normalised video and audio. The clips of a batch play in turn.


@dataclass(frozen=True)
class Segment:
    name: str
    clip: Clip
    batch: int
    has_audio: bool
    read: Callable[[], Streams]

    @classmethod
    def checked(cls, name: str, read: Callable[[], Streams]) -> Segment:
        video, audio = read()
        require_latent(video, "video")
        if audio is not None:
            require_latent(audio, "audio", finite=False)
            if len(audio) != len(video):
                raise UnsupportedError(f"{name} has {len(video)} clips, but sound for {len(audio)}.")
        return cls(name, Clip.of_latent(*video.shape[2:]), len(video), audio is not None, read)

    def streams(self) -> Streams:
        video, audio = self.read()
        if (Clip.of_latent(*video.shape[2:]), len(video)) != (self.clip, self.batch):
            raise UnsupportedError(f"{self.name} was replaced by one of another size during the decode. Try again.")
        return video, audio


@dataclass(frozen=True)
class Decoders:
    """A host's. `picture` sends one clip to a sink, from a given frame on."""

    picture: Callable[[Tensor, int, Sink], None]
    sound: DecodeSound | None


@dataclass(frozen=True)
class Film:
    """Each clip but the first loses its first `overlap_frames`."""

    segments: Sequence[Segment]
    overlap_frames: int = 0

    def __post_init__(self) -> None:
        first = self.segments[0]
        for index, each in enumerate(self.segments):
            if (each.clip.width, each.clip.height) != (first.clip.width, first.clip.height):
                raise UnsupportedError(
                    f"{each.name} is {each.clip.width}x{each.clip.height}, but {first.name} is "
                    f"{first.clip.width}x{first.clip.height}. The segments of a film need one size."
                )
            if not (0 <= self.overlap_frames <= each.clip.frames - bool(index or each.batch > 1)):
                raise UnsupportedError(
                    f"{each.name} has {each.clip.frames} frames, so it cannot overlap by {self.overlap_frames}."
                )

    @property
    def frames(self) -> int:
        overlap = self.overlap_frames
        return overlap + sum(each.batch * (each.clip.frames - overlap) for each in self.segments)

    @property
    def has_audio(self) -> bool:
        return any(each.has_audio for each in self.segments)

    def write(
        self, path: Path, decoders: Decoders, format: str | None = None, crf: float = CRF, srgb: bool = True
    ) -> list[str]:
        """Returns a warning for each clip that had to stay silent."""
        size, encoding = self.segments[0].clip, encoding_for(path, format, crf)
        decode_sound = decoders.sound if self.has_audio else None
        soundtrack, warnings, written = Soundtrack(), [], 0
        no_sound_yet = torch.zeros(2, 0) if decode_sound else None
        with mp4_file(path, size.width, size.height, no_sound_yet, crf, srgb, encoding) as sink:
            for segment in self.segments:
                video, audio = segment.streams()
                for index in range(segment.batch):
                    frames, repeated = segment.clip.frames, self.overlap_frames if written else 0
                    written += frames - repeated
                    if decode_sound:
                        if audio is not None and is_finite(audio[index]):
                            waveform = levelled(decode_sound(audio[index, None])[0])
                        else:
                            waveform = torch.zeros(2, samples_in(frames))
                            cause = "it has no audio" if audio is None else "its audio latent holds NaN or infinity"
                            warnings.append(f"{segment.name} is silent, because {cause}.")
                            logger.warning("h3lean: %s", warnings[-1])
                        sink.add_sound(soundtrack.add(waveform, frames, repeated, last=written == self.frames))
                        del waveform
                    decoders.picture(video[index, None], repeated, sink)
                del video, audio  # before the next are read
        return warnings
