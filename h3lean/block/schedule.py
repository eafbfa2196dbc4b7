"""One transformer block, by head group and token chunk. Written once for every host and kernel set."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..attention.interface import Attention
from ..geometry import ROTATION, spans, token_chunks
from ..kernels.operands import Quantized, Rotary
from ..plan import Plan
from .kernels import Kernels
from .modulation import Modulation
from .weights import AttentionLayers, MlpLayers, Projection, select_heads


class Schedule:
    """Runs the sublayers of one forward to a plan. Each adds its gated result to `stream`, in place."""

    def __init__(self, plan: Plan, kernels: Kernels, check_interrupt: Callable[[], None]) -> None:
        self.plan, self.kernels, self.check_interrupt = plan, kernels, check_interrupt
        self._last_attention: torch.cuda.Event | None = None

    def add_attention_(
        self,
        stream: Tensor,
        x: Tensor,
        layers: AttentionLayers,
        modulation: Modulation,
        rotary: Rotary,
        attention: Attention,
    ) -> None:
        self._keep_pace()
        ops = self.kernels.ops(layers, x.dtype)
        with ExitStack() as borrowed:
            qkv = [borrowed.enter_context(layer.borrow()) for layer in layers.qkv]
            attended = self._attend(ops, x, qkv, layers, modulation, rotary, attention)
        self._mark_pace(stream)
        with layers.out.borrow() as out:
            for span in self._chunks(len(x), self.plan.chunk):
                ops.add_projection_(stream[span], attended[span], out, modulation.gate[span])

    def add_foreign_attention_(self, stream: Tensor, modulation: Modulation, attend: Projection) -> None:
        """For a patch that replaces the projections too, and so needs the whole sequence at once."""
        self._keep_pace()
        ops = self.kernels.portable(stream.dtype)
        ops.add_gated_(stream, attend(ops.prepare(stream, modulation.norm)), modulation.gate)
        self._mark_pace(stream)

    def add_mlp_(self, stream: Tensor, x: Tensor, layers: MlpLayers, modulation: Modulation) -> None:
        ops = self.kernels.ops(layers, x.dtype)
        with layers.expand.borrow() as expand, layers.contract.borrow() as contract:
            for span in self._chunks(len(x), self.plan.mlp_chunk):
                prepared = ops.prepare(x[span], modulation.norm_at(span))
                ops.add_mlp_(stream[span], prepared, expand, contract, layers.gate_first, modulation.gate[span])
                del prepared

    def map_chunks(self, function: Projection, x: Tensor) -> Tensor:
        """For a patch that replaces the MLP, which treats each token alone."""
        result = None
        for span in self._chunks(len(x), self.plan.chunk):
            part = function(x[span])
            result = part.new_empty(len(x), part.shape[1]) if result is None else result
            result[span] = part
        return function(x) if result is None else result

    def _attend(
        self,
        ops: Any,
        x: Tensor,
        qkv: list[Projection],
        layers: AttentionLayers,
        modulation: Modulation,
        rotary: Rotary,
        attention: Attention,
    ) -> Tensor | Quantized:
        tokens, inner = len(x), layers.heads * layers.head_dim
        groups = spans(inner, self.plan.heads_per_group * layers.head_dim)
        compact = ops.always_compact or (self.plan.compact and layers.out.convrot)
        kept = ops.prepare(x, modulation.norm) if self.plan.keep_input else None

        def project(columns: slice) -> Tensor:
            projection = select_heads(qkv, columns, inner)
            if kept is not None:
                return ops.project_heads(kept, projection, rotary, None)
            result = x.new_empty(tokens, 3 * (columns.stop - columns.start), dtype=ops.dtype)
            for span in self._chunks(tokens, self.plan.chunk):
                ops.project_heads(
                    ops.prepare(x[span], modulation.norm_at(span)), projection, rotary[span], result[span]
                )
            return result

        def attend(columns: slice) -> Tensor:
            self.check_interrupt()
            return attention.run(*project(columns).view(tokens, 3, -1, layers.head_dim).unbind(1))

        if compact:
            packed = Quantized.empty(tokens, inner, inner // ROTATION, x.device)
            for columns in groups:
                ops.compact_(packed.columns(columns), attend(columns))
            return packed
        if len(groups) == 1:
            return attend(groups[0])
        plain = x.new_empty(tokens, inner, dtype=ops.dtype)
        for columns in groups:
            plain[:, columns] = attend(columns)
        return plain

    def _chunks(self, tokens: int, chunk: int) -> Iterator[slice]:
        for span in token_chunks(tokens, chunk):
            self.check_interrupt()
            yield span

    def _keep_pace(self) -> None:
        """Wait for the previous block's attention.

        A block is so few launches that the whole step would otherwise be queued before
        a cancel could be seen. Its MLP is still queued, so the card never idles.
        """
        if self._last_attention:
            self._last_attention.synchronize()
        self.check_interrupt()

    def _mark_pace(self, stream: Tensor) -> None:
        if stream.is_cuda:
            self._last_attention = torch.cuda.current_stream(stream.device).record_event()
