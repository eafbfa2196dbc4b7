"""One block over several shards. Written once, for cards in one process and for ranks of many.

In each round, the shards that hold tokens project them onto a few heads of every shard, and each shard
attends with its own. Meanwhile the next round's projections travel there and the last round's results
travel back. Then each finishes the block on its own tokens, which it keeps for the next block.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..backends.interface import Attention, Backend
from ..backends.select import Backends
from ..errors import UnsupportedError
from ..kernels.operands import Rotary
from ..sampling.modulation import Modulation
from ..sampling.schedule import Schedule
from ..weights.layers import AttentionLayers, Layer, MlpLayers, select_heads
from .split import Split
from .transport import Transport, Wait, copy_to, deliver, gather, holding, nonempty_spans
from .worker import Round, Worker


class ShardedSchedule(Schedule):
    def __init__(
        self, split: Split, backends: Backends, check_interrupt: Callable[[], None], transport: Transport
    ) -> None:
        super().__init__(split, backends, check_interrupt)
        self.transport, self._shards = transport, split.shards
        self._schedules = [Schedule(shard.plan, backends, check_interrupt) for shard in split.shards]
        self._tokens = nonempty_spans(shard.tokens for shard in split.shards)
        self._residual: Tensor | None = None  # the residual, while it is out of date
        self._rows: dict[int, tuple[Tensor, Tensor]] = {}  # the shards' parts of it, and their rotations
        self._unread, self._block = range(0), 0

    @contextmanager
    def in_sequence(self, unread: range) -> Iterator[None]:
        self._unread, self._block = unread, 0
        try:
            yield
        finally:
            self.close()

    def agree(self, decision: bool) -> bool:
        return self.transport.agree(decision)

    def close(self) -> None:
        self.transport.drain()
        self._unread, self._residual, self._rows = range(0), None, {}

    def add_block_(
        self,
        residual: Tensor,
        layers: tuple[AttentionLayers, MlpLayers],
        modulations: Sequence[Modulation],
        rotary: Rotary,
        attention: Attention,
    ) -> None:
        if len(residual) != sum(shard.tokens for shard in self._shards):  # a patch added or dropped tokens
            return super().add_block_(residual, layers, modulations, rotary, attention)
        if residual.device != self.transport.devices[self.transport.home]:
            raise UnsupportedError("The model's blocks lie on several cards. Load it onto one, or disable `devices`.")
        self._keep_pace()
        tokens, (first, second) = self._tokens, modulations
        layers = layers[0].with_gate(attention.costs.gated), layers[1]
        if self._residual is None:
            self._spread(residual, rotary.matrices)
        elif residual.data_ptr() != self._residual.data_ptr():
            raise UnsupportedError("Something moved the residual between blocks. Use split=heads, or one card.")
        copied = self._copy_to(tokens, lambda span: (first[span], rotary.weights))
        operands = {
            shard: (rows, copied[shard][0], Rotary(copied[shard][1], rotary.eps, matrices))
            for shard, (rows, matrices) in self._rows.items()
        }
        ops = self.backends.of(layers[0], residual.dtype)
        with ExitStack() as borrowed:
            rest: dict[int, tuple[Layer, MlpLayers, Modulation]] = {}

            def send_the_rest() -> None:
                out, mlp = layers[0].out, layers[1]
                if self._rows.keys() - {self.transport.home}:
                    out, expand, contract = (
                        holding(layer, borrowed.enter_context(layer.borrow()))
                        for layer in (out, mlp.expand, mlp.contract)
                    )
                    mlp = replace(mlp, expand=expand, contract=contract)
                rest.update(self._copy_to(tokens, lambda span: (out, mlp, second[span])))

            attended = self._exchange_heads(ops, tokens, operands, layers[0], attention, send_the_rest)
            for shard, (rows, modulation, _) in operands.items():
                out, mlp, after = rest.pop(shard)
                with self.transport.turn(shard):
                    self._schedules[shard].add_output_(ops, rows, attended.pop(shard), out, modulation.gate)
                    self._schedules[shard].add_mlp_(rows, rows, mlp, after)
        if self._block not in self._unread:
            self._gather_()
        self._block += 1
        return None

    def add_attention_(
        self,
        residual: Tensor,
        x: Tensor,
        layers: AttentionLayers,
        modulation: Modulation,
        rotary: Rotary,
        attention: Attention,
    ) -> None:
        """Inside a block that a patch runs, only the heads can be shared."""
        self._keep_pace()
        layers = layers.with_gate(attention.costs.gated)
        ops, operands = self.backends.of(layers, x.dtype), {0: (x, modulation, rotary)}
        attended = self._exchange_heads(ops, {0: slice(0, len(x))}, operands, layers, attention, lambda: None)
        self.add_output_(ops, residual, attended.pop(0), layers.out, modulation.gate)

    def _gather_(self) -> None:
        if self._residual is not None:
            gather(
                self.transport, self._residual, self._tokens, {shard: rows for shard, (rows, _) in self._rows.items()}
            )
        self._residual, self._rows = None, {}

    def _spread(self, residual: Tensor, matrices: Tensor) -> None:
        self.transport.require_same(residual)
        self._residual, self._rows = (
            residual,
            self._copy_to(self._tokens, lambda span: (residual[span], matrices[span])),
        )

    def _exchange_heads(
        self,
        ops: Backend,
        tokens: dict[int, slice],
        operands: dict[int, tuple[Tensor, Modulation, Rotary]],
        layers: AttentionLayers,
        attention: Attention,
        near_the_end: Callable[[], None],
    ) -> dict[int, Any]:
        """The attention output for each shard's tokens. What `near_the_end` posts travels during the last rounds."""
        transport, inner = self.transport, layers.heads * layers.head_dim
        rounds = self._rounds(tokens, layers.head_dim, attention.costs.parts)
        workers = {shard: Worker(shard, transport, ops, self.is_compact(ops, layers)) for shard in transport.devices}

        def each(step: Callable[[Worker], None]) -> Wait:
            for shard, worker in workers.items():
                with transport.turn(shard):
                    step(worker)
            return transport.start()

        def send_weights(index: int) -> dict[int, Any]:
            if index == len(rounds) or not operands:
                return {}
            projections = {shard: select_heads(qkv, columns, inner) for shard, columns in rounds[index].columns.items()}
            return self._copy_to(tokens, lambda _: projections)

        def project(index: int) -> Wait:
            weights.append(send_weights(index + 1))
            now = weights.pop(0)
            return each(lambda worker: worker.project(rounds[index], now.get(worker.shard, {})))

        with ExitStack() as borrowed:
            qkv = [borrowed.enter_context(layer.borrow()) for layer in layers.projections] if operands else []
            weights = [send_weights(0)]
            deliver(transport)
            for shard, own in operands.items():
                with transport.turn(shard):
                    workers[shard].hold_tokens(
                        tokens[shard], inner, self._schedules[shard].head_projector(ops, *own, attention.costs.parts)
                    )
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
        return {shard: workers[shard].attended for shard in operands}

    def _rounds(self, tokens: dict[int, slice], head_dim: int, parts: int) -> list[Round]:
        by_round = itertools.chain(*zip(*(shard.groups for shard in self._shards), strict=True))
        rounds = [Round(tokens, {}, head_dim, parts) for _ in self._shards[0].groups]
        for place, columns in nonempty_spans(heads * head_dim for heads in by_round).items():
            rounds[place // len(self._shards)].columns[place % len(self._shards)] = columns
        return rounds

    def _copy_to(self, tokens: dict[int, slice], value_for: Callable[[slice], Any]) -> dict[int, Any]:
        """To each shard of `tokens` that is in this process."""
        here = self.transport.devices
        return {
            shard: copy_to(self.transport, shard, value_for(span)) for shard, span in tokens.items() if shard in here
        }
