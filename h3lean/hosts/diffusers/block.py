"""A transformer block's forward, and what the blocks of one model share."""

from __future__ import annotations

import functools
from typing import Any

import torch
from diffusers.models.transformers import transformer_minimax_h3 as h3
from torch import Tensor

from ...backends.kernels import Kernels
from ...kernels.operands import TokenRows, rotation_matrices
from ...parallel.engine import make_engine
from ...sampling.attention import AttentionChoice
from ...sampling.engine import Job
from ...sampling.modulation import modulations, rotary
from ...sampling.schedule import Schedule
from ...settings import Settings
from ..modules import has_hooks, is_patched
from .layers import attention_layers, mlp_layers, users_attention


def _has_foreign_attention(attn: Any) -> bool:
    return (
        type(attn.processor) is not h3.MiniMaxH3AttnProcessor
        or is_patched(attn)
        or any(map(has_hooks, (attn.norm_q, attn.norm_k)))
    )


def _is_observed(block: Any) -> bool:
    """Whether a hook, such as a cache, may keep the block's input to compare it with the output."""
    hooks = getattr(getattr(block, "_diffusers_hook", None), "hooks", ())
    return has_hooks(block) or any("offload" not in name for name in hooks)


def _keeps_host_block(block: Any) -> bool:
    return is_patched(block.ff) or any(map(has_hooks, (block.norm1, block.norm2)))


def _is_wrapped(block: Any) -> bool:
    """By something other than ourselves and the hooks of diffusers and accelerate, which are all partials."""
    return not isinstance(block.forward, functools.partial)


class LeanTransformer:
    """The state behind an optimized model, which holds it as `model.h3lean`."""

    def __init__(self, settings: Settings) -> None:
        self.engine = make_engine(settings)
        self.scheduler: Any = None
        self._tokens = 0
        self.schedule: Schedule | None = None
        self.choice: AttentionChoice | None = None
        self.watched = False
        self.shared: tuple[Tensor, Any, TokenRows, Tensor] | None = None

    @property
    def report(self) -> str:
        """The latest plan and the kernels that ran it, in one line."""
        return self.engine.report

    def start_forward(self, tokens: int) -> None:
        """diffusers does not say when a run starts, so a new length counts as one."""
        if tokens != self._tokens:
            self._tokens = tokens
            self.engine.start_run()

    def choose_attention(self, kernels: Kernels, tokens: int, video_indices: Tensor, time: Tensor) -> AttentionChoice:
        """`time` is the video's timestep, which is 1 - sigma."""
        settings = self.engine.settings
        if not settings.sparse:
            return AttentionChoice(settings, kernels.platform, tokens, (), self.engine.note)
        is_video = torch.zeros(tokens, dtype=torch.int32).index_fill_(0, video_indices.cpu(), 1)
        edges = is_video.diff(prepend=is_video.new_ones(1), append=is_video.new_ones(1)).nonzero().view(-1, 2)
        choice = AttentionChoice(settings, kernels.platform, tokens, edges.tolist(), self.engine.note)
        # The schedule makes the same round trip, so that both are rounded alike.
        sigmas = getattr(self.scheduler, "sigmas", None)
        choice.at_step(float(1 - time.float()), None if sigmas is None else (1 - (1 - sigmas)).tolist())
        return choice

    def job(self, blocks: Any, kernels: Kernels, choice: AttentionChoice, batch: int, tokens: int) -> Job:
        widths = kernels.widths
        guests = (batch - 1) * widths.hidden  # the rest of the batch
        if any(_has_foreign_attention(block.attn) for block in blocks):
            guests += 2 * widths.hidden + 6 * widths.inner
        if any(map(_is_observed, blocks)):
            guests += 3 * batch * widths.hidden
        return Job(
            tokens,
            [(attention_layers(block.attn), mlp_layers(block.ff)) for block in blocks],
            kernels,
            choice.all(users_attention(block.attn) for block in blocks),
            guests * kernels.stream_dtype.itemsize,
            watched=guests > 0 or any(_keeps_host_block(block) or _is_wrapped(block) for block in blocks),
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
        if schedule is None or choice is None or _keeps_host_block(block):
            if choice:
                choice.yield_to("a hook inside a block")
            return type(block).forward(block, hidden_states, temb, adaln_indices, rotary_emb, attention_mask)

        batch = hidden_states.clone() if _is_observed(block) else hidden_states.contiguous()
        rows, matrices = self._rows_and_rotations(adaln_indices, rotary_emb)
        dtype = schedule.kernels.platform.dtype
        first, second = modulations(block, temb, rows, batch, dtype)

        def attend(h: Tensor) -> Tensor:
            return attn(h[None].to(dtype), rotary_emb, attention_mask)[0]

        for x in batch:
            if attention_mask is not None or _has_foreign_attention(attn):
                choice.yield_to("a custom attention processor, hook or mask")
                schedule.add_foreign_attention_(x, first, attend)
                schedule.add_mlp_(x, x, mlp_layers(block.ff), second)
            else:
                turn = rotary((attn.norm_q, attn.norm_k), matrices, dtype)
                layers = attention_layers(attn), mlp_layers(block.ff)
                schedule.add_block_(x, layers, (first, second), turn, choice.pick(users_attention(attn), len(x)))
            if self.watched:
                schedule.collect_()
        return batch

    def _rows_and_rotations(self, indices: Tensor, rotary_emb: tuple[Tensor, Tensor]) -> tuple[TokenRows, Tensor]:
        """Converted once a forward, since every block gets the same tensors."""
        if self.shared is None or self.shared[0] is not indices or self.shared[1] is not rotary_emb[0]:
            cos, sin = (table[:, : table.shape[1] // 2] for table in rotary_emb)
            self.shared = indices, rotary_emb[0], TokenRows.from_index(indices), rotation_matrices(cos, sin)
        return self.shared[2:]
