"""The part of `h3lean doctor` that needs torch: each card's kernels, and one block beside stock."""

from __future__ import annotations

import gc
import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..backends.select import Backends, Platform, exact_attention
from ..bench import synthetic
from ..bench.measure import StepMeter, native_dtype
from ..bench.modes import MODES, Mode
from ..bench.subjects import find_host, measure_mode
from ..geometry import ROTATION, Clip, Widths
from ..parallel import cards
from ..settings import Settings
from ..units import GIB
from ..weights.layers import Layer

CLIP = Clip(864, 480, 56)  # so short that stock fits an 8 GB card in float32
RECIPE, STEPS = synthetic.Recipe(blocks=1), 3
HOPPER_ATTENTIONS = "exact", "int8", "sparse", "vsa"


def examine(comfyui: Path | None) -> dict[str, Any]:
    """A host that fails is a finding, so that the rest is still printed."""
    subject_class, host, gpus = None, None, cards.visible()
    block: dict[str, Any] = {"skipped": "torch sees no GPU"}
    try:
        subject_class, host = find_host(comfyui)
        if comfyui:
            importlib.import_module("comfy.quant_ops")  # which turns comfy-kitchen's backends on and off
    except Exception as error:
        block = {"skipped": f"stock needs diffusers, or ComfyUI's folder after --comfyui ({cause(error)})"}
        subject_class = None
    described = [describe(device) for device in gpus or [torch.device("cpu")]]
    if subject_class and gpus:
        try:
            block = one_block(subject_class, gpus[0], several=len(gpus) > 1)
        except Exception as error:
            block = {"skipped": cause(error)}
    return {"host": host, "cards": described, "block": block}


def describe(device: torch.device) -> dict[str, Any]:
    """As for the templates' INT8 model."""
    backends = Backends(Settings(), device, native_dtype(device), Widths())
    platform, name = backends.platform, "no GPU"
    layers = [Layer.of(synthetic.store(torch.ones(ROTATION, ROTATION), "int8"), None, 0, 0)]
    if platform.capability:
        free, total = torch.cuda.mem_get_info(device)
        name = f"{torch.cuda.get_device_name(device)}, {total / GIB:.1f} GiB, of which {free / GIB:.1f} are free"
    return {
        "device": str(device),
        "name": name,
        "capability": list(platform.capability or ()),
        "cuda": torch.version.cuda if platform.is_nvidia else None,
        "self_tests": {
            name: f"off, as {why}" if why else "passed" for name, why in _self_tests(platform, layers).items()
        },
        "backend": backends.describe(layers),
        "attention": exact_attention(platform).name,
        "kitchen": {
            "compiled kernels": platform.has_compiled_kitchen,
            "INT8 attention": platform.has_kitchen_int8_attention,
            "sparse attention": bool(platform.capability and platform.has_kitchen_sol_attn),
        },
    }


def _self_tests(platform: Platform, layers: list[Layer]) -> dict[str, str | None]:
    in_vae = Platform(platform.device, torch.float16)
    platform.test_together(HOPPER_ATTENTIONS, [False, True])
    reasons = {
        "Triton": platform.why_no_triton(),
        "Triton for VSA": platform.why_no_triton_cubes(),
        "Triton for merged LoRAs": replace(platform, dtype=torch.bfloat16).why_no_triton_merge(),
        "Triton for the VAE's encoder": in_vae.why_no_triton_encoder(),
    }
    if platform.is_nvidia and not platform.has_compiled_kitchen:
        reasons["comfy-kitchen's Triton product"] = platform.why_no_triton_product()
    if platform.capability == (9, 0):
        reasons["Hopper products"] = platform.why_no_hopper_matmul()
        reasons["Hopper products with a LoRA"] = platform.why_no_hopper_matmul(with_lora=True)
        reasons |= {f"Hopper {kind} attention": platform.why_no_hopper_attention(kind) for kind in HOPPER_ATTENTIONS}
        reasons["Hopper VAE"] = in_vae.why_no_hopper_decoder(layers)
    return reasons


def one_block(
    subject_class: Any, device: torch.device, several: bool, recipe: synthetic.Recipe = RECIPE, clip: Clip = CLIP
) -> dict[str, Any]:
    tensors = synthetic.checkpoint(recipe, device)
    tensors = {name: each for name, each in tensors.items() if not name.startswith("token_refiner.blocks.")}
    try:
        reference = subject_class(synthetic.in_float32(tensors), torch.float32)
        expected = reference.sample(clip, STEPS, None, "default", StepMeter(device))
    except torch.OutOfMemoryError:
        expected = None
    reference = None
    gc.collect()  # a host's model refers to itself
    modes = {name: MODES[name] for name in ("stock", "lean", "lowest")}
    if several:
        modes["shared"] = Mode(Settings(devices="auto", min_sequence_length=0))
    subject = subject_class(tensors, native_dtype(device))
    rows = {name: measure_mode(subject, device, clip, mode, 1, STEPS, expected)[0] for name, mode in modes.items()}
    return {"tokens": clip.tokens + synthetic.TEXT_TOKENS, "modes": rows}


def cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
