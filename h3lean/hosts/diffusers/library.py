"""What `h3lean.optimize` and the loaders do with each kind of thing that they are given."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from diffusers import ModularPipeline

from ...backends.select import Platform
from ...errors import UnsupportedError
from ...settings import Settings
from ..modules import uncompiled
from .transformer import is_transformer, make_lean, require_schedule
from .transformer_files import load_stock_transformer
from .vae import is_video_vae, make_lean_vae
from .vae_files import load_either_vae


def optimize(target: Any, settings: Settings, scheduler: Any) -> None:
    target = uncompiled(target)
    if isinstance(target, ModularPipeline):
        _optimize_pipeline(target, settings, scheduler or getattr(target, "scheduler", None))
    elif is_video_vae(target):
        make_lean_vae(target, settings)
    elif is_transformer(target):
        make_lean(target, settings, scheduler)
    else:
        raise UnsupportedError(
            f"h3lean.optimize takes diffusers' H3 pipeline, transformer or video VAE, not a {type(target).__name__}."
        )


def _optimize_pipeline(pipeline: Any, settings: Settings, scheduler: Any) -> None:
    parts = list(map(uncompiled, pipeline.components.values()))
    if not any(map(is_transformer, parts)):
        raise UnsupportedError(f"This {type(pipeline).__name__} holds no H3 transformer. Load its components first.")
    for transformer in filter(is_transformer, parts):
        make_lean(transformer, settings, scheduler)
    devices = "disabled" if settings.devices == "distributed" else settings.devices  # each rank decodes by itself
    for vae in filter(is_video_vae, parts):
        make_lean_vae(vae, Settings(kernels=settings.kernels, devices=devices))


def load_transformer(path: Path, device: Any, dtype: torch.dtype | None, settings: Settings, scheduler: Any) -> Any:
    require_schedule(settings, scheduler)  # before the long wait
    # Even weights that wait on the CPU will compute on a card.
    capability = Platform(_device(None if _device(device).type == "cpu" else device), torch.bfloat16).capability
    in_fp16 = settings.precision == "fp16" or (capability is not None and capability < (8, 0))
    model = load_stock_transformer(path, _device(device), dtype or (torch.float16 if in_fp16 else torch.bfloat16))
    make_lean(model, settings, scheduler)
    return model


def load_vae(path: Path, device: Any, dtype: torch.dtype | None, settings: Settings) -> Any:
    vae = load_either_vae(
        path, _device(device), dtype or (torch.float16 if torch.cuda.is_available() else torch.float32)
    )
    if is_video_vae(vae):
        make_lean_vae(vae, settings)
    return vae


def _device(device: Any) -> torch.device:
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
