"""The lean parts of one forward, standing in for those of ComfyUI's H3 model while it runs.

They are set on the module instances for the length of one call. That puts them beneath
the block patch slots and shows them other packs' patches, whatever the order of nodes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from comfy.ldm.minimax import model as h3
from torch import Tensor

from ....backends.interface import Attention
from ....kernels.operands import Rotary, TokenRows
from ....sampling.attention import AttentionChoice
from ....sampling.edges import DeferredRows, edge_chunks
from ....sampling.modulation import Modulation, modulations, rotary
from ....sampling.schedule import Schedule
from ...modules import has_hooks, has_own_forward, is_patched, replaced
from ..attention import users_attention
from ..layers import attention_layers, mlp_layers

BLOCK_PATCH = "another node's patch on the blocks"


def keeps_host_block(block: Any) -> bool:
    """Whether a patch needs the block's own forward. Its attention and MLP can still be lean."""
    return (
        has_own_forward(block)
        or type(block).forward is not h3.DiTBlock.forward
        or any(map(is_patched, (block.norm1, block.norm2, block.mlp)))
        or type(block.mlp) is not h3.MLP
    )


def has_foreign_attention(block: Any) -> bool:
    return is_patched(block.attn) or type(block.attn) is not h3.Attention


def has_block_patches(options: dict[str, Any]) -> bool:
    return bool(options.get("patches_replace", {}).get("dit"))


