"""Seeded random checkpoints of H3's two VAEs, under the names of ComfyUI's files."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..geometry import AUDIO_CHANNELS, PIXELS_PER_LATENT, VAE_ENCODER_WIDTHS, VAE_HEAD_DIM, VIDEO_CHANNELS
from .synthetic import store

LINEARS = ("attn.to_qkv", "attn.to_out", "ff.w1", "ff.w2")


@dataclass(frozen=True)
class VideoRecipe:
    layers: int = 36
    heads: int = 32
    weights: str = "int8"  # of the decoder blocks' linears: int8 (ConvRot) or fp16
    encoder_widths: tuple[int, ...] = VAE_ENCODER_WIDTHS
    encoder_blocks: int = 2


@dataclass(frozen=True)
class AudioRecipe:
    encoder_width: int = 64
    width: int = 2048
    decoder_width: int = 1024


MINIATURE = VideoRecipe(layers=2, heads=4, encoder_widths=(32, 32, 32, 32, 32, 64), encoder_blocks=1)
MINIATURE_AUDIO = AudioRecipe(encoder_width=4, width=256, decoder_width=128)


class _Builder:
    def __init__(self, device: torch.device | str, dtype: torch.dtype) -> None:
        self.generator, self.dtype = torch.Generator(device).manual_seed(0), dtype
        self.tensors: dict[str, Any] = {}

    def normal(self, name: str, *shape: int, mean: float = 0.0, std: float = 0.1) -> None:
        values = torch.empty(shape, device=self.generator.device).normal_(mean, std, generator=self.generator)
        self.tensors[name] = values.to(self.dtype)

    def layer(self, name: str, outputs: int, *inputs: int, gain: float = 1.0, bias: bool = True) -> None:
        self.normal(f"{name}.weight", outputs, *inputs, std=gain * math.prod(inputs) ** -0.5)
        if bias:
            self.normal(f"{name}.bias", outputs)

    def norm(self, name: str, width: int, bias: bool = True) -> None:
        self.normal(f"{name}.weight", width, mean=1.0)
        if bias:
            self.normal(f"{name}.bias", width)

    def statistics(self, channels: int) -> None:
        self.normal("latents_mean", channels, std=0.5)
        self.normal("latents_std", channels, mean=1.2, std=0.2)


def video_vae(recipe: VideoRecipe, device: torch.device | str = "cpu") -> dict[str, Any]:
    """In float16, except for INT8 weights, which are comfy-kitchen tensors."""
    build, width = _Builder(device, torch.float16), recipe.heads * VAE_HEAD_DIM
    build.statistics(VIDEO_CHANNELS)
    _add_video_encoder(build, recipe)
    build.layer("post_quant_conv", VIDEO_CHANNELS, VIDEO_CHANNELS, 1, 1, 1)
    build.layer("decoder.x_embedder", width, VIDEO_CHANNELS, gain=0.7)
    build.normal("decoder.register_tokens", 1, 4, width, std=1.0)
    build.normal("decoder.mask_token", 1, 1, width)
    shapes = (3 * width, width), (width, width), (8 * width, width), (width, 4 * width)
    gains = 1.0, 4.0, 1.0, 2.0  # averaging over keys and gating both shrink the signal
    for block in (f"decoder.transformer_blocks.{index}" for index in range(recipe.layers)):
        for half in "12":
            build.norm(f"{block}.norm{half}", width, bias=False)
            build.normal(f"{block}.scale{half}", width, mean=0.3, std=0.05)
        for linear, shape, gain in zip(LINEARS, shapes, gains, strict=True):
            build.layer(f"{block}.{linear}", *shape, gain=gain)
            if recipe.weights == "int8":
                name = f"{block}.{linear}.weight"
                build.tensors[name] = store(build.tensors[name], "int8").to(torch.float16)
    build.norm("decoder.norm_out", width)
    build.layer("decoder.proj_out", 3 * 4 * PIXELS_PER_LATENT**2, width, gain=0.7)
    return build.tensors


def _add_video_encoder(build: _Builder, recipe: VideoRecipe) -> None:
    width = recipe.encoder_widths[0]
    build.layer("encoder.conv_in", width, 3, 3, 3, 3)
    for level, outputs in enumerate(recipe.encoder_widths):
        for block in (f"encoder.down.{level}.block.{index}" for index in range(recipe.encoder_blocks)):
            for half, inputs in (("1", width), ("2", outputs)):
                build.norm(f"{block}.norm{half}", inputs)
                build.layer(f"{block}.conv{half}", outputs, inputs, 3, 3, 3)
            if width != outputs:
                build.layer(f"{block}.nin_shortcut", outputs, width, 1, 1, 1)
            width = outputs
        if 2**level < PIXELS_PER_LATENT:
            build.layer(f"encoder.down.{level}.downsample.conv", width, width, 3, 3, 3)
    build.norm("encoder.norm_out", width)
    build.layer("encoder.conv_out", 2 * VIDEO_CHANNELS, width, 3, 3, 3, gain=2.0)
    build.layer("quant_conv", 2 * VIDEO_CHANNELS, 2 * VIDEO_CHANNELS, 1, 1, 1)


def audio_vae(recipe: AudioRecipe, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """In float32, with weight norms folded in."""
    build, width = _Builder(device, torch.float32), recipe.decoder_width
    lowpass = torch.kaiser_window(12, periodic=False, beta=4.7) * torch.sinc((torch.arange(12) - 5.5) / 2)

    def add_activation(name: str) -> None:
        build.normal(f"{name}.act.alpha", width)
        build.normal(f"{name}.act.beta", width, mean=1.0)
        for resampler in ("upsample", "downsample.lowpass"):
            build.tensors[f"{name}.{resampler}.filter"] = (lowpass / lowpass.sum()).view(1, 1, -1).to(device)

    build.statistics(AUDIO_CHANNELS)
    _add_audio_encoder(build, recipe)
    build.layer("dec_in_proj", recipe.width, AUDIO_CHANNELS, 1)
    build.layer("decoder.conv_pre", width, recipe.width, 7, gain=0.7)
    for stage, kernel in enumerate((9, 9, 4, 4, 4, 4, 4)):
        build.normal(f"decoder.ups.{stage}.0.weight", width, width // 2, kernel, std=(2 * width) ** -0.5)
        width //= 2
        build.normal(f"decoder.ups.{stage}.0.bias", width, std=0.02)
        for branch, taps in enumerate((3, 7, 11)):
            block = f"decoder.resblocks.{3 * stage + branch}"
            for index in range(6):
                build.layer(f"{block}.convs{1 + index % 2}.{index // 2}", width, width, taps, gain=0.4)
                add_activation(f"{block}.activations.{index}")
    add_activation("decoder.activation_post")
    build.layer("decoder.conv_post", 1, width, 7, gain=0.2, bias=False)
    return build.tensors


def _add_audio_encoder(build: _Builder, recipe: AudioRecipe) -> None:
    def add_snake_and_convolution(block: str, index: int, outputs: int, taps: int) -> None:
        build.normal(f"{block}.{index}.alpha", 1, width, 1, mean=1.0)
        build.layer(f"{block}.{index + 1}", outputs, width, taps, gain=0.6)

    width = recipe.encoder_width
    build.layer("encoder.block.0", width, 1, 7)
    for stage, stride in enumerate((2, 4, 4, 5, 5), start=1):
        for unit in (f"encoder.block.{stage}.block.{index}.block" for index in range(3)):
            add_snake_and_convolution(unit, 0, width, 7)
            add_snake_and_convolution(unit, 2, width, 1)
        add_snake_and_convolution(f"encoder.block.{stage}.block", 3, 2 * width, 2 * stride)
        width *= 2
    add_snake_and_convolution("encoder.block", 6, recipe.width, 3)

    wide, narrow = recipe.width, AUDIO_CHANNELS
    for norm, size in (("norm1", wide), ("norm3", wide), ("norm2", narrow), ("mlp.norm", narrow)):
        build.norm(f"pre_block.{norm}", size)
    build.layer("pre_block.attn.qkv", 3 * wide, wide, bias=False)
    for bias, std in (("q_bias", 0.1), ("zero_k_bias", 0.0), ("v_bias", 0.1)):
        build.normal(f"pre_block.attn.{bias}", wide, std=std)
    build.layer("pre_block.attn.proj", narrow, narrow)
    build.layer("pre_block.proj", narrow, wide)
    build.layer("pre_block.mlp.w0", 2 * narrow, narrow)
    build.layer("pre_block.mlp.w1", 2 * narrow, narrow)
    build.layer("pre_block.mlp.w2", narrow, 2 * narrow)
    for head in ("mean_proj", "logs_proj"):
        build.layer(head, narrow, narrow, 1)
