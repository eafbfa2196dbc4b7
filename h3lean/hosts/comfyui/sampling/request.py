"""A ComfyUI model and its inputs, described to the engine."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from comfy.ldm.minimax import model as h3
from torch import Tensor

from ....errors import UnsupportedError
from ....geometry import Clip, Layout, Widths, ceil_div
from ....plan import USUAL_TIMESTEPS, Guest
from ....sampling.attention import clash
from ....sampling.job import Block, Request
from ....settings import Settings
from ...modules import has_hooks, has_own_forward
from ..attention import sparse_node, sparse_nodes, users_attention
from ..layers import Casting, CastingOf, attention_layers, mlp_layers
from . import patches

MASK_LEVELS = 256  # the host rounds a soft mask to these

Shapes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Model:
    """What a run's forwards have in common. Describing it takes a tenth of a small step, so a run does that once."""

    patcher: Any
    widths: Widths
    blocks: tuple[Block, ...]
    guest_blocks: tuple[Block, ...]
    guests: tuple[Guest, ...]
    observed: bool

    @classmethod
    def of(cls, patcher: Any, settings: Settings, casting: CastingOf = Casting.now) -> Model:
        network, dtype = patches.network_of(patcher), residual_dtype(patcher)
        if settings.precision == "fp16" and dtype != torch.float32:
            raise UnsupportedError(
                "precision=fp16 needs a float32 residual, but a later node changes the compute dtype."
            )
        if settings.sparse and sparse_nodes(patcher):
            raise clash("ComfyUI's Model Sparse Attention node")
        blocks = patches.blocks_of(network)
        attn, mlp, frequencies = blocks[0].attn, blocks[0].mlp, len(network.rope.inv_freq)
        widths = Widths(mlp.fc1.in_features, attn.heads, attn.head_dim, mlp.fc2.in_features, 6 * frequencies)
        where = patcher.load_device, torch.float16 if settings.precision == "fp16" else dtype, casting
        own, others = (
            tuple((attention_layers(block.attn, *where), mlp_layers(block.mlp, *where)) for block in each)
            for each in (blocks, patches.guest_blocks(patcher))
        )
        guests = patches.guests(patcher, widths, dtype.itemsize)
        observed = bool(guests) or any(map(has_hooks, blocks)) or has_own_forward(network, "_forward")
        return cls(patcher, widths, own, others, guests, observed)

    def request(self, packed: Any, shapes: Shapes, options: dict[str, Any], masks: Iterable[Tensor | None]) -> Request:
        network, device = patches.network_of(self.patcher), self.patcher.load_device
        _, frames, height, width, _ = packed.signature
        soft = "denoise_mask" in inspect.signature(type(network)._forward).parameters
        levels = sum(len((mask.float() * MASK_LEVELS).ceil().unique()) for mask in masks if soft and mask is not None)
        return Request(
            Layout(tuple(each for each in packed.segments if each[1] > each[0]), (frames, height // 2, width // 2)),
            self.widths,
            device,
            residual_dtype(self.patcher),
            self.blocks,
            frozenset(users_attention(block.attn, options, device) for block in network.blocks),
            sparse_node(self.patcher, packed),
            self.guests,
            self.guest_blocks,
            self.observed or bool(patches.block_patches(options)),
            USUAL_TIMESTEPS + levels,
            Clip.of_latent(*shapes[0][2:]),
        )


def residual_dtype(patcher: Any) -> torch.dtype:
    return patcher.get_model_object("manual_cast_dtype") or patcher.model.get_dtype()


def packed_layout(text: Tensor | None, shapes: Shapes, keyframes: Any, refs: Any, cached: Any = None) -> Any:
    (*_, frames, height, width), audio = shapes[0], shapes[1][-1] if len(shapes) > 1 else 0
    signature = (0 if text is None else text.shape[1], frames, 2 * ceil_div(height, 2), 2 * ceil_div(width, 2), audio)
    if cached is not None and cached.signature[:4] == signature[:4]:
        return cached
    return h3.PackedLayout(*signature, keyframes=keyframes, refs=refs)


def window_shapes(shapes: Shapes, model_options: dict[str, Any]) -> Shapes:
    """With context windows, the model sees one at a time, and perhaps a frame before it."""
    handler, (video, *audio) = model_options.get("context_handler"), shapes
    if handler is None or getattr(handler, "dim", None) != 2:
        return shapes
    frames = min(video[2], handler.context_length + bool(getattr(handler, "causal_window_fix", False)))
    return [(*video[:2], frames, *video[3:]), *((*each[:-1], ceil_div(each[-1] * frames, video[2])) for each in audio)]
