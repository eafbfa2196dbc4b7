"""A saved audio-video latent. The file is a superset of Myang's version 1."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import __version__
from ..errors import CheckpointError
from ..files import expanded
from ..geometry import AUDIO_CHANNELS, FRAME_STEP, VIDEO_CHANNELS, Clip
from . import container, kinds, origin, tree
from .container import VERSION
from .names import MOST_FRAMES, SEGMENTS

MARK = "h3_pass1_version"
TENSORS = {
    "video": "video_latent",
    "audio": "audio_latent",
    "video_mask": "video_noise_mask",
    "audio_mask": "audio_noise_mask",
}
CORE_TENSOR = "latent_tensor"
OURS, MYANG, PAIR, CORE = "h3lean", "Myang", "video and audio pair", "ComfyUI .latent"
NUMBERED = OURS, MYANG  # the formats that hold a version, a segment and a label
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
WHOLE = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64  # for masks


@dataclass(frozen=True, eq=False)
class Latent:
    """Normalised, as it leaves ComfyUI's sampler: video `[B, 24, T, H/16, W/16]` and audio `[B, 32, 2, A]`."""

    video: Tensor
    audio: Tensor | None = None
    video_mask: Tensor | None = None
    audio_mask: Tensor | None = None
    segment: int = 1
    label: int = 0  # the frame count to write, if not the true one
    extras: dict[str, Any] = field(default_factory=dict)  # a ComfyUI latent's other entries
    origin: dict[str, Any] = field(default_factory=dict)
    format: str = OURS
    verified: bool = False  # whether it came from a file with a checksum

    @staticmethod
    def of_sound(audio: Tensor) -> Latent:
        return Latent(audio.new_empty(len(audio), VIDEO_CHANNELS, 0, 0, 0), audio)

    @property
    def streams(self) -> tuple[Tensor, Tensor | None]:
        return self.video, self.audio

    @property
    def has_picture(self) -> bool:
        return self.audio is None or self.video.shape[2:] != (0, 0, 0)

    @property
    def clip(self) -> Clip:
        return Clip.of_latent(*self.video.shape[2:])

    @property
    def written_label(self) -> int:
        return self.label or (self.clip.frames if self.has_picture else 0)

    @property
    def tensors(self) -> dict[str, Tensor]:
        parts = {name: getattr(self, part) for part, name in TENSORS.items() if part != "video" or self.has_picture}
        return {name: tensor for name, tensor in parts.items() if tensor is not None}

    def digest(self) -> str:
        """Of the sample itself, whenever and however it was saved."""
        tensors = self.tensors
        extras = tree.pack(dict(sorted(self.extras.items())), tensors)
        value = hashlib.sha256(repr(extras).encode())
        for piece in container.pieces(tensors):
            value.update(piece)
        return value.hexdigest()[:12]


def save(path: str | os.PathLike[str], latent: Latent, keep_as: Path | None = None) -> Path:
    path = expanded(path)
    with explained(f"{path} was not saved"):
        check(latent)
        tensors = latent.tensors
        numbers = {MARK: VERSION, "segment_index": latent.segment, "frames": latent.written_label}
        tensors.update({name: torch.tensor([number], dtype=torch.int32) for name, number in numbers.items()})
        extras = tree.pack(latent.extras, tensors)
    saved = datetime.now(timezone.utc).isoformat(timespec="seconds")
    record = {"origin": {**latent.origin, "saved": saved, "h3lean": __version__}, "extras": extras}
    container.write(path, tensors, record, keep_as)
    return path


def load(
    path: str | os.PathLike[str],
    segment: int = 0,
    expected_frames: int = 0,
    nest: tree.Nest = tuple,
    needs_picture: bool = True,
) -> Latent:
    """On the CPU. A `segment` or `expected_frames` of 0 takes any."""
    path = expanded(path)
    contents = container.read(path, _wanted)
    with explained(f"{path} cannot be loaded"):
        latent = _numbered(contents, nest) if MARK in contents.tensors else _plain(contents)
        check(latent)
        if not latent.has_picture and (needs_picture or expected_frames):
            raise CheckpointError("it holds sound alone, and no video")
        if segment not in (0, latent.segment) and latent.format in NUMBERED:
            raise CheckpointError(f"it holds segment {latent.segment}, not {segment}")
        # Myang's label is whatever its user typed, by default 125 for a clip of 124. One that is far off is no guard.
        frames = latent.clip.frames
        if expected_frames not in (0, frames, latent.label if abs(latent.label - frames) < FRAME_STEP else frames):
            raise CheckpointError(f"it holds {frames} frames, not {expected_frames}. An expected_frames of 0 takes any")
    return latent


