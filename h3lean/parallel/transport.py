"""What carries tensors between shards, and the ways of using it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

from ..weights.layers import Layer, Projection

Wait = Callable[[], None]


class Transport(Protocol):
    """Sends and receives pair up in the order that they were posted. Tensors are contiguous."""

    devices: dict[int, torch.device]  # of the shards that this process drives
    home: int  # the one of those whose card has the model
    homes: Sequence[int]  # that of every process

    def turn(self, shard: int) -> AbstractContextManager[Any]:
        """Work queued inside runs on the shard's card."""

    def send(self, shard: int, peer: int, tensors: Sequence[Tensor]) -> None: ...

    def receive(self, shard: int, peer: int, tensors: Sequence[Tensor]) -> None: ...

    def start(self) -> Wait:
        """Start all that was posted. Call the result before any shard touches or frees those tensors."""

    def require_same(self, residual: Tensor) -> None:
        """Raise if the processes are not all computing the same forward."""

    def agree(self, decision: bool) -> bool:
        """True if it is so in every process."""

    def drain(self) -> None:
        """Return once nothing is running."""


def deliver(transport: Transport) -> None:
    wait = transport.start()
    wait()


def copy_to(transport: Transport, shard: int, value: Any) -> Any:
    """`value`, which is on the model's card, on that of `shard`. The copies are only posted."""
    if shard == transport.home:
        return value
    sent, received = [], []

    def twin(tensor: Tensor) -> Tensor:
        sent.append(tensor)
        received.append(torch.empty(tensor.shape, dtype=tensor.dtype, device=transport.devices[shard]))
        return received[-1]

    with transport.turn(shard):
        copied = _map_tensors(twin, value)
    transport.send(transport.home, shard, [tensor.contiguous() for tensor in sent])
    transport.receive(shard, transport.home, received)
    return copied


def gather(transport: Transport, whole: Tensor, spans: Mapping[int, slice], parts: Mapping[int, Tensor]) -> None:
    """Bring every process's `whole` up to date with the shards' rows of it. `parts` are those in this process."""
    for (shard, span), home in itertools.product(spans.items(), transport.homes):
        if shard != home and shard in parts:
            transport.send(shard, home, [parts[shard]])
        if shard != home == transport.home:
            transport.receive(home, shard, [whole[span]])
    deliver(transport)


def nonempty_spans(sizes: Iterable[int]) -> dict[int, slice]:
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return {place: slice(start, stop) for place, (start, stop) in enumerate(edges) if stop > start}


def holding(layer: Layer, weight: Projection) -> Layer:
    """The layer with a weight that is borrowed already, LoRAs applied, in a form that can be copied."""
    borrow: Any = functools.partial(nullcontext, weight)
    return dataclasses.replace(layer, borrow=borrow)


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of weights or kernel operands, with `function` applied to each plain tensor inside."""
    inside = functools.partial(_map_tensors, function)
    if isinstance(value, QuantizedTensor):
        return QuantizedTensor(function(value._qdata), value._layout_cls, inside(value.params))
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map(inside, value))
    if isinstance(value, dict):
        return {key: inside(each) for key, each in value.items()}
    if isinstance(value, functools.partial):
        return functools.partial(value.func, *inside(value.args), **inside(value.keywords))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**{field.name: inside(getattr(value, field.name)) for field in dataclasses.fields(value)})
    return value


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1).view(torch.uint8)
