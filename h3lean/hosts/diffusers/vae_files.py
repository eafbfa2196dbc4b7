"""diffusers' H3 VAEs, made from the files that a ComfyUI user has, or from diffusers' own folders."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
from torch import nn

from ...geometry import VAE_HEAD_DIM, spans
from ...weights.formats import stack_rows
from .checkpoint import MARKS, Checkpoint, Source, folder_of, from_folder, opened

RENAMES = {
    r"down\.(\d+)\.block": r"down_blocks.\1.resnets",
    r"down\.(\d+)\.downsample": r"down_blocks.\1.downsamplers.0",
    r"nin_shortcut": "conv_shortcut",
    r"x_embedder": "proj_in",
    r"attn\.to_out": "attn.to_out.0",
    r"ff\.w1": "ff.net.0.proj",
    r"ff\.w2": "ff.net.2",
}


def load_either_vae(source: Source, device: torch.device | str, dtype: torch.dtype) -> Any:
    """A whole pipeline's folder gives the video VAE."""
    if folder := folder_of(source, "vae"):
        return from_folder(folder, {AutoencoderKLMiniMaxH3: dtype, AutoencoderKLMiniMaxH3Audio: torch.float32}).to(
            device
        )
    with opened(source) as checkpoint:
        is_audio = MARKS["audio VAE"] in checkpoint
    return load_audio_vae(source, device) if is_audio else load_video_vae(source, device, dtype)


def load_video_vae(source: Source, device: torch.device | str, dtype: torch.dtype) -> Any:
    if folder := folder_of(source, "vae"):
        return from_folder(folder, {AutoencoderKLMiniMaxH3: dtype}).to(device)
    with opened(source) as checkpoint:
        checkpoint.require("video VAE")
        levels = range(checkpoint.count(r"encoder\.down\.\d+\.block\.0\.conv1\.weight"))
        statistics = _statistics(checkpoint)
        with torch.device("meta"):
            vae = AutoencoderKLMiniMaxH3(
                block_out_channels=tuple(checkpoint.shape(f"encoder.down.{n}.block.0.conv1.weight")[0] for n in levels),
                layers_per_block=checkpoint.count(r"encoder\.down\.0\.block\.\d+\.conv1\.weight"),
                decoder_num_layers=checkpoint.count(r"decoder\.transformer_blocks\.\d+\.scale1"),
                decoder_num_attention_heads=checkpoint.shape(MARKS["video VAE"])[0] // VAE_HEAD_DIM,
                **statistics,
            )
        vae.decoder.rope = type(vae.decoder.rope)(int(VAE_HEAD_DIM * vae.config.decoder_rope_dim_ratio)).to(device)
        return checkpoint.fill(vae, _convert, device, dtype)


def load_audio_vae(source: Source, device: torch.device | str) -> Any:
    """Always in float32: less is audibly worse."""
    if folder := folder_of(source, "audio_vae"):
        return from_folder(folder, {AutoencoderKLMiniMaxH3Audio: torch.float32}).to(device)
    with opened(source) as checkpoint:
        checkpoint.require("audio VAE")
        statistics = _statistics(checkpoint)
        with torch.device("meta"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*weight_norm", FutureWarning)
            vae = AutoencoderKLMiniMaxH3Audio(
                encoder_dim=checkpoint.shape("encoder.block.0.weight")[0],
                latent_dim=checkpoint.shape("dec_in_proj.weight")[0],
                decoder_dim=checkpoint.shape("decoder.conv_pre.weight")[0],
                **statistics,
            )
        for module in vae.modules():
            if hasattr(module, "weight_g"):  # ComfyUI's file has these folded in
                nn.utils.remove_weight_norm(module)
        return checkpoint.fill(vae, lambda *named: [named], device, torch.float32)


def _statistics(checkpoint: Checkpoint) -> dict[str, list[float]]:
    return {name: checkpoint[name].flatten().tolist() for name in ("latents_mean", "latents_std")}


def _convert(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """diffusers has no converter for this file."""
    for old, new in RENAMES.items():
        name = re.sub(old, new, name)
    if "to_qkv" in name:  # each head's Q, K and V in turn
        for index, part in enumerate("qkv"):
            yield name.replace("to_qkv", f"to_{part}"), stack_rows([tensor], spans(len(tensor), VAE_HEAD_DIM)[index::3])
    elif "ff.net.0" in name:  # diffusers has the gate second
        yield name, stack_rows([tensor], spans(len(tensor), len(tensor) // 2)[::-1])
    else:
        yield name, tensor
