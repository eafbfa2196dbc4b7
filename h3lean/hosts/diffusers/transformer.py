"""The lean forward for diffusers' `MiniMaxH3Transformer3DModel`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers import transformer_minimax_h3 as h3
from diffusers.utils import apply_lora_scale
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...attention.choice import AttentionChoice
from ...block.edges import edge_chunks, require_finite
from ...block.engine import Engine, Job
from ...block.kernels import Kernels
from ...block.schedule import Modulation, Schedule
from ...block.weights import norm_weight
from ...errors import UnsupportedError
from ...geometry import Widths
from ...kernels.operands import Rotary, TokenRows, rotation_matrices
from ...settings import Settings
from ..modules import has_hooks, is_patched
from .layers import attention_layers, mlp_layers, users_attention
from .memory import TorchHost


def make_lean(model: Any, settings: Settings, scheduler: Any = None) -> None:
    if not isinstance(model, h3.MiniMaxH3Transformer3DModel):
        raise UnsupportedError(
            f"h3lean.optimize takes diffusers' MiniMaxH3Transformer3DModel, not a {type(model).__name__}. "
            "For a pipeline, pass its `transformer`."
        )
    if settings.sparse and settings.sparse.steps == "middle" and not hasattr(scheduler, "sigmas"):
        raise UnsupportedError('Sparse(steps="middle") needs the video scheduler: pass scheduler=pipe.scheduler.')
    if model.transformer_blocks[0].norm1.weight.dtype == torch.float16:
        settings = dataclasses.replace(settings, precision="fp16")  # unprotected, H3 overflows it
    elif settings.precision == "fp16":
        raise UnsupportedError('precision="fp16" needs a transformer loaded with dtype=torch.float16.')
    if not hasattr(model, "h3lean"):
        lean = LeanTransformer(settings)
        for block in model.transformer_blocks:
            _set_innermost_forward(block, functools.partial(lean.block, block))
        _set_innermost_forward(model, functools.partial(_forward, model))
        model.h3lean = lean
    model.h3lean.engine, model.h3lean.scheduler = Engine(settings), scheduler


def _set_innermost_forward(module: Any, forward: Callable[..., Any]) -> None:
    """Go beneath offloading and caching hooks, which may have been added first."""
    # Pipelines pick a forward's arguments by its signature.
    functools.update_wrapper(forward, type(module).forward.__get__(module))
    holders = [(module, "forward"), (module, "_old_forward")]
    for hook in getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", ()):
        holders += [(hook, "forward"), (hook, "original_forward")]
    holders = [each for each in holders if getattr(getattr(*each, None), "__func__", None) is type(module).forward]
    if not holders:
        raise UnsupportedError(f"Something has replaced {type(module).__name__}.forward. Call h3lean.optimize first.")
    for holder, name in holders:
        setattr(holder, name, forward)


@apply_lora_scale("attention_kwargs")
def _forward(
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

        lean.schedule, lean.choice = schedule, choice
        try:
            for block in model.transformer_blocks:
                x = block(x, temb, table_rows, rotary_emb)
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
    edge_precision = InFloat32 if lean.engine.settings.precision == "fp16" else contextlib.nullcontext
    with torch.no_grad():
        with edge_precision():
            text = model.token_refiner(_call(model.context_embedder, encoder_hidden_states))
        kernels = Kernels(lean.engine.settings, text.device, text.dtype, _widths(model.config))
        choice = lean.choose_attention(kernels, tokens, video_indices, timestep[timestep_indices[video_indices[-1:]]])
        outputs = lean.engine.run(lean.job(model, kernels, choice, len(text), tokens), _host(model, text.device), forward)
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


def _has_foreign_attention(attn: Any) -> bool:
    return type(attn.processor) is not h3.MiniMaxH3AttnProcessor or is_patched(attn) or any(map(has_hooks, (attn.norm_q, attn.norm_k)))


def _is_observed(block: Any) -> bool:
    """Whether a hook, such as a cache, may keep the block's input to compare it with the output."""
    hooks = getattr(getattr(block, "_diffusers_hook", None), "hooks", ())
    return has_hooks(block) or any("offload" not in name for name in hooks)


