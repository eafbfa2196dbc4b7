"""`h3lean demo`: a seeded miniature H3, sampled by diffusers alone and through h3lean, then decoded to a file."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from ..bench import synthetic, synthetic_vae
from ..bench.in_diffusers import DiffusersSubject
from ..bench.measure import StepMeter, native_dtype, print_table
from ..compare import relative_error
from ..geometry import Clip, Widths
from ..hosts.diffusers.vae_files import load_audio_vae, load_video_vae
from ..hosts.diffusers.video import decode_to_file
from ..settings import Settings
from ..units import MIB
from ..vae.encodings import encoding_for
from .outputs import require_replaceable

WIDTHS = Widths(hidden=512, heads=8, ffn=1536)
STEPS = 2


def run(output: Path, force: bool) -> None:
    encoding_for(output)
    require_replaceable(output, force)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = native_dtype(device)
    clip = Clip(1344, 768, 124) if device.type == "cuda" else Clip(448, 256, 107)
    # So small a model would fit in one piece, so the demo asks for the cuts that a real one gets.
    settings = Settings(heads_per_group=2, chunk_tokens=8192 if device.type == "cuda" else 512)
    print(f"Sampling a miniature H3 with random weights: {clip}, {STEPS} steps, {dtype} on {device}.\n", flush=True)

    tensors = synthetic.checkpoint(synthetic.Recipe(WIDTHS, blocks=2, weights="bf16"), device)
    subject = DiffusersSubject(tensors, dtype)
    rows, results = [["", "seconds a step", "peak activations"]], []
    for name, choice in (("stock", None), ("h3lean", settings)):
        meter = StepMeter(device)
        results.append(subject.sample(clip, STEPS, choice, "default", meter))
        rows.append([name, f"{meter.seconds[-1]:.3f}", f"{meter.peak_bytes / MIB:.0f} MiB"])
    print_table(rows)
    video, audio = (relative_error(lean, stock) for stock, lean in zip(*results, strict=True))
    print(f"\nRelative difference from stock: video {video:.1e}, audio {audio:.1e}")
    _write_video(results[-1], clip, output)


def _write_video(tokens: list[Tensor], clip: Clip, output: Path) -> None:
    video_tokens, audio_tokens = tokens
    device, (_, channels, frames, height, width) = video_tokens.device, clip.video_shape
    patches = video_tokens.view(1, frames, height // 2, width // 2, channels, 2, 2)
    video = patches.permute(0, 4, 1, 2, 5, 3, 6).reshape(clip.video_shape)
    audio = audio_tokens.transpose(1, 2).reshape(clip.audio_shape)
    # In float32, which spares the demo the compiling of the VAE's kernels.
    vae = load_video_vae(synthetic.in_float32(synthetic_vae.video_vae(synthetic_vae.MINIATURE)), device, torch.float32)
    audio_vae = load_audio_vae(synthetic_vae.audio_vae(synthetic_vae.MINIATURE_AUDIO), device)
    written = decode_to_file(vae, audio_vae, video, audio, output)
    print(f"Wrote {written} frames to {output}. With random weights, picture and sound are noise.")
