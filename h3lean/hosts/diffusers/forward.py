"""The transformer's forward, with the embedding and the final layer in chunks."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch
from diffusers.models.transformers import transformer_minimax_h3 as h3
from diffusers.utils import apply_lora_scale
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...backends.kernels import Kernels
from ...errors import UnsupportedError
from ...geometry import Widths
from ...sampling.edges import edge_chunks, require_finite
from ...sampling.schedule import Schedule
from .layers import attention_layers, mlp_layers
from .memory import TorchHost


@apply_lora_scale("attention_kwargs")
def lean_forward(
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
    if model.training and torch.is_grad_enabled():
        raise UnsupportedError("h3lean is for inference. Call the model's eval(), or run under torch.no_grad().")
    if getattr(model, "_parallel_config", None) is not None:
        raise UnsupportedError("h3lean cannot be combined with diffusers' context or tensor parallelism.")
    tokens = len(position_ids)
    if position_ids.shape != (tokens, 3) or not token_tags.shape == timestep_indices.shape == (tokens,):
        raise ValueError("position_ids must have shape (tokens, 3), and token_tags and timestep_indices (tokens,).")
    streams = {
        "video": (hidden_states, video_indices, model.proj_in, model.proj_out),
        "audio": (audio_hidden_states, audio_indices, model.audio_proj_in, model.audio_proj_out),
    }

    def forward(schedule: Schedule) -> list[Tensor]:
        x = text.new_zeros(len(text), tokens, text.shape[2]).index_copy_(1, text_indices, text)
        for latents, places, embed, _ in streams.values():
            for span in edge_chunks(0, len(places)):
                x.index_copy_(1, places[span], _call(embed, latents[:, span]).to(x.dtype))
        temb = _call(model.time_embedder, model.time_proj(timestep))
        table_rows = timestep_indices * h3.MINIMAX_H3_MODALITY_NUM + token_tags
        rotary_emb = tuple(table.to(x.dtype) for table in model.rope(position_ids))

        lean.schedule, lean.choice, lean.watched = schedule, choice, job.watched
        try:
            for block in model.transformer_blocks:
                x = block(x, temb, table_rows, rotary_emb)
            schedule.collect_()
        finally:
            lean.schedule = lean.choice = lean.shared = None

        def finish(head: Any, places: Tensor) -> Tensor:
            with edge_precision():
                return _call(head, model.norm_out(x[:, places], temb, timestep_indices[places]))

        return [
            torch.cat([finish(head, places[span]) for span in edge_chunks(0, len(places)) or [slice(0)]], dim=1)
            for _, places, _, head in streams.values()
        ]

    lean = model.h3lean
    lean.start_forward(tokens)
    settings, first = lean.engine.settings, model.transformer_blocks[0]
    if first.norm1.weight.dtype == torch.float16:
        settings = dataclasses.replace(settings, precision="fp16")  # unprotected, H3 overflows it
    elif settings.precision == "fp16":
        raise UnsupportedError('precision="fp16" needs a transformer loaded with dtype=torch.float16.')
    edge_precision = InFloat32 if settings.precision == "fp16" else contextlib.nullcontext
    with torch.no_grad():
        with edge_precision():
            text = model.token_refiner(_call(model.context_embedder, encoder_hidden_states))
        kernels = Kernels(settings, text.device, text.dtype, _widths(model.config))
        kernels.try_out(attention_layers(first.attn), mlp_layers(first.ff))
        choice = lean.choose_attention(kernels, tokens, video_indices, timestep[timestep_indices[video_indices[-1:]]])
        job = lean.job(model.transformer_blocks, kernels, choice, len(text), tokens)
        outputs = lean.engine.run(job, _host(model, text.device), forward)
    require_finite(dict(zip(streams, outputs, strict=True)), f"at timestep {float(timestep.min()):.4g}")
    return h3.MiniMaxH3TransformerOutput(*outputs) if return_dict else tuple(outputs)


class InFloat32(torch.overrides.TorchFunctionMode):
    """Runs float16 layers in float32. H3's text path and the input of its final layer overflow float16."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
