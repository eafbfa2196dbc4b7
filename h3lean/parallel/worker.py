"""One shard's part in one block's attention."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..backends.interface import Attention, Backend
from ..kernels.operands import Quantized
from ..sampling.schedule import HeadProjector, empty_output
from ..weights.layers import Projection
from .transport import Transport


@dataclass(frozen=True)
class Round:
    """By shard, the tokens that it projects and the columns of Q that it attends with. Those with none are left out."""

    tokens: dict[int, slice]
    columns: dict[int, slice]
    head_dim: int
    parts: int  # Q, K, V and any gate


class Worker:
    """Each round passes through `project`, `attend` and `store`, and its copies run between them."""

    def __init__(self, shard: int, transport: Transport, ops: Backend, compact: bool) -> None:
        self.shard, self.transport, self.ops, self.compact = shard, transport, ops, compact
        self._inputs: deque[Tensor] = deque()
        self._results: deque[dict[int, Tensor | Quantized]] = deque()

    def hold_tokens(self, span: slice, inner: int, projector: HeadProjector) -> None:
        self._projector = projector
        self.attended = self._empty(_length(span), inner, self.compact)

    def project(self, round_: Round, weights: dict[int, Projection]) -> None:
        """`weights` project onto each shard's heads. This shard's own come last, while the others travel."""
        me, tokens, columns = self.shard, round_.tokens, round_.columns
        if me in columns:
            self._inputs.append(self._empty(sum(map(_length, tokens.values())), round_.parts * _length(columns[me])))
            for peer in tokens.keys() - {me}:
                self.transport.receive(me, peer, [self._inputs[-1][tokens[peer]]])
        for peer in sorted(weights, key=lambda peer: (peer <= me, peer)):
            place = self._inputs[-1][tokens[me]] if peer == me else None
            qkv = self._projector(weights[peer], round_.parts * _length(columns[peer]), place)
            if peer != me:
                self.transport.send(me, peer, [qkv.contiguous()])

    def attend(self, round_: Round, attention: Attention) -> None:
        me, tokens, columns = self.shard, round_.tokens, round_.columns
        self._results.append(arriving := {})
        for peer in columns.keys() - {me} if me in tokens else ():
            arriving[peer] = self._empty(_length(tokens[me]), _length(columns[peer]), self.compact)
            self.transport.receive(me, peer, _tensors(arriving[peer]))
        if me not in columns:
            return
        result: Any = attention.run(*self._inputs.popleft().unflatten(1, (round_.parts, -1, round_.head_dim)).unbind(1))
        if self.compact:
            plain, result = result, self._empty(len(result), result.shape[1], compact=True)
            self.ops.compact_(result, plain)
        else:
            result = result.to(self.ops.dtype).contiguous()
        for peer in tokens.keys() - {me}:
            self.transport.send(me, peer, _tensors(result[tokens[peer]]))
        if me in tokens:
            self._store(columns[me], result[tokens[me]])

    def store(self, round_: Round) -> None:
        for peer, result in self._results.popleft().items():
            self._store(round_.columns[peer], result)

    def _store(self, columns: slice, result: Any) -> None:
        place = self.attended.columns(columns) if self.compact else self.attended[:, columns]
        for target, source in zip(_tensors(place), _tensors(result), strict=True):
            target.copy_(source)

    def _empty(self, rows: int, width: int, compact: bool = False) -> Any:
        return empty_output(rows, width, self.ops.dtype, self.transport.devices[self.shard], compact)


def _tensors(result: Tensor | Quantized) -> list[Tensor]:
    return [result.values, result.scales] if isinstance(result, Quantized) else [result]


def _length(span: slice) -> int:
    return span.stop - span.start
