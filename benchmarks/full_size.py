"""Model files of the released sizes, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from h3lean.bench import synthetic, synthetic_vae

from . import qwen
from .comfy_server import write_model

LORA_RANK = 128


def model(blocks: int, weights: str = "int8", **more: Any) -> dict[str, Any]:
    return synthetic.checkpoint(synthetic.Recipe(blocks=blocks, weights=weights, **more), "cuda")


def in_fp8(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    stored, marker = dict(tensors), torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    for name, weight in tensors.items():
        layer = name.removesuffix(".weight")
        if layer.startswith("blocks.") and layer.endswith(synthetic.LINEARS):
            scale = weight.abs().max().float() / 440
            stored[name] = (weight / scale).to(torch.float8_e4m3fn)
            stored[f"{layer}.weight_scale"], stored[f"{layer}.comfy_quant"] = scale, marker.clone()
    return stored


def lora(blocks: int) -> dict[str, torch.Tensor]:
    """Every block gets the same one, which costs the same as any other."""
    first = synthetic.lora(model(1), synthetic.LINEARS, LORA_RANK)
    return {
        name.replace("blocks.0.", f"blocks.{index}."): tensor.bfloat16()
        for index in range(blocks)
        for name, tensor in first.items()
    }


FILES: dict[str, Callable[[], dict[str, Any]]] = {
    "diffusion_models/full": lambda: model(50, text_width=qwen.Sizes.width),
    "diffusion_models/few": lambda: model(3),
    "diffusion_models/four": lambda: model(4),
    "diffusion_models/four gated": lambda: model(4, gated=True),
    "diffusion_models/bf16": lambda: model(3, "bf16"),
    "diffusion_models/fp8": lambda: in_fp8(model(3, "bf16")),
    "text_encoders/nvfp4": lambda: qwen.checkpoint(qwen.Sizes(), "nvfp4", "cuda"),
    "loras/full": lambda: lora(50),
    "loras/few": lambda: lora(3),
    "vae/fp16": lambda: synthetic_vae.video_vae(synthetic_vae.VideoRecipe(weights="fp16"), "cuda"),
    "vae/int8": lambda: synthetic_vae.video_vae(synthetic_vae.VideoRecipe(weights="int8"), "cuda"),
    "vae/audio": lambda: synthetic_vae.audio_vae(synthetic_vae.AudioRecipe(), "cuda"),
}


def write_models(base: Path, *beginnings: str) -> None:
    """Those of FILES whose names begin so, unless they are there already."""
    with ThreadPoolExecutor() as writers:
        jobs = [
            writers.submit(write_model, base, *name.split("/"), make())
            for name, make in FILES.items()
            if name.startswith(beginnings) and not (base / "models" / f"{name}.safetensors").exists()
        ]
    for job in jobs:
        job.result()
    torch.cuda.empty_cache()
