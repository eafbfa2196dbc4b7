"""Installs the lean decode on diffusers' `AutoencoderKLMiniMaxH3`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers.models.autoencoders import autoencoder_kl_minimax_h3 as h3
from torch import Tensor

from ...backends.select import Platform
from ...errors import UnsupportedError
from ...geometry import PIXELS_PER_LATENT
from ...kernels.operands import rotation_matrices
from ...parallel import cards
from ...settings import Settings
from ...vae.block import DecoderBlock
from ...vae.needs import TILE_PIXELS, UNLIMITED, WINDOW_FRAMES, Allowance
from ...vae.recovery import Needs, Recovery
from ...weights.formats import is_quantized
from ...weights.layers import AttentionLayers, MlpLayers
from ..decoding import LeanDecoder
from ..modules import is_patched, replaced, uncompiled
from .compiling import called_eagerly, outside_graphs
from .layers import describe_layer, users_attention
from .memory import TorchHost
from .windows import count_windows, has_usual_windows, joined


class LeanVae:
    """The state behind an optimized VAE, which holds it as `vae.h3lean`."""

    def __init__(self, kernels: str = "auto", devices: str = "disabled") -> None:
        self.kernels, self.devices, self.report = kernels, devices, ""

    @contextmanager
    def decoding(self, vae: Any, latent: Tensor) -> Iterator[Recovery]:
        """Meanwhile, `vae._decode_clip` is batched, fused and guarded."""
        decoder, host = uncompiled(vae.decoder), TorchHost(latent.device, 0)
        if is_patched(decoder) or _is_one_float_tile(vae, latent):  # a patch may count its calls
            recovery = Recovery(host, Needs(0), "The video decode")
            self.report = "the host's own decoder"
            installed = replaced(vae, "_decode_clip", recovery.guard(vae._decode_clip))
        else:
            kind = latent.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else latent.dtype
            blocks = {
                each: _block(each) for each in decoder.transformer_blocks if _is_plain(each, latent.device, dtype)
            }
            lean = LeanDecoder(decoder, blocks, Platform(latent.device, dtype, self.kernels, _has_usual_rope(vae)))
            lean.spread(self.devices, latent.shape)
            recovery = Recovery(host, lean.needs(latent.shape, _allowance(decoder, latent)), "The video decode")
            self.report = lean.report
            installed = lean.installed(vae, "_decode_clip", recovery, _BlockArguments(decoder))
        eagerly = called_eagerly([decoder, *decoder.transformer_blocks])
        with torch.no_grad(), torch.cuda.device_of(latent), replaced(vae, "decoder", decoder), eagerly, installed:
            yield recovery


def is_video_vae(module: Any) -> bool:
    return isinstance(module, h3.AutoencoderKLMiniMaxH3)


def make_lean_vae(vae: Any, settings: Settings) -> None:
    if settings != Settings(kernels=settings.kernels, devices=settings.devices):
        raise UnsupportedError("For a VAE, h3lean.optimize takes only `kernels` and `devices`.")
    # The VAE may not be on its card yet.
    cards.require(settings.devices, vae.device if vae.device.type == "cuda" else [*cards.visible(), vae.device][0])
    vae.h3lean, vae._decode = (
        LeanVae(settings.kernels, settings.devices),
        functools.partial(outside_graphs, _decode, vae),
    )


def _decode(vae: Any, latent: Tensor) -> Tensor:
    if torch.is_grad_enabled() and (vae.training or latent.requires_grad):
        return type(vae)._decode(vae, latent)
    with vae.h3lean.decoding(vae, latent):
        if type(vae) is not h3.AutoencoderKLMiniMaxH3 or not has_usual_windows(vae):
            return type(vae)._decode(vae, latent)
        return joined(vae, latent)


def _is_one_float_tile(vae: Any, latent: Tensor) -> bool:
    """Such a decode waits for Python, and diffusers' blocks take less of it than ours."""
    side = max(latent.shape[-2:]) * PIXELS_PER_LATENT
    is_one = side <= min(TILE_PIXELS, vae.tile_sample_min_height, vae.tile_sample_min_width)
    weight = uncompiled(uncompiled(vae.decoder).transformer_blocks[0]).attn.to_q.weight
    return is_one and latent.is_cuda and weight.is_cuda and not is_quantized(weight)


def _is_plain(block: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """Offloaded blocks, and those that rely on autocast, keep their own code."""
    attn = block.attn
    parts = block, block.norm1, block.norm2, attn, attn.norm_q, attn.norm_k, block.ff, block.ff.net[0]
    return (
        type(block) is h3.MiniMaxH3VideoTransformerBlock
        and type(attn.processor) is h3.MiniMaxH3VideoAttnProcessor
        and users_attention(attn) is None
        and not any(map(is_patched, parts))
        and (attn.to_q.weight.device, attn.to_q.weight.dtype) == (device, dtype)
    )


def _allowance(decoder: Any, latent: Tensor) -> Allowance:
    if decoder.transformer_blocks[-1].scale1.device != latent.device:  # offloaded weights come over for each batch
        return UNLIMITED
    # Beyond what ours does, diffusers' loop keeps 6 frames during the second window and 34 during later ones.
    kept = {1: 0, 2: 6}.get(count_windows(latent), 34)
    return Allowance(peak=20, frames=kept, joining_frames=2 * WINDOW_FRAMES, residual_surcharge=3)


def _has_usual_rope(vae: Any) -> bool:
    return vae.config.decoder_rope_dim_ratio == 0.75


def _block(block: Any) -> DecoderBlock:
    attn, mlp = block.attn, block.ff.net
    q, k, v, out, expand, contract = (
        describe_layer(each, in_vae=True)
        for each in (attn.to_q, attn.to_k, attn.to_v, attn.to_out[0], mlp[0].proj, mlp[2])
    )
    return DecoderBlock(
        AttentionLayers((q, k, v), out, attn.heads, attn.dim_head),
        MlpLayers(expand, contract, gate_first=False),
        (block.norm1, block.norm2),
        (block.scale1, block.scale2),
        attn.norm_q.eps,
    )


class _BlockArguments:
    """Every block of a batch gets the same rotations, so they are converted once."""

    def __init__(self, decoder: Any) -> None:
        self._last = decoder.transformer_blocks[-1]
        self._converted: tuple[Any, Tensor] | None = None

    def __call__(self, block: Any, tiles: Tensor, rotary_emb: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        if self._converted and self._converted[0] is rotary_emb:
            matrices = self._converted[1]
        else:
            dtype = block.attn.to_q.weight.dtype
            matrices = rotation_matrices(
                *(each.flatten(0, 2)[:, : each.shape[3] // 2].to(dtype) for each in rotary_emb)
            )
        self._converted = None if block is self._last else (rotary_emb, matrices)
        # diffusers pins the scales to float32, which makes the residual float32 too.
        return tiles.to(torch.promote_types(tiles.dtype, block.scale1.dtype)).contiguous(), matrices