class LeanTransformer:
    """The state behind an optimized model, which holds it as `model.h3lean`."""

    def __init__(self, settings: Settings) -> None:
        self.engine = Engine(settings)
        self.scheduler: Any = None
        self.schedule: Schedule | None = None
        self.choice: AttentionChoice | None = None
        self.shared: tuple[Tensor, Any, TokenRows, Tensor] | None = None

    @property
    def report(self) -> str:
        """The latest plan and the kernels that ran it, in one line."""
        return self.engine.report

    def choose_attention(self, kernels: Kernels, tokens: int, video_indices: Tensor, time: Tensor) -> AttentionChoice:
        """`time` is the video's timestep, which is 1 - sigma."""
        settings = self.engine.settings
        if not settings.sparse:
            return AttentionChoice(settings, kernels.platform, tokens, ())
        is_video = torch.zeros(tokens, dtype=torch.int32).index_fill_(0, video_indices.cpu(), 1)
        edges = is_video.diff(prepend=is_video.new_ones(1), append=is_video.new_ones(1)).nonzero().view(-1, 2)
        choice = AttentionChoice(settings, kernels.platform, tokens, edges.tolist())
        # The schedule makes the same round trip, so that both are rounded alike.
        sigmas = getattr(self.scheduler, "sigmas", None)
        choice.at_step(float(1 - time.float()), None if sigmas is None else (1 - (1 - sigmas)).tolist())
        return choice

    def job(self, model: Any, kernels: Kernels, choice: AttentionChoice, batch: int, tokens: int) -> Job:
        widths, blocks = _widths(model.config), model.transformer_blocks
        guests = (batch - 1) * widths.hidden  # the rest of the batch
        if any(_has_foreign_attention(block.attn) for block in blocks):
            guests += 2 * widths.hidden + 6 * widths.inner
        if any(map(_is_observed, blocks)):
            guests += 3 * batch * widths.hidden
        return Job(
            tokens,
            widths,
            [(attention_layers(block.attn), mlp_layers(block.ff)) for block in blocks],
            kernels,
            choice.all(users_attention(block.attn) for block in blocks),
            guests * kernels.stream_dtype.itemsize,
        )

    def block(
        self,
        block: Any,
        hidden_states: Tensor,
        temb: Tensor,
        adaln_indices: Tensor,
        rotary_emb: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        schedule, choice, attn = self.schedule, self.choice, block.attn
        if schedule is None or choice is None or is_patched(block.ff) or any(map(has_hooks, (block.norm1, block.norm2))):
            if choice:
                choice.yield_to("a hook inside a block")
            return type(block).forward(block, hidden_states, temb, adaln_indices, rotary_emb, attention_mask)

        batch = hidden_states.clone() if _is_observed(block) else hidden_states.contiguous()
        rows, matrices = self._rows_and_rotations(adaln_indices, rotary_emb)
        tables, like = block.adaln_proj(temb), batch.new_empty(0, dtype=schedule.kernels.platform.dtype)
        first, second = (
            Modulation.of(norm_weight(norm, batch.shape[2], like), norm.eps, own_tables, rows, batch.dtype)
            for norm, own_tables in ((block.norm1, tables[:3]), (block.norm2, tables[3:]))
        )
        for x in batch:
            if attention_mask is not None or _has_foreign_attention(attn):
                choice.yield_to("a custom attention processor, hook or mask")
                schedule.add_foreign_attention_(x, first, lambda h: attn(h[None].to(like), rotary_emb, attention_mask)[0])
            else:
                weights = torch.stack([norm_weight(norm, attn.head_dim, like) for norm in (attn.norm_q, attn.norm_k)])
                rotary = Rotary(weights, attn.norm_q.eps, matrices)
                schedule.add_attention_(x, x, attention_layers(attn), first, rotary, choice.pick(users_attention(attn)))
            schedule.add_mlp_(x, x, mlp_layers(block.ff), second)
        return batch

    def _rows_and_rotations(self, indices: Tensor, rotary_emb: tuple[Tensor, Tensor]) -> tuple[TokenRows, Tensor]:
        """Converted once a forward, since every block gets the same tensors."""
        if self.shared is None or self.shared[0] is not indices or self.shared[1] is not rotary_emb[0]:
            cos, sin = (table[:, : table.shape[1] // 2] for table in rotary_emb)
            self.shared = indices, rotary_emb[0], TokenRows.from_index(indices), rotation_matrices(cos, sin)
        return self.shared[2:]