class LeanForward:
    def __init__(self, schedule: Schedule, choice: AttentionChoice, tokens: int, keep_spread: bool) -> None:
        """With `keep_spread`, the residual may stay on several cards from block to block."""
        self.schedule, self.choice, self.keep_spread = schedule, choice, keep_spread
        self._unread: Sequence[Any] = ()  # the blocks whose result goes nowhere but into the next
        self.dtype = schedule.kernels.platform.dtype
        # Made out here, because in later releases an allocation must not outlive its block.
        self._index = torch.zeros(tokens, dtype=torch.int32, device=schedule.kernels.platform.device)
        self._rows: TokenRows | None = None

    @contextmanager
    def installed(self, model: Any, guest_blocks: list[Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for block in model.blocks:
                if keeps_host_block(block):
                    stack.enter_context(self._lean_sublayers(block))
                else:
                    stack.enter_context(_standing_in(block, self.block))
            for block in guest_blocks:
                stack.enter_context(self._lean_sublayers(block))
            embed, finish = model.video_patch_proj, model.final_layer
            if not has_hooks(embed):
                stack.enter_context(replaced(embed, "forward", functools.partial(DeferredRows, embed.forward)))
            if not has_own_forward(finish):
                stack.enter_context(_standing_in(finish, _final_layer))
            if self.keep_spread and not has_own_forward(model, "_forward"):
                stack.enter_context(replaced(model, "_forward", functools.partial(self._host_loop, model)))
            yield

    def _host_loop(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """A wrapper that calls the blocks by itself, and may read what they return, never comes through here."""
        self._unread = list(model.blocks)[:-1]
        try:
            return type(model)._forward(model, *args, **kwargs)
        finally:
            self._unread = ()

    @contextmanager
    def _lean_sublayers(self, block: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if type(block.attn) is h3.Attention and not has_own_forward(block.attn):
                stack.enter_context(_standing_in(block.attn, self.attention))
            else:
                self.choice.yield_to(BLOCK_PATCH)
            patch = None if type(block.mlp) is h3.MLP and not has_own_forward(block.mlp) else block.mlp.forward
            stack.enter_context(_standing_in(block.mlp, functools.partial(self.mlp, patch)))
            yield

    def block(
        self,
        block: Any,
        x: Tensor,
        t_emb: Tensor,
        mod_segments: Any,
        rope_freqs: Tensor,
        transformer_options: dict[str, Any] | None = None,
        attention: Any = None,
        **unknown: Any,
    ) -> Tensor:
        options = {} if transformer_options is None else transformer_options
        if unknown or rope_freqs is None or not x.is_contiguous():
            self.schedule.collect_()
            if attention is not None:
                self.choice.yield_to(BLOCK_PATCH)
                unknown["attention"] = attention
            with self._lean_sublayers(block):
                return type(block).forward(block, x, t_emb, mod_segments, rope_freqs, options, **unknown)

        first, second = modulations(block, t_emb, self._token_rows(mod_segments, x), x, x.dtype)
        attn, mlp = block.attn, mlp_layers(block.mlp, x.device, self.dtype)
        if attention is not None or has_foreign_attention(block):
            self.choice.yield_to(BLOCK_PATCH)
            foreign = attn if attention is None else attention
            attend = functools.partial(foreign, rope_freqs=rope_freqs, transformer_options=options)
            self.schedule.add_foreign_attention_(x, first, attend)
            self.schedule.add_mlp_(x, x, mlp, second)
            return x
        layers = attention_layers(attn, x.device, self.dtype), mlp
        self.schedule.add_block_(x, layers, (first, second), *self._attention(attn, x, rope_freqs, options))
        if block not in self._unread or has_block_patches(options):
            self.schedule.collect_()
        return x

    def attention(
        self,
        attn: Any,
        x: Tensor,
        rope_freqs: Tensor | None = None,
        transformer_options: dict[str, Any] | None = None,
        **unknown: Any,
    ) -> Tensor:
        options = {} if transformer_options is None else transformer_options
        if unknown or rope_freqs is None or not self._is_planned(x):
            self.choice.yield_to(BLOCK_PATCH)
            return type(attn).forward(attn, x, rope_freqs, options, **unknown)
        # A patch that protects float16 has out_proj return more than float16 holds.
        widened = x.dtype == torch.float16 and has_own_forward(attn.out_proj)
        out = x.new_zeros(x.shape, dtype=torch.float32 if widened else x.dtype)
        layers, neutral = attention_layers(attn, x.device, self.dtype), Modulation.neutral(out)
        self.schedule.add_attention_(
            out, x.contiguous(), layers, neutral, *self._attention(attn, x, rope_freqs, options)
        )
        return out

    def mlp(self, patch: Callable[..., Tensor] | None, mlp: Any, x: Tensor, *args: Any, **unknown: Any) -> Tensor:
        forward = patch or functools.partial(type(mlp).forward, mlp)
        if args or unknown or x.ndim != 2:
            return forward(x, *args, **unknown)
        if patch or not self._is_planned(x):
            return self.schedule.map_chunks(forward, x)
        out = x.new_zeros(x.shape)
        self.schedule.add_mlp_(out, x.contiguous(), mlp_layers(mlp, x.device, self.dtype), Modulation.neutral(x))
        return out

    def _token_rows(self, segments: Any, x: Tensor) -> TokenRows:
        """The blocks of a forward get the same segments, unless a patch changes them."""
        plain = all(type(row) is int for _, _, row in segments)
        if plain and x.shape[:1] == self._index.shape and x.device == self._index.device:
            self._rows = self._rows or TokenRows.from_runs(segments, x, self._index)
            if self._rows.runs == tuple(segments):
                return self._rows
        return TokenRows.from_runs(segments, x)

    def _is_planned(self, x: Tensor) -> bool:
        return x.dtype in (self.dtype, self.schedule.kernels.stream_dtype)

    def _attention(self, attn: Any, x: Tensor, rope_freqs: Tensor, options: dict[str, Any]) -> tuple[Rotary, Attention]:
        return (
            rotary((attn.q_norm, attn.k_norm), rope_freqs[0, :, 0], x.dtype),
            self.choice.pick(users_attention(attn, options, x.device), len(x)),
        )


def _standing_in(module: Any, forward: Callable[..., Any]) -> Any:
    return replaced(module, "forward", functools.partial(_untraced, forward, module))


@torch.compiler.disable
def _untraced(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A torch.compile node further on must call the schedule, not trace it."""
    return forward(*args, **kwargs)


def _final_layer(
    layer: Any, x: Tensor, t_emb: Tensor, video_seg: Any, audio_seg: Any, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """The host's own final layer, on the video rows a chunk at a time."""

    def part(segment: Any, span: slice) -> tuple[int, int, Any]:
        start, _, row = segment
        return span.start, span.stop, row[span.start - start : span.stop - start] if torch.is_tensor(row) else row

    first_audio_row = part(audio_seg, slice(audio_seg[0], min(audio_seg[0] + 1, audio_seg[1])))
    results = [
        type(layer).forward(
            layer, x, t_emb, part(video_seg, span), first_audio_row if i else audio_seg, *args, **kwargs
        )
        for i, span in enumerate(edge_chunks(*video_seg[:2]))
    ]
    return torch.cat([video for video, _ in results]), results[0][1]
