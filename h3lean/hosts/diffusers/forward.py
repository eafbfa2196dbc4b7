"""The transformer's forward, with the embedding and the final layer in chunks."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, NamedTuple

import torch
from diffusers.models.modeling_outputs import Transformer2DModelOutput
from diffusers.models.transformers import transformer_minimax_h3 as h3
from diffusers.utils import apply_lora_scale
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...errors import UnsupportedError
from ...geometry import Layout, Widths
from ...plan import EDGE_CHUNK
from ...sampling.edges import edge_chunks, require_finite
from ...sampling.step_cache import CachedForward
from ..modules import uncompiled
from .block import request
from .compiling import called_eagerly
from .layout import layout_of
from .memory import TorchHost


class Stream(NamedTuple):
    latents: Tensor
    places: Tensor  # in the packed sequence
    embed: Any
    head: Any


@apply_lora_scale("attention_kwargs")
def video_forward(
    model: Any,
    hidden_states: Tensor,
    audio_hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    timestep_indices: Tensor,
    token_tags: Tensor,
    position_ids: Tensor,
    video_indices: Tensor,
    audio_indices: Tensor,
    text_indices: Tensor,
    attention_kwargs: dict[str, Any] | None = None,
    return_dict: bool = True,
) -> Any:
    streams = {
        "video": Stream(hidden_states, video_indices, model.proj_in, model.proj_out),
        "audio": Stream(audio_hidden_states, audio_indices, model.audio_proj_in, model.audio_proj_out),
    }
    outputs = _forward(
        model, streams, encoder_hidden_states, timestep, timestep_indices, token_tags, position_ids, text_indices
    )
    return h3.MiniMaxH3TransformerOutput(*outputs) if return_dict else tuple(outputs)


def image_forward(
    model: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    timestep_indices: Tensor,
    token_tags: Tensor,
    position_ids: Tensor,
    image_indices: Tensor,
    text_indices: Tensor,
    pdd_step_index: int,
    return_dict: bool = True,
) -> Any:
    streams = {"image": Stream(hidden_states, image_indices, model.proj_in, model.pdd_proj_out[pdd_step_index])}
    outputs = _forward(
        model, streams, encoder_hidden_states, timestep, timestep_indices, token_tags, position_ids, text_indices
    )
    return Transformer2DModelOutput(*outputs) if return_dict else tuple(outputs)


def _forward(
    model: Any,
    streams: dict[str, Stream],
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    timestep_indices: Tensor,
    token_tags: Tensor,
    position_ids: Tensor,
    text_indices: Tensor,
) -> list[Tensor]:
    """The pictures' stream comes first."""
    if model.training and torch.is_grad_enabled():
        raise UnsupportedError("h3lean is for inference. Call the model's eval(), or run under torch.no_grad().")
    if getattr(model, "_parallel_config", None) is not None:
        raise UnsupportedError("h3lean cannot be combined with diffusers' context or tensor parallelism.")
    tokens = len(position_ids)
    if position_ids.shape != (tokens, 3) or not token_tags.shape == timestep_indices.shape == (tokens,):
        raise ValueError("position_ids must have shape (tokens, 3), and token_tags and timestep_indices (tokens,).")

    def forward() -> list[Tensor]:
        x = text.new_zeros(len(text), tokens, text.shape[2]).index_copy_(1, text_indices, text)
        for latents, places, embed, _ in streams.values():
            for span in edge_chunks(0, len(places)):
                x.index_copy_(1, places[span], _call(embed, latents[:, span]).to(x.dtype))
        temb = _call(model.time_embedder, model.time_proj(timestep))
        table_rows = timestep_indices * h3.MINIMAX_H3_MODALITY_NUM + token_tags
        rotary_emb = tuple(table.to(x.dtype) for table in model.rope(position_ids))

        # Other code between the blocks may change their layers.
        lean.step, lean.layers = step, {} if described.observed else dict(zip(blocks, described.blocks, strict=True))
        try:
            x = _through_blocks(blocks, step.cached, x, temb, table_rows, rotary_emb)
        finally:
            lean.step, lean.shared, lean.layers = None, None, {}

        def finish(head: Any, places: Tensor) -> Tensor:
            with edge_precision():
                return _call(head, model.norm_out(x[:, places], temb, timestep_indices[places]))

        return [
            torch.cat([finish(head, places[span]) for span in edge_chunks(0, len(places)) or [slice(0)]], dim=1)
            for _, places, _, head in streams.values()
        ]

    lean, blocks = model.h3lean, list(map(uncompiled, model.transformer_blocks))
    settings, pictures = lean.settings, next(iter(streams.values())).places
    if blocks[0].norm1.weight.dtype == torch.float16:
        settings = dataclasses.replace(settings, precision="fp16")  # unprotected, H3 overflows it
    elif settings.precision == "fp16":
        raise UnsupportedError('precision="fp16" needs a transformer loaded with dtype=torch.float16.')
    edge_precision = InFloat32 if settings.precision == "fp16" else contextlib.nullcontext
    with torch.no_grad(), called_eagerly(blocks):
        with edge_precision():
            text = model.token_refiner(_call(model.context_embedder, encoder_hidden_states))
        layout, conditioning = Layout(((0, tokens, "video"),)), None
        if settings.sparse or settings.step_cache:
            layout = layout_of(text_indices, pictures, position_ids)
        if settings.step_cache:
            if getattr(model, "is_cache_enabled", False):
                raise UnsupportedError("step_cache and diffusers' own cache both skip steps. Call disable_cache().")
            conditioning = float(encoder_hidden_states.sum(dtype=torch.float64))
        moment = lean.moment(timestep[timestep_indices[pictures[-1:]]])
        run = lean.run_for(settings, len(pictures), moment)
        described = request(blocks, layout, _widths(model.config), text, len(timestep))
        with run.step(described, _host(model, text.device), moment, conditioning) as step:
            outputs = step.forward(forward, len(blocks))
            require_finite(dict(zip(streams, outputs, strict=True)), str(moment))
    return outputs


def _through_blocks(blocks: Any, cached: CachedForward | None, x: Tensor, *arguments: Any) -> Tensor:
    if cached:
        cached.before_first(x)
        x = blocks[0](x, *arguments)
        cached.after_first(x)
        if not cached.skips:
            cached.before_rest(x)
        blocks = () if cached.skips else blocks[1:]
    for block in blocks:
        x = block(x, *arguments)
    if cached:
        cached.finish_(x)
    return x


class InFloat32(torch.overrides.TorchFunctionMode):
    """Runs float16 layers in float32. H3's text path and the input of its final layer overflow float16."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and type(args[1]) is torch.nn.Parameter and args[-1] is None:
            # A whole weight in float32 would take more than the rest of a short clip.
            return torch.cat([function(args[0].float(), rows.float()) for rows in args[1].split(EDGE_CHUNK)], -1)
        if function in (torch.nn.functional.linear, torch.nn.functional.rms_norm):
            args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return function(*args, **(kwargs or {}))


def _call(module: Any, x: Tensor) -> Tensor:
    """The checkpoint mixes precisions, so each input takes its layer's."""
    return module(x.to(h3.get_parameter_dtype(module)))


def _widths(config: Any) -> Widths:
    heads = config.num_attention_heads, config.attention_head_dim
    return Widths(config.hidden_size, *heads, config.ffn_dim, 6 * config.rope_freq_dim)


def _host(model: Any, device: torch.device) -> TorchHost:
    offloaded = [each for each in model.transformer_blocks[-1].parameters() if each.device != device]
    return TorchHost(device, 2 * sum(each.nbytes for each in offloaded))
