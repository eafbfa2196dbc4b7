"""A transformer block's forward, and what the blocks of one model share."""

from __future__ import annotations

import functools
import math
from typing import Any

from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3AttnProcessor
from diffusers.models.transformers.transformer_minimax_h3_image import MiniMaxH3ImageAttnProcessor
from torch import Tensor

from ...geometry import Layout, Widths
from ...kernels.operands import TokenRows, rotation_matrices
from ...parallel.placement import start_run
from ...plan import USUAL_TIMESTEPS, Guest
from ...sampling.job import Block, Request
from ...sampling.modulation import modulations, rotary
from ...sampling.moment import Moment
from ...sampling.run import Run, Step
from ...settings import Settings
from ..modules import has_hooks, is_patched
from .layers import attention_layers, mlp_layers, users_attention


def _has_foreign_attention(attn: Any) -> bool:
    return (
        type(attn.processor) not in (MiniMaxH3AttnProcessor, MiniMaxH3ImageAttnProcessor)
        or is_patched(attn)
        or any(map(has_hooks, (attn.norm_q, attn.norm_k)))
    )


def _is_observed(block: Any) -> bool:
    """Whether a hook, such as a cache, may keep the block's input to compare it with the output."""
    hooks = getattr(getattr(block, "_diffusers_hook", None), "hooks", ())
    return has_hooks(block) or any("offload" not in name for name in hooks)


def _keeps_host_block(block: Any) -> bool:
    return any(map(is_patched, (block.ff, block.ff.net[0]))) or any(map(has_hooks, (block.norm1, block.norm2)))


def _is_wrapped(block: Any) -> bool:
    """By something other than ourselves and the hooks of diffusers and accelerate, which are all partials."""
    return not isinstance(block.forward, functools.partial)


def _layers_of(block: Any) -> Block:
    return attention_layers(block.attn), mlp_layers(block.ff)


def request(blocks: Any, layout: Layout, widths: Widths, text: Tensor, timesteps: int) -> Request:
    """`text` is `[batch, tokens, hidden]`, in the residual's type."""
    row, guests = widths.hidden * text.itemsize, []
    if len(text) > 1:
        guests.append(Guest("the rest of the batch", held=(len(text) - 1) * row))
    if any(_has_foreign_attention(block.attn) for block in blocks):
        guests.append(Guest.of_attention("the custom attention processor", widths, text.itemsize))
    if any(map(_is_observed, blocks)):
        guests.append(Guest("the hooks on the blocks", held=3 * len(text) * row))
    return Request(
        layout,
        widths,
        text.device,
        text.dtype,
        tuple(map(_layers_of, blocks)),
        frozenset(users_attention(block.attn) for block in blocks),
        guests=tuple(guests),
        observed=bool(guests) or any(_keeps_host_block(block) or _is_wrapped(block) for block in blocks),
        timesteps=max(timesteps, USUAL_TIMESTEPS),
    )


class LeanTransformer:
    """The state behind an optimized model, which holds it as `model.h3lean`."""

    def __init__(self, settings: Settings, scheduler: Any) -> None:
        self.configure(settings, scheduler)
        self.step: Step | None = None
        self.layers: dict[Any, Block] = {}  # by block, as this forward found them
        self.shared: tuple[Tensor, Any, TokenRows, Tensor] | None = None

    def configure(self, settings: Settings, scheduler: Any) -> None:
        self.settings, self.scheduler, self.run = settings, scheduler, start_run(settings)
        self._latest: tuple[Any, float] = None, math.inf

    @property
    def report(self) -> str:
        """The latest plan and the kernels that ran it, in one line."""
        return self.run.record.summary

    def moment(self, time: Tensor) -> Moment:
        """`time` is the video's timestep, which is 1 - sigma."""
        # The schedule makes the same round trip, so that both are rounded alike.
        sigmas = getattr(self.scheduler, "sigmas", None)
        return Moment(float(1 - time.float()), None if sigmas is None else (1 - (1 - sigmas)).tolist())

    def run_for(self, settings: Settings, video_tokens: int, moment: Moment) -> Run:
        """diffusers does not say when a run starts, so another clip or more noise than last time counts as one."""
        (job, sigma), self._latest = self._latest, ((settings, video_tokens), moment.sigma)
        if job != (settings, video_tokens) or moment.sigma > sigma:
            self.run = start_run(settings)
        return self.run

    def block(
        self,
        block: Any,
        hidden_states: Tensor,
        temb: Tensor,
        adaln_indices: Tensor,
        rotary_emb: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        step, attn = self.step, block.attn
        if step is None or _keeps_host_block(block):
            if step:
                step.yield_to("a hook inside a block")
            return type(block).forward(block, hidden_states, temb, adaln_indices, rotary_emb, attention_mask)

        batch = hidden_states.clone() if _is_observed(block) else hidden_states.contiguous()
        rows, matrices = self._rows_and_rotations(adaln_indices, rotary_emb)
        schedule, dtype = step.schedule, step.job.backends.platform.dtype
        first, second = modulations(block, temb, rows, batch, dtype)
        layers = self.layers.get(block) or _layers_of(block)

        def attend(h: Tensor) -> Tensor:
            return attn(h[None].to(dtype), rotary_emb, attention_mask)[0]

        for x in batch:
            if attention_mask is not None or _has_foreign_attention(attn):
                step.yield_to("a custom attention processor, hook or mask")
                schedule.add_foreign_attention_(x, first, attend)
                schedule.add_mlp_(x, x, layers[1], second)
            else:
                rope = rotary((attn.norm_q, attn.norm_k), matrices, dtype)
                attention = step.attention(users_attention(attn), len(x), None, layers[0].gate is not None)
                schedule.add_block_(x, layers, (first, second), rope, attention)
        return batch

    def _rows_and_rotations(self, indices: Tensor, rotary_emb: tuple[Tensor, Tensor]) -> tuple[TokenRows, Tensor]:
        """Converted once a forward, since every block gets the same tensors."""
        if self.shared is None or self.shared[0] is not indices or self.shared[1] is not rotary_emb[0]:
            cos, sin = (table[:, : table.shape[1] // 2] for table in rotary_emb)
            self.shared = indices, rotary_emb[0], TokenRows.from_index(indices), rotation_matrices(cos, sin)
        return self.shared[2:]
