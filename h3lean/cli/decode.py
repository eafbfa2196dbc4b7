"""`h3lean decode`: finish a saved run without ComfyUI."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from .. import load_latent, optimize
from ..errors import DoesNotFitError, UnsupportedError
from ..hosts.diffusers.vae_files import load_audio_vae, load_video_vae
from ..hosts.diffusers.video import decoders
from ..store.names import spans_of
from ..vae.encodings import encoding_for
from ..vae.film import Film, Segment
from ..weights.formats import is_quantized
from .outputs import require_replaceable


def run(
    files: list[Path],
    vae: Path,
    audio_vae: Path | None,
    output: Path,
    force: bool,
    format: str | None,
    crf: float,
    overlap_frames: int,
    allow_gaps: bool,
    device: str | None,
) -> None:
    encoding_for(output, format, crf)
    require_replaceable(output, force, inputs=[*files, vae, *filter(None, [audio_vae])])
    place = _device(device)
    numbers, segments = zip(*map(_checked, files), strict=True)
    if not allow_gaps:
        _refuse_gaps(numbers)
    film = Film(segments, overlap_frames)
    if film.has_audio != (audio_vae is not None):
        lack = "no --audio-vae was given" if audio_vae is None else "no audio was saved with it"
        print(f"h3lean: the video will be silent, because {lack}.", file=sys.stderr)
    try:
        sound = load_audio_vae(audio_vae, place) if audio_vae and film.has_audio else None
        picture = optimize(_video_vae(vae, place))
        print(f"Decoding {', '.join(str(each.clip) for each in film.segments)} on {place}.", flush=True)
        film.write(output, decoders(picture, sound), format, crf)
    except torch.OutOfMemoryError as error:
        raise DoesNotFitError(f"{place} ran out of memory. Close ComfyUI to free it, or add --device cpu.") from error
    print(f"Wrote {film.frames} frames to {output}")


def _checked(file: Path) -> tuple[int, Segment]:
    """With its number. The file is read again in its turn, so that a film of any length takes the same memory."""
    latent = load_latent(file)
    segment = Segment.checked(str(file), lambda: latent.streams)
    return latent.segment, replace(segment, read=lambda: load_latent(file).streams)


def _refuse_gaps(segments: Sequence[int]) -> None:
    if missing := sorted(set(range(min(segments), max(segments))) - set(segments)):
        raise UnsupportedError(f"The files lack segment {spans_of(missing)}. Add --allow-gaps to join them anyway.")


def _video_vae(path: Path, device: torch.device) -> Any:
    if device.type != "cpu":
        return load_video_vae(path, device, torch.float16)
    vae = load_video_vae(path, device, torch.float32)
    for module in vae.modules():
        if is_quantized(getattr(module, "weight", None)):  # torch's INT8 product is 60 times slower on some CPUs
            module.weight = torch.nn.Parameter(module.weight.dequantize(), requires_grad=False)
    return vae


def _device(name: str | None) -> torch.device:
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = (name or ("cuda" if cards else "cpu")).strip().lower()
    name = "cuda:0" if name == "cuda" else name
    if name not in (known := [*cards, "cpu"]):
        raise UnsupportedError(f"There is no device {name}. This machine has: {', '.join(known)}.")
    if name in cards:
        torch.cuda.set_device(name)
    return torch.device(name)