def _wanted(names: list[str]) -> list[str]:
    """Decided from the header, so that a model file is never read."""
    if MARK in names:
        return names
    for wanted in (["video", "audio"], [CORE_TENSOR]):
        if set(wanted) <= set(names):
            return wanted
    raise CheckpointError(kinds.by_tensors(names))


def _numbered(contents: container.Contents, nest: tree.Nest) -> Latent:
    tensors, record, _ = contents
    if (version := _number(tensors, MARK)) != VERSION:
        raise CheckpointError(container.unknown_version(version))
    parts: dict[str, Any] = {part: tensors.get(name) for part, name in TENSORS.items()}
    if parts["video"] is None and parts["audio"] is not None and record:
        parts["video"] = Latent.of_sound(parts["audio"]).video
    latent = Latent(**parts, segment=_number(tensors, "segment_index"), label=_number(tensors, "frames"))
    if not record:
        if latent.audio is None:  # only our own files may lack it
            raise CheckpointError("it has no audio tensor")
        return replace(latent, format=MYANG)
    extras, source = tree.unpack(record.get("extras"), tensors, nest), record.get("origin")
    if not (isinstance(extras, dict) and isinstance(source, dict)):
        raise CheckpointError("its record is malformed")
    return replace(latent, extras=extras, origin=source, verified=True)


def _plain(contents: container.Contents) -> Latent:
    tensors, _, metadata = contents
    if CORE_TENSOR not in tensors:
        return Latent(tensors["video"], tensors["audio"], origin=origin.of_metadata(metadata), format=PAIR)
    stream = tensors[CORE_TENSOR]
    if not is_sound(stream) and (stream.ndim != 5 or stream.shape[1] != VIDEO_CHANNELS):
        raise CheckpointError(f"it is ComfyUI's latent of another model, with the shape {list(stream.shape)}")
    latent = Latent.of_sound(stream) if is_sound(stream) else Latent(stream)
    return replace(latent, origin=origin.of_metadata(metadata), format=CORE)


def is_sound(stream: Any) -> bool:
    return isinstance(stream, Tensor) and stream.ndim == 4 and stream.shape[1:3] == (AUDIO_CHANNELS, 2)


@contextmanager
def explained(outcome: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{outcome}: {error}.") from None


def _number(tensors: dict[str, Tensor], name: str) -> int:
    tensor = tensors.get(name)
    if tensor is None or tensor.numel() != 1 or tensor.dtype not in (torch.int32, torch.int64):
        raise CheckpointError(f"its `{name}` is missing or not one integer")
    return int(tensor)


def check(latent: Latent) -> None:
    if not isinstance(latent.segment, int) or latent.segment not in SEGMENTS:
        raise CheckpointError(f"segments run from {SEGMENTS[0]} to {SEGMENTS[-1]}, and this is {latent.segment}")
    if not isinstance(latent.label, int) or not 0 <= latent.label <= MOST_FRAMES:
        raise CheckpointError(f"its frame label {latent.label} is not between 1 and {MOST_FRAMES:,}")
    if not isinstance(latent.video, Tensor) or latent.has_picture:
        _check_stream("video", latent.video, ("B", VIDEO_CHANNELS, "T", "H", "W"))
    if latent.audio is not None:
        _check_stream("audio", latent.audio, (len(latent.video), AUDIO_CHANNELS, 2, "A"))
    if latent.audio_mask is not None and (latent.video_mask is None or latent.audio is None):
        raise CheckpointError("it has an audio mask without the audio or without a video mask")
    for name, tensor in latent.tensors.items():
        if not isinstance(tensor, Tensor) or not (tensor.dtype in FLOATS or tensor.dtype in WHOLE):
            raise CheckpointError(f"its `{name}` is not a tensor of ordinary numbers")
        if not container.is_finite(tensor):
            raise CheckpointError(f"its `{name}` holds NaN or infinity")


def _check_stream(name: str, tensor: Any, shape: tuple[int | str, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise CheckpointError(f"it has no {name} tensor")
    fits = tensor.ndim == len(shape) and all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    )
    if not fits or tensor.dtype not in FLOATS:
        wanted = ", ".join(map(str, shape))
        raise CheckpointError(f"its {name} is {tensor.dtype} {list(tensor.shape)}, where H3 has floats [{wanted}]")
