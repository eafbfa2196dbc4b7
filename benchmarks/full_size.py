"""Model files of the released sizes, with random weights."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from h3lean import synthetic, synthetic_vae

from .comfy_server import write_model


def in_fp8(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    stored, marker = dict(tensors), torch.tensor(list(b'{"format": "float8_e4m3fn"}'), dtype=torch.uint8)
    for name, weight in tensors.items():
        layer = name.removesuffix(".weight")
        if layer.startswith("blocks.") and layer.endswith(synthetic.LINEARS):
            scale = weight.abs().max().float() / 440
            stored[name] = (weight / scale).to(torch.float8_e4m3fn)
            stored[f"{layer}.weight_scale"], stored[f"{layer}.comfy_quant"] = scale, marker.clone()
    return stored


def write_models(base: Path) -> None:
    """Unless they are there already."""
    if (base / "models" / "loras" / "full.safetensors").exists():
        return
    with ThreadPoolExecutor() as writers:
        files = {
            ("diffusion_models", name): synthetic.checkpoint(synthetic.Recipe(blocks=blocks), "cuda")
            for name, blocks in (("full", 50), ("few", 3))
        }
        files["diffusion_models", "bf16"] = synthetic.checkpoint(synthetic.Recipe(blocks=3, weights="bf16"), "cuda")
        files["diffusion_models", "fp8"] = in_fp8(files["diffusion_models", "bf16"])
        for weights in ("fp16", "int8"):
            files["vae", weights] = synthetic_vae.video_vae(synthetic_vae.VideoRecipe(weights=weights), "cuda")
        files["vae", "audio"] = synthetic_vae.audio_vae(synthetic_vae.AudioRecipe(), "cuda")
        list(writers.map(lambda name: write_model(base, *name, files[name]), files))
    for name in ("few", "full"):
        write_model(base, "loras", name, synthetic.lora(files["diffusion_models", name], synthetic.LINEARS))
    files.clear()
    torch.cuda.empty_cache()
