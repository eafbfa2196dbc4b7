"""Seeded random H3 checkpoints, for the demo, the benchmarks and the tests.

The last block has the outliers published for the real model's: four loud K
channels, a large K mean, and a few heads whose logits range past 100.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..geometry import AUDIO_CHANNELS, VIDEO_CHANNELS, Widths

LOUD_CHANNELS = [82, 34, 67, 19]
LOUD_GAINS = [37.0, 20.0, 15.0, 12.0]
LINEARS = ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")
TEXT_TOKENS = 256
TIME_WIDTH = 8


@dataclass(frozen=True)
class Recipe:
    widths: Widths = field(default_factory=Widths)
    blocks: int = 50
    weights: str = "int8"  # of the blocks' linears: int8 (ConvRot) or bf16
    text_width: int = 64
    gated: bool = False  # with FastH3's gate for VSA


MINIATURE = Recipe(Widths(hidden=256, heads=4, ffn=512), blocks=2)


def checkpoint(recipe: Recipe, device: torch.device | str = "cpu") -> dict[str, Any]:
    """Tensors under the names of ComfyUI's pruned checkpoints. INT8 weights are comfy-kitchen tensors."""
    generator = torch.Generator(device).manual_seed(0)
    widths, hidden = recipe.widths, recipe.widths.hidden
    tensors: dict[str, Any] = {}

    def normal(*shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=device).normal_(mean, std, generator=generator)

    def add_linear(name: str, outputs: int, inputs: int, dtype: torch.dtype, std: float = 1.0) -> None:
        tensors[f"{name}.weight"] = normal(outputs, inputs, std=std * inputs**-0.5).to(dtype)
        tensors[f"{name}.bias"] = normal(outputs, std=0.3).to(dtype)

    def add_block(name: str, weights: str, outliers: bool = False) -> None:
        norms = {"norm1": hidden, "norm2": hidden, "attn.q_norm": widths.head_dim, "attn.k_norm": widths.head_dim}
        gains = {norm: normal(width, mean=1.3 if "attn" in norm else 1.0, std=0.1) for norm, width in norms.items()}
        shapes = (3 * widths.inner, hidden), (hidden, widths.inner), (2 * widths.ffn, hidden), (hidden, widths.ffn)
        matrices = {each: normal(*shape, std=shape[1] ** -0.5) for each, shape in zip(LINEARS, shapes, strict=True)}
        _, keys, values = matrices["attn.qkv_proj"].view(3, widths.heads, widths.head_dim, hidden)
        values *= normal(widths.heads, 1, 1, mean=0.5, std=0.5).exp()
        if outliers:
            gains["attn.k_norm"][LOUD_CHANNELS] = torch.tensor(LOUD_GAINS, device=device)
            gains["attn.q_norm"][LOUD_CHANNELS] = 3.0
            keys[:, LOUD_CHANNELS] *= 0.35
            keys[::14, LOUD_CHANNELS] *= 8
        tensors.update({f"{name}.{norm}.weight": gain.bfloat16() for norm, gain in gains.items()})
        tensors.update({f"{name}.{each}.weight": store(matrix, weights) for each, matrix in matrices.items()})

    for index in range(recipe.blocks):
        add_block(f"blocks.{index}", recipe.weights, outliers=index == recipe.blocks - 1)
        add_linear(f"blocks.{index}.adaln_proj.linear", 18 * hidden, TIME_WIDTH, torch.float32, std=0.3)
        # A shift as large as the signal gives every key the same large mean.
        tensors[f"blocks.{index}.adaln_proj.linear.bias"].view(3, 6, hidden)[:, 0] *= 3
    add_block("token_refiner.blocks.0", "bf16")
    add_linear("condition_proj", hidden, recipe.text_width, torch.bfloat16)
    add_linear("final_layer.adaln_proj.linear", 2 * hidden, TIME_WIDTH, torch.float32, std=0.3)
    for stream, channels in (("video", 4 * VIDEO_CHANNELS), ("audio", AUDIO_CHANNELS)):
        add_linear(f"{stream}_patch_proj", hidden, channels, torch.float32)
        add_linear(f"final_layer.{stream}_out", channels, hidden, torch.float32)
    for norm in ("token_refiner.final_norm", "final_layer.norm"):
        tensors[f"{norm}.weight"] = normal(hidden, mean=1.0, std=0.1).bfloat16()
    tensors["adaln_t_table"] = torch.cos(torch.linspace(0, 1, 1025)[:, None] * torch.arange(TIME_WIDTH)).to(device)
    tensors["rope.inv_freq"] = 10000.0 ** -(torch.arange(16, device=device) / 16)
    for index in range(recipe.blocks * recipe.gated):  # drawn last, so that the rest is the ungated model
        gate = normal(widths.inner, hidden, std=0.5 * hidden**-0.5)
        tensors[f"blocks.{index}.attn.to_gate_compress.weight"] = store(gate, recipe.weights)
    return tensors


def store(matrix: Tensor, weights: str) -> Any:
    if weights == "bf16":
        return matrix.bfloat16()
    return QuantizedTensor.from_float(matrix.bfloat16(), "TensorWiseINT8Layout", per_channel=True, convrot=True)


def in_float32(tensors: dict[str, Any]) -> dict[str, Tensor]:
    """The same model with nothing left to round: the reference that errors are measured against."""
    return {name: tensor.to(torch.float32).dequantize() for name, tensor in tensors.items()}


def as_stored(tensors: dict[str, Any]) -> dict[str, Tensor]:
    """Plain tensors, as an `int8_convrot` file holds them."""
    marker = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}).encode()
    stored = dict(tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, QuantizedTensor):
            stored.update(tensor.state_dict(name))
            stored[name.removesuffix("weight") + "comfy_quant"] = torch.tensor(list(marker), dtype=torch.uint8)
    return stored


def text_states(width: int, tokens: int = TEXT_TOKENS, sinks: bool = True) -> Tensor:
    """Conditioning whose first rows, like the real model's attention sinks, reach the millions."""
    states = torch.randn(1, tokens, width, generator=torch.Generator().manual_seed(1))
    if sinks:
        states[0, :2, ::97] *= 2e6
    return states.bfloat16().float()


def lora(tensors: dict[str, Any], layers: tuple[str, ...], rank: int = 4) -> dict[str, Tensor]:
    """A strong LoRA on those `layers` of every block, under ComfyUI's names."""
    generator, result = torch.Generator().manual_seed(3), {}
    for name, weight in tensors.items():
        layer = name.removesuffix(".weight")
        if name.startswith("blocks.") and layer.endswith(layers):
            down = torch.randn(rank, weight.shape[1], generator=generator) * weight.shape[1] ** -0.5
            up = torch.randn(len(weight), rank, generator=generator) * (0.6 * rank**-0.5)
            result.update(
                {f"diffusion_model.{layer}.lora_A.weight": down, f"diffusion_model.{layer}.lora_B.weight": up}
            )
    return result
