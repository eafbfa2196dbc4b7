"""`h3lean decode`: finish a saved run without ComfyUI."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch

from .. import load_latent, optimize
from ..errors import DoesNotFitError, UnsupportedError
from ..hosts.diffusers.vae_files import load_audio_vae, load_video_vae
from ..hosts.diffusers.video import decode_to_file
from ..weights.formats import is_quantized


def run(file: Path, vae: Path, audio_vae: Path | None, output: Path, device: str | None) -> None:
    if output.suffix.lower() != ".mp4" or output.is_dir():
        raise UnsupportedError(f"The output, {output}, must be a file whose name ends in .mp4.")
    place, latent = _device(device), load_latent(file)
    if (latent.audio is None) != (audio_vae is None):
        lack = "no --audio-vae was given" if audio_vae is None else f"{file.name} holds no audio"
        print(f"h3lean: the video will be silent, because {lack}.", file=sys.stderr)
    try:
        sound = load_audio_vae(audio_vae, place) if audio_vae and latent.audio is not None else None
        picture = optimize(_video_vae(vae, place))
        print(f"Decoding {latent.clip} on {place}.", flush=True)
        frames = decode_to_file(picture, sound, latent.video, latent.audio, output)
    except torch.OutOfMemoryError as error:
        raise DoesNotFitError(f"{place} ran out of memory. Close ComfyUI to free it, or add --device cpu.") from error
    print(f"Wrote {frames} frames to {output}")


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
