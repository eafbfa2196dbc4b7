"""One transformer block, by head group and token chunk. Written once for every host and backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ..backends.interface import Attention, Backend, Prepared
from ..backends.select import Backends
from ..geometry import ROTATION, spans, token_chunks
from ..kernels.operands import Gate, Quantized, Rotary
from ..plan import Plan
from ..weights.layers import AttentionLayers, Layer, MlpLayers, Projection, SideBySide, select_heads
from .modulation import Modulation

# Takes the projection onto some heads, the width of its result and, if there is one, the place for that.
HeadProjector = Callable[[Projection, int, "Tensor | None"], Tensor]


def empty_output(tokens: int, width: int, dtype: torch.dtype, device: torch.device, compact: bool) -> Any:
    if compact:
        return Quantized.empty(tokens, width, width // ROTATION, device)
    return torch.empty(tokens, width, dtype=dtype, device=device)


class Schedule:
    """Runs the sublayers of one forward to a plan. Each adds its gated result to `residual`, in place."""

    def __init__(self, plan: Plan, backends: Backends, check_interrupt: Callable[[], None]) -> None:
        self.plan, self.backends, self.check_interrupt = plan, backends, check_interrupt
        self._last_attention: torch.cuda.Event | None = None

    def add_block_(
        self,
        residual: Tensor,
        layers: tuple[AttentionLayers, MlpLayers],
        modulations: Sequence[Modulation],
        rotary: Rotary,
        attention: Attention,
    ) -> None:
        self.add_attention_(residual, residual, layers[0], modulations[0], rotary, attention)
        self.add_mlp_(residual, residual, layers[1], modulations[1])

    @contextmanager
    def in_sequence(self, unread: range) -> Iterator[None]:
        """Around a forward's blocks. The results of the `unread` ones go nowhere but into the next."""
        yield

    def agree(self, decision: bool) -> bool:
        """The same in every process that takes part."""
        return decision

    def close(self) -> None:
        """Return once no other card is working for this schedule."""

    def add_attention_(
        self,
        residual: Tensor,
        x: Tensor,
        layers: AttentionLayers,
        modulation: Modulation,
        rotary: Rotary,
        attention: Attention,
    ) -> None:
        self._keep_pace()
        layers = layers.with_gate(attention.costs.gated)
        ops = self.backends.of(layers, x.dtype)
        with ExitStack() as borrowed:
            qkv = [borrowed.enter_context(layer.borrow()) for layer in layers.projections]
            attended = self._attend(ops, x, qkv, layers, modulation, rotary, attention)
        self._mark_pace(residual.device)
        self.add_output_(ops, residual, attended, layers.out, modulation.gate)

    def add_output_(
        self, ops: Backend, residual: Tensor, attended: Tensor | Quantized, layer: Layer, gate: Gate
    ) -> None:
        with layer.borrow() as out:
            for span in self._chunks(len(residual), self.plan.chunk):
                ops.add_projection_(residual[span], attended[span], out, gate[span])

    def add_foreign_attention_(self, residual: Tensor, modulation: Modulation, attend: Projection) -> None:
        """For a patch that replaces the projections too, and so needs the whole sequence at once."""
        self._keep_pace()
        ops = self.backends.platform.library_backend(residual.dtype)
        ops.add_gated_(residual, attend(ops.prepare(residual, modulation.norm)), modulation.gate)
        self._mark_pace(residual.device)

    def add_mlp_(self, residual: Tensor, x: Tensor, layers: MlpLayers, modulation: Modulation) -> None:
        ops = self.backends.of(layers, x.dtype)
        with layers.expand.borrow() as expand, layers.contract.borrow() as contract:
            for span in self._chunks(len(x), self.plan.mlp_chunk):
                prepared = ops.prepare(x[span], modulation.norm_at(span))
                ops.add_mlp_(residual[span], prepared, expand, contract, layers.gate_first, modulation.gate[span])
                del prepared

    def map_chunks(self, function: Projection, x: Tensor) -> Tensor:
        """For a patch that replaces the MLP, which treats each token alone."""
        result = None
        for span in self._chunks(len(x), self.plan.chunk):
            part = function(x[span])
            result = part.new_empty(len(x), part.shape[1]) if result is None else result
            result[span] = part
        return function(x) if result is None else result

    def is_compact(self, ops: Backend, layers: AttentionLayers) -> bool:
        return ops.always_compact or (self.plan.compact and layers.out.convrot)

    def head_projector(
        self, ops: Backend, x: Tensor, modulation: Modulation, rotary: Rotary, parts: int
    ) -> HeadProjector:
        kept: Prepared = ops.prepare(x, modulation.norm) if self.plan.keep_input else None

        def project(projection: Projection, width: int, out: Tensor | None) -> Tensor:
            if kept is not None:
                return ops.project_heads(kept, projection, rotary, out, parts=parts)
            out = x.new_empty(len(x), width, dtype=ops.dtype) if out is None else out
            for span in self._chunks(len(x), self.plan.chunk):
                prepared = ops.prepare(x[span], modulation.norm_at(span))
                ops.project_heads(prepared, projection, rotary[span], out[span], parts=parts)
                del prepared
            return out

        return project

    def _attend(
        self,
        ops: Backend,
        x: Tensor,
        qkv: list[Projection],
        layers: AttentionLayers,
        modulation: Modulation,
        rotary: Rotary,
        attention: Attention,
    ) -> Tensor | Quantized:
        tokens, inner, parts = len(x), layers.heads * layers.head_dim, attention.costs.parts
        groups = spans(inner, self.plan.heads_per_group * layers.head_dim)
        compact, project = self.is_compact(ops, layers), self.head_projector(ops, x, modulation, rotary, parts)

        def attend(columns: slice) -> Tensor:
            self.check_interrupt()
            unstacked = len(qkv) == parts and len(groups) == 1 and tokens <= x.shape[1] // 2
            projection = SideBySide(qkv) if unstacked else select_heads(qkv, columns, inner)
            heads = project(projection, parts * (columns.stop - columns.start), None)
            return attention.run(*heads.view(tokens, parts, -1, layers.head_dim).unbind(1))

        if len(groups) == 1 and not compact:
            return attend(groups[0])
        attended = empty_output(tokens, inner, ops.dtype, x.device, compact)
        for columns in groups:
            if compact:
                ops.compact_(attended.columns(columns), attend(columns))
            else:
                attended[:, columns] = attend(columns)
        return attended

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

    def _mark_pace(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._last_attention = torch.cuda.current_stream(device).record_event()
