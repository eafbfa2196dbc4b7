"""The matrix without ComfyUI: stock diffusers against `h3lean.optimize`, and the commands from start to exit.

    python -m benchmarks.library SCRATCH_FOLDER RESULTS.json [PART OF A CELL'S NAME ...]

Each cell changes one thing from the default clip on resident INT8 weights.
"""

from __future__ import annotations

import gc
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import hooks
from peft import LoraConfig

import h3lean
from h3lean.bench.in_diffusers import LINEARS, load
from h3lean.bench.measure import StepMeter
from h3lean.geometry import Clip
from h3lean.hosts.diffusers.vae_files import load_video_vae
from h3lean.units import GIB

from . import full_size
from .decode import noise
from .matrix import CELLS as SERVER_CELLS
from .matrix import DEFAULT
from .packing import scene_inputs
from .record import Results

CUDA = torch.device("cuda")
PATHS = {"stock": None, "lean": "auto", "kitchen": "kitchen"}
SEGMENT = Clip(640, 352, 56)
SIZES = ("default", "portrait", "odd token count")


@dataclass(frozen=True)
class Cell:
    clip: Clip = DEFAULT
    weights: str = "int8"
    blocks: int = 3
    lora: bool = False
    scene: str = "text"
    offloaded: bool = False
    in_fp8: bool = False
    from_file: bool = False  # our side comes from `load_transformer`


CELLS = {
    **{name: Cell(SERVER_CELLS[name].clip) for name in SIZES},
    "5 frames": Cell(Clip(512, 320, 5), blocks=12),
    "reference video with audio": Cell(scene="video"),
    "load_transformer": Cell(from_file=True),
    "PEFT LoRA": Cell(lora=True),
    "bf16": Cell(weights="bf16"),
    "bf16, group offloading": Cell(weights="bf16", offloaded=True),
    "fp8, layerwise casting": Cell(weights="bf16", in_fp8=True),
}
DECODES = [(weights, clip) for clip in (Clip(960, 544, 22), Clip(256, 256, 22)) for weights in ("fp16", "int8")]


def measure(call: Callable[[], Any], repeats: int = 2) -> dict[str, float]:
    with torch.no_grad():
        call()
        meter = StepMeter(CUDA)
        while len(meter.seconds) < repeats or sum(meter.seconds) < 0.3:
            meter(call)
    return {"seconds": round(min(meter.seconds), 4), "peak_gib": round(meter.peak_bytes / GIB, 3)}


def step(cell: Cell, tensors: dict[str, Any], kernels: str | None, file: Path) -> dict[str, float]:
    gc.collect()  # the last model, whose hooks refer to it
    model = h3lean.load_transformer(file) if kernels and cell.from_file else load(tensors, torch.bfloat16)
    arguments = scene_inputs(model, cell.clip, cell.scene)
    if cell.lora:
        model.add_adapter(LoraConfig(r=full_size.LORA_RANK, init_lora_weights=False, target_modules=LINEARS))
    if cell.in_fp8:
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    if cell.offloaded:
        hooks.apply_group_offloading(model.cpu(), CUDA, num_blocks_per_group=1, use_stream=True)
    if kernels:
        h3lean.optimize(model, kernels=kernels)
    return measure(lambda: model(**arguments), 5 if cell.offloaded else 2)  # two cannot show how copies vary


def steps(cell: Cell, base: Path) -> dict[str, Any]:
    tensors = full_size.model(cell.blocks, cell.weights)
    file = base / "models" / "diffusion_models" / "few.safetensors"
    return {path: step(cell, tensors, kernels, file) for path, kernels in PATHS.items()}


def decodes(file: Path, clip: Clip) -> dict[str, Any]:
    stock = load_video_vae(file, CUDA, torch.float16)
    latent = noise(clip.video_shape).to(CUDA)

    def decode(kernels: str | None) -> dict[str, float]:
        vae = h3lean.load_vae(file, kernels=kernels) if kernels else stock
        return measure(lambda: vae.decode(latent))

    return {path: decode(kernels) for path, kernels in PATHS.items()}


def command(*arguments: str | Path) -> dict[str, Any]:
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-m", "h3lean", *arguments], text=True)
    return {"seconds": round(time.perf_counter() - start, 1), "last_lines": output.splitlines()[-3:]}


def main(base: Path, output: Path, wanted: list[str]) -> None:
    def is_wanted(name: str) -> bool:
        return any(part in name for part in wanted or [""])

    results, vaes = Results(output), base / "models" / "vae"
    full_size.write_models(base, "vae", "diffusion_models/few")
    for name in filter(is_wanted, CELLS):
        results[name] = steps(CELLS[name], base)
    for weights, clip in DECODES:
        if is_wanted(name := f"decode {weights} {clip}"):
            results[name] = decodes(vaes / f"{weights}.safetensors", clip)

    latent = h3lean.save_latent(base / "clip.h3latent", noise(SEGMENT.video_shape), noise(SEGMENT.audio_shape))
    files = "--vae", vaes / "int8.safetensors", "--audio-vae", vaes / "audio.safetensors", "-o", base / "clip.mp4"
    commands = {"h3lean plan": ("--vram", "12"), "h3lean inspect": (latent,), "h3lean decode": (latent, latent, *files)}
    for name in filter(is_wanted, commands):
        results[name] = command(name.split()[1], *commands[name])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), sys.argv[3:])
