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

# Blocks of fewer tokens are queued several at a time.
PACE_TOKENS = 8192


def empty_output(tokens: int, width: int, dtype: torch.dtype, device: torch.device, compact: bool) -> Any:
    if compact:
        return Quantized.empty(tokens, width, width // ROTATION, device)
    return torch.empty(tokens, width, dtype=dtype, device=device)


class Schedule:
    """Runs the sublayers of one forward to a plan. Each adds its gated result to `residual`, in place."""

    def __init__(self, plan: Plan, backends: Backends, check_interrupt: Callable[[], None]) -> None:
        self.plan, self.backends, self.check_interrupt = plan, backends, check_interrupt
        self._last_attention: torch.cuda.Event | None = None
        self._unpaced_tokens = 0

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
        self._mark_pace(residual.device, residual.shape[0])
        self.add_output_(ops, residual, attended, layers.out, modulation.gate)

    def add_output_(
        self, ops: Backend, residual: Tensor, attended: Tensor | Quantized, layer: Layer, gate: Gate
    ) -> None:
        with layer.borrow() as out:
            for rows, part, gates in self._in_chunks(self.plan.chunk, residual, attended, gate):
                ops.add_projection_(rows, part, out, gates)

    def add_foreign_attention_(self, residual: Tensor, modulation: Modulation, attend: Projection) -> None:
        """For a patch that replaces the projections too, and so needs the whole sequence at once."""
        self._keep_pace()
        ops = self.backends.platform.library_backend(residual.dtype)
        ops.add_gated_(residual, attend(ops.prepare(residual, modulation.norm)), modulation.gate)
        self._mark_pace(residual.device, residual.shape[0])

    def add_mlp_(self, residual: Tensor, x: Tensor, layers: MlpLayers, modulation: Modulation) -> None:
        ops = self.backends.of(layers, x.dtype)
        with layers.expand.borrow() as expand, layers.contract.borrow() as contract:
            for rows, part, around in self._in_chunks(self.plan.mlp_chunk, residual, x, modulation):
                ops.add_mlp_(rows, ops.prepare(part, around.norm), expand, contract, layers.gate_first, around.gate)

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
            for rows, norm, rotation, place in self._in_chunks(self.plan.chunk, x, modulation.norm, rotary, out):
                ops.project_heads(ops.prepare(rows, norm), projection, rotation, place, parts=parts)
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
                ops.compact_(attended.columns(columns) if len(groups) > 1 else attended, attend(columns))
            else:
                attended[:, columns] = attend(columns)
        return attended

    def _chunks(self, tokens: int, chunk: int) -> Iterator[slice]:
        for span in token_chunks(tokens, chunk):
            self.check_interrupt()
            yield span

    def _in_chunks(self, chunk: int, *operands: Any) -> Iterator[Sequence[Any]]:
        tokens = operands[0].shape[0]
        for span in self._chunks(tokens, chunk):
            is_whole = span.stop - span.start == tokens
            yield operands if is_whole else [None if each is None else each[span] for each in operands]

    def _keep_pace(self) -> None:
        """Wait for the previous block's attention.

        A block is so few launches that the whole step would otherwise be queued before
        a cancel could be seen. Its MLP is still queued, so the card never idles.
        """
        if self._last_attention:
            self._last_attention.synchronize()
            self._last_attention = None
        self.check_interrupt()

    def _mark_pace(self, device: torch.device, tokens: int = PACE_TOKENS) -> None:
        self._unpaced_tokens += tokens
        if device.type == "cuda" and self._unpaced_tokens >= PACE_TOKENS:
            self._last_attention, self._unpaced_tokens = torch.cuda.current_stream(device).record_event(), 0
