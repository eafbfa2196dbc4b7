"""Model files of the released sizes, with random weights."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from h3lean import synthetic, synthetic_vae

from .comfy_server import write_model


def write_models(base: Path) -> None:
    """Unless they are there already."""
    if (base / "models" / "loras" / "lora.safetensors").exists():
        return
    with ThreadPoolExecutor() as writers:
        files = {
            ("diffusion_models", name): synthetic.checkpoint(synthetic.Recipe(blocks=blocks), "cuda")
            for name, blocks in (("full", 50), ("few", 3))
        }
        for weights in ("fp16", "int8"):
            files["vae", weights] = synthetic_vae.video_vae(synthetic_vae.VideoRecipe(weights=weights), "cuda")
        files["vae", "audio"] = synthetic_vae.audio_vae(synthetic_vae.AudioRecipe(), "cuda")
        list(writers.map(lambda name: write_model(base, *name, files[name]), files))
    write_model(base, "loras", "lora", synthetic.lora(files["diffusion_models", "full"], synthetic.LINEARS))
    files.clear()
    torch.cuda.empty_cache()
