"""ComfyUI's video decoder, described to the engine."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from comfy.ldm.minimax import vae as h3
from torch import Tensor

from ....backends.select import Platform
from ....geometry import VAE_ROPE_PAIRS, WINDOW_LATENTS
from ....vae.block import DecoderBlock
from ....vae.needs import PEAKS, SHARED_FRAMES, WINDOW_FRAMES, Allowance
from ....weights.layers import AttentionLayers, MlpLayers
from ...decoding import LeanDecoder
from ...modules import is_patched
from ..attention import users_attention
from ..layers import describe_layer


def lean_decoder(
    model: Any, device: torch.device, dtype: torch.dtype, kernels: str, shared: bool
) -> LeanDecoder | None:
    """None for a variant that does not decode tile by tile, or that we do not know."""
    decoder = getattr(model, "decoder", None)
    if not isinstance(decoder, h3.ViT3DDecoder) or is_patched(decoder) or not hasattr(model, "_adaptive_decode"):
        return None
    blocks = {each: _block(each, device, dtype) for each in decoder.transformer_blocks if _is_plain(each)}
    pairs = len(decoder.pos_embed.inv_freq) * decoder.pos_embed.n_dim
    platform = Platform(device, dtype, kernels, usual_heads=pairs == VAE_ROPE_PAIRS)
    # Later releases fold the norms and residuals into comfy-kitchen's products themselves, but only on one card
    # and by its compiled kernels.
    only_fused = "residual" in inspect.signature(h3.FeedForward.forward).parameters and not shared
    only_fused = only_fused and (platform.has_compiled_kitchen or not platform.is_nvidia)
    return LeanDecoder(decoder, blocks, platform, only_fused)


def allowance(model: Any, latent_shape: Sequence[int]) -> Allowance:
    if hasattr(model, "_decode_tile_row"):  # later releases take four tiles at a time
        return Allowance(4 * PEAKS["host"])
    return Allowance(frames=(WINDOW_FRAMES - SHARED_FRAMES) * (latent_shape[2] > WINDOW_LATENTS))


class Window(Tensor):
    """ComfyUI 0.33 keeps the last frames of a window while it decodes the next. As a view, they would keep it all."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # results are plain tensors

    @classmethod
    def returned_by(cls, decode: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args, **kwargs: decode(*args, **kwargs).as_subclass(cls)

    def __getitem__(self, index: Any) -> Tensor:
        part = super().__getitem__(index)
        return part.clone() if 4 * part.nbytes < part.untyped_storage().nbytes() else part.as_subclass(Window)


def block_arguments(_block: Any, tiles: Tensor, rotations: Tensor) -> tuple[Tensor, Tensor]:
    return tiles.contiguous(), rotations.flatten(0, 2)


def _is_plain(block: Any) -> bool:
    kinds = {block: h3.TransformerBlock, block.attn: h3.Attention, block.ff: h3.FeedForward}
    return all(type(module) is kind and not is_patched(module) for module, kind in kinds.items())


def _block(block: Any, device: torch.device, dtype: torch.dtype) -> DecoderBlock:
    attn = block.attn
    qkv, out, expand, contract = (
        describe_layer(each, device, dtype, in_vae=True)
        for each in (attn.to_qkv, attn.to_out, block.ff.w1, block.ff.w2)
    )
    hosts = functools.partial(h3.optimized_attention, heads=attn.heads, skip_reshape=True, skip_output_reshape=True)
    return DecoderBlock(
        AttentionLayers((qkv,), out, attn.heads, attn.dim_head),
        MlpLayers(expand, contract, gate_first=True),
        (block.norm1, block.norm2),
        (block.scale1, block.scale2),
        attn.norm_q.eps,
        hosts if users_attention(attn, {}, device) else None,
    )
