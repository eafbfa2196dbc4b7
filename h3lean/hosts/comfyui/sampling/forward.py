"""The lean parts of one forward, standing in for those of ComfyUI's H3 model while it runs.

They are set on the module instances for the length of one call. That puts them beneath
the block patch slots and shows them other packs' patches, whatever the order of nodes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from comfy.ldm.minimax import model as h3
from torch import Tensor

from ....backends.interface import Attention
from ....kernels.operands import Rotary, TokenRows
from ....sampling.edges import DeferredRows, edge_chunks
from ....sampling.modulation import Modulation, modulations, rotary
from ....sampling.run import Step
from ...modules import has_hooks, has_own_forward, replaced
from ..attention import is_from_sparse_node, users_attention
from ..layers import attention_layers, mlp_layers
from ..resuming.side_effects import beneath_wrappers, memory_of
from .first_use import linear_as_resident, merged_on_the_way
from .patches import block_patches, blocks_of, has_foreign_attention, keeps_host_block
from .step_cache import caching
from .streaming import OPTION, Streaming

BLOCK_PATCH = "another node's patch on the blocks"


class LeanForward:
    def __init__(self, step: Step, streaming: Streaming | None, foreign_code: list[Any]) -> None:
        """`foreign_code` is what other packs have attached to the network."""
        self.step, self.backends, self._foreign_code = step, step.job.backends, foreign_code
        self.dtype, self._streaming = self.backends.platform.dtype, streaming
        self._rows: TokenRows | None = None
        self._rotations: tuple[Tensor, Tensor] | None = None  # as the host and as we have them

    @contextmanager
    def installed(self, network: Any, guest_blocks: list[Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for block in blocks_of(network):
                if keeps_host_block(block):
                    stack.enter_context(self._lean_sublayers(block))
                else:
                    stack.enter_context(_standing_in(block, self.block))
                if self._streaming:
                    stack.enter_context(
                        _standing_in(block, functools.partial(self._streaming.run_block, block.forward))
                    )
            for block in guest_blocks:
                stack.enter_context(self._lean_sublayers(block))
            for layer in merged_on_the_way(network):
                stack.enter_context(_standing_in(layer, linear_as_resident))
            embed, finish = network.video_patch_proj, network.final_layer
            if not has_hooks(embed):
                stack.enter_context(replaced(embed, "forward", functools.partial(DeferredRows, embed.forward)))
            if not has_own_forward(finish):
                stack.enter_context(_standing_in(finish, _final_layer))
            stack.enter_context(_standing_in(network, functools.partial(self._network, network._forward), "_forward"))
            yield

    def _network(self, inner: Callable[..., Any], network: Any, *args: Any, **kwargs: Any) -> Any:
        """Beneath every wrapper, so that none sees a forward being repeated or replayed."""

        def attempt() -> Any:
            with caching(network, self.step.cached) if self.step.cached else nullcontext():
                return inner(*args, **kwargs)

        # A wrapper may have added these since the step was planned.
        options = args[3] if len(args) > 3 else kwargs.get("transformer_options", {})
        if self._streaming:
            options[OPTION] = False
        observed = bool(block_patches(options)) or any(map(has_hooks, network.blocks))
        compute = functools.partial(self.step.forward, attempt, len(network.blocks), observed)
        if not (journal := self.step.run.journal):
            return compute()

        seen = beneath_wrappers(options)
        inputs = [seen if each is options else each for each in args], {**kwargs, "transformer_options": seen}
        patches = [*self._foreign_code, *seen.values()]
        before = memory_of(patches)
        journal.doubted |= bool(before.packs)

        def watched() -> Any:
            """The first forward may leave a trace, because a resume computes it again."""
            result, after = compute(), memory_of(patches)
            if journal.forwards and after != before:
                packs = " or ".join(sorted(after.packs))
                journal.stop(f"a patch of {packs} remembers earlier steps, and would not see replayed ones")
            return result

        return self.step.journaled(inputs, watched if before.packs else compute)

    @contextmanager
    def _lean_sublayers(self, block: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if type(block.attn) is h3.Attention and not has_own_forward(block.attn):
                stack.enter_context(_standing_in(block.attn, self.attention))
            else:
                self.step.yield_to(BLOCK_PATCH)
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
        if is_from_sparse_node(attention):  # through a patch that chains that node's
            attention = None
        if unknown or rope_freqs is None or not x.is_contiguous():
            if attention is not None:
                self.step.yield_to(BLOCK_PATCH)
                unknown["attention"] = attention
            with self._lean_sublayers(block):
                return type(block).forward(block, x, t_emb, mod_segments, rope_freqs, options, **unknown)

        first, second = modulations(block, t_emb, self._token_rows(mod_segments, x), x, x.dtype)
        attn, mlp = block.attn, mlp_layers(block.mlp, x.device, self.dtype)
        if attention is not None or (has_foreign_attention(block) and not self._is_sparse(attn, options)):
            self.step.yield_to(BLOCK_PATCH)
            foreign = attn if attention is None else attention
            attend = functools.partial(foreign, rope_freqs=rope_freqs, transformer_options=options)
            self.step.schedule.add_foreign_attention_(x, first, attend)
        else:
            layers, operands = (
                attention_layers(attn, x.device, self.dtype),
                self._attention(attn, x, rope_freqs, options),
            )
            if not (self._streaming and self._streaming.halved):
                self.step.schedule.add_block_(x, (layers, mlp), (first, second), *operands)
                return x
            self.step.schedule.add_attention_(x, x, layers, first, *operands)
        self._before_mlp(block.mlp)
        self.step.schedule.add_mlp_(x, x, mlp, second)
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
            self.step.yield_to(BLOCK_PATCH)
            return type(attn).forward(attn, x, rope_freqs, options, **unknown)
        # A patch that protects float16 has out_proj return more than float16 holds.
        widened = x.dtype == torch.float16 and has_own_forward(attn.out_proj)
        out = x.new_zeros(x.shape, dtype=torch.float32 if widened else x.dtype)
        layers, neutral = attention_layers(attn, x.device, self.dtype), Modulation.neutral(out)
        self.step.schedule.add_attention_(
            out, x.contiguous(), layers, neutral, *self._attention(attn, x, rope_freqs, options)
        )
        return out

    def mlp(self, patch: Callable[..., Tensor] | None, mlp: Any, x: Tensor, *args: Any, **unknown: Any) -> Tensor:
        forward = patch or functools.partial(type(mlp).forward, mlp)
        self._before_mlp(mlp)
        if args or unknown or x.ndim != 2:
            return forward(x, *args, **unknown)
        if patch or not self._is_planned(x):
            return self.step.schedule.map_chunks(forward, x)
        out = x.new_zeros(x.shape)
        self.step.schedule.add_mlp_(out, x.contiguous(), mlp_layers(mlp, x.device, self.dtype), Modulation.neutral(x))
        return out

    def _before_mlp(self, mlp: Any) -> None:
        if self._streaming:
            self._streaming.before_mlp(mlp)

    def _token_rows(self, segments: Any, x: Tensor) -> TokenRows:
        """The blocks of a forward get the same segments, unless a patch changes them."""
        plain = all(type(row) is int for _, _, row in segments)
        rows = self._rows
        if not (
            plain
            and rows
            and rows.runs == tuple(segments)
            and (len(rows.index), rows.index.device) == (len(x), x.device)
        ):
            rows = TokenRows.from_runs(segments, x)
            self._rows = rows if plain else None
        return rows

    def _is_sparse(self, attn: Any, options: dict[str, Any]) -> bool:
        """On its sparse steps, the host's sparse node goes past other packs' attention."""
        job = self.step.job
        wanted = job.request.host_sparse and job.choice.sparse_at(self.step.moment, *_block_facts(attn, options))
        return bool(wanted)

    def _is_planned(self, x: Tensor) -> bool:
        return x.dtype in (self.dtype, self.backends.residual_dtype)

    def _attention(self, attn: Any, x: Tensor, rope_freqs: Tensor, options: dict[str, Any]) -> tuple[Rotary, Attention]:
        # Kernels convert each view once, and a patch between blocks may edit the table in place.
        if not self._rotations or self._rotations[0] is not rope_freqs or self.step.job.request.observed:
            self._rotations = rope_freqs, rope_freqs[0, :, 0]
        return (
            rotary((attn.q_norm, attn.k_norm), self._rotations[1], x.dtype),
            self.step.attention(users_attention(attn, options, x.device), len(x), *_block_facts(attn, options)),
        )


def _block_facts(attn: Any, options: dict[str, Any]) -> tuple[int | None, bool]:
    return options.get("block_index"), getattr(attn, "to_gate_compress", None) is not None


def _standing_in(module: Any, forward: Callable[..., Any], name: str = "forward") -> Any:
    return replaced(module, name, functools.partial(_untraced, forward, module))


@torch.compiler.disable
def _untraced(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A torch.compile node further on must call the schedule, not trace it."""
    return forward(*args, **kwargs)


def _final_layer(
    layer: Any, x: Tensor, t_emb: Tensor, video_seg: Any, audio_seg: Any, *args: Any, **kwargs: Any
) -> Any:
    """The host's own final layer, on the video rows a chunk at a time. The image model has no audio."""

    def part(segment: Any, span: slice) -> tuple[int, int, Any]:
        start, _, row = segment
        return span.start, span.stop, row[span.start - start : span.stop - start] if torch.is_tensor(row) else row

    first_audio_row = audio_seg and part(audio_seg, slice(audio_seg[0], min(audio_seg[0] + 1, audio_seg[1])))
    results = [
        type(layer).forward(
            layer, x, t_emb, part(video_seg, span), first_audio_row if i else audio_seg, *args, **kwargs
        )
        for i, span in enumerate(edge_chunks(*video_seg[:2]))
    ]
    return type(results[0])([torch.cat([each[0] for each in results]), *results[0][1:]])
