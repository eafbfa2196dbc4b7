"""One block over several shares. Written once, for cards in one process and for ranks of many.

In each round, the shares that hold tokens project them onto a few heads of every share, and each share
attends with its own. Meanwhile the next round's projections travel there and the last round's results
travel back. Then each finishes the block on its own tokens, which it keeps for the next block.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..backends.interface import Attention
from ..backends.kernels import Kernels
from ..errors import UnsupportedError
from ..kernels.operands import Rotary
from ..sampling.modulation import Modulation
from ..sampling.schedule import Schedule
from ..weights.layers import AttentionLayers, Layer, MlpLayers, select_heads
from .split import Split
from .transport import Transport, Wait, deliver, gather, holding, lend, nonempty_spans
from .worker import Round, Worker


class ShardedSchedule(Schedule):
    def __init__(
        self, split: Split, kernels: Kernels, check_interrupt: Callable[[], None], transport: Transport
    ) -> None:
        super().__init__(split, kernels, check_interrupt)
        self.transport, self._shares = transport, split.shares
        self._schedules = [Schedule(share.plan, kernels, check_interrupt) for share in split.shares]
        self._tokens = nonempty_spans(share.tokens for share in split.shares)
        self._stream: Tensor | None = None  # the residual, while it is out of date
        self._rows: dict[int, tuple[Tensor, Tensor]] = {}  # the shares' parts of it, and their rotations

    def add_block_(
        self,
        stream: Tensor,
        layers: tuple[AttentionLayers, MlpLayers],
        modulations: Sequence[Modulation],
        rotary: Rotary,
        attention: Attention,
    ) -> None:
        if len(stream) != sum(share.tokens for share in self._shares):  # a patch added or dropped tokens
            return super().add_block_(stream, layers, modulations, rotary, attention)
        if stream.device != self.transport.devices[self.transport.home]:
            raise UnsupportedError("The model's blocks lie on several cards. Load it onto one, or disable `devices`.")
        self._keep_pace()
        tokens, (first, second) = self._tokens, modulations
        if self._stream is None:
            self._spread(stream, rotary.matrices)
        elif stream.data_ptr() != self._stream.data_ptr():
            raise UnsupportedError("Something moved the residual between blocks. Use split=heads, or one card.")
        lent = self._lend(tokens, lambda span: (first[span], rotary.weights))
        operands = {
            share: (rows, lent[share][0], Rotary(lent[share][1], rotary.eps, matrices))
            for share, (rows, matrices) in self._rows.items()
        }
        ops = self.kernels.ops(layers[0], stream.dtype)
        with ExitStack() as borrowed:
            rest: dict[int, tuple[Layer, MlpLayers, Modulation]] = {}

            def lend_the_rest() -> None:
                out, mlp = layers[0].out, layers[1]
                if self._rows.keys() - {self.transport.home}:
                    out, expand, contract = (
                        holding(layer, borrowed.enter_context(layer.borrow()))
                        for layer in (out, mlp.expand, mlp.contract)
                    )
                    mlp = replace(mlp, expand=expand, contract=contract)
                rest.update(self._lend(tokens, lambda span: (out, mlp, second[span])))

            attended = self._exchange_heads(ops, tokens, operands, layers[0], attention, lend_the_rest)
            for share, (rows, modulation, _) in operands.items():
                out, mlp, after = rest.pop(share)
                with self.transport.turn(share):
                    self._schedules[share].add_output_(ops, rows, attended.pop(share), out, modulation.gate)
                    self._schedules[share].add_mlp_(rows, rows, mlp, after)
        return None

    def add_attention_(
        self,
        stream: Tensor,
        x: Tensor,
        layers: AttentionLayers,
        modulation: Modulation,
        rotary: Rotary,
        attention: Attention,
    ) -> None:
        """Inside a block that a patch runs, only the heads can be shared."""
        self._keep_pace()
        self.collect_()
        ops, operands = self.kernels.ops(layers, x.dtype), {0: (x, modulation, rotary)}
        attended = self._exchange_heads(ops, {0: slice(0, len(x))}, operands, layers, attention, lambda: None)
        self.add_output_(ops, stream, attended.pop(0), layers.out, modulation.gate)

    def collect_(self) -> None:
        if self._stream is not None:
            gather(self.transport, self._stream, self._tokens, {share: rows for share, (rows, _) in self._rows.items()})
        self._stream, self._rows = None, {}

    def _spread(self, stream: Tensor, matrices: Tensor) -> None:
        self.transport.require_same(stream)
        self._stream, self._rows = stream, self._lend(self._tokens, lambda span: (stream[span], matrices[span]))

    def _exchange_heads(
        self,
        ops: Any,
        tokens: dict[int, slice],
        operands: dict[int, tuple[Tensor, Modulation, Rotary]],
        layers: AttentionLayers,
        attention: Attention,
        near_the_end: Callable[[], None],
    ) -> dict[int, Any]:
        """The attention output for each share's tokens. What `near_the_end` posts travels during the last rounds."""
        transport, inner = self.transport, layers.heads * layers.head_dim
        rounds = self._rounds(tokens, layers.head_dim)
        workers = {share: Worker(share, transport, ops, self.is_compact(ops, layers)) for share in transport.devices}

        def each(step: Callable[[Worker], None]) -> Wait:
            for share, worker in workers.items():
                with transport.turn(share):
                    step(worker)
            return transport.start()

        def lend_weights(index: int) -> dict[int, Any]:
            if index == len(rounds) or not operands:
                return {}
            projections = {share: select_heads(qkv, columns, inner) for share, columns in rounds[index].columns.items()}
            return self._lend(tokens, lambda _: projections)

        def project(index: int) -> Wait:
            weights.append(lend_weights(index + 1))
            now = weights.pop(0)
            return each(lambda worker: worker.project(rounds[index], now.get(worker.share, {})))

        with ExitStack() as borrowed:
            qkv = [borrowed.enter_context(layer.borrow()) for layer in layers.qkv] if operands else []
            weights = [lend_weights(0)]
            deliver(transport)
            for share, own in operands.items():
                with transport.turn(share):
                    workers[share].hold_tokens(tokens[share], inner, self._schedules[share].head_projector(ops, *own))
            arriving, returning = project(0), []
            for index, round_ in enumerate(rounds):
                self.check_interrupt()
                arriving()
                if index + 1 < len(rounds):
                    arriving = project(index + 1)
                if index == max(0, len(rounds) - 2):
                    near_the_end()
                    rest = transport.start()
                    self._mark_pace(transport.devices[transport.home])
                returning.append(each(functools.partial(Worker.attend, round_=round_, attention=attention)))
                if index:
                    returning.pop(0)()
                    each(functools.partial(Worker.store, round_=rounds[index - 1]))
            rest()
            returning.pop()()
            each(functools.partial(Worker.store, round_=rounds[-1]))
        return {share: workers[share].attended for share in operands}

    def _rounds(self, tokens: dict[int, slice], head_dim: int) -> list[Round]:
        by_round = itertools.chain(*zip(*(share.groups for share in self._shares), strict=True))
        rounds = [Round(tokens, {}, head_dim) for _ in self._shares[0].groups]
        for place, columns in nonempty_spans(heads * head_dim for heads in by_round).items():
            rounds[place // len(self._shares)].columns[place % len(self._shares)] = columns
        return rounds

    def _lend(self, tokens: dict[int, slice], value_for: Callable[[slice], Any]) -> dict[int, Any]:
        """To each share of `tokens` that is in this process."""
        here = self.transport.devices
        return {share: lend(self.transport, share, value_for(span)) for share, span in tokens.items() if share in here}
