"""What carries tensors between shares, and the ways of using it."""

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

    devices: dict[int, torch.device]  # of the shares that this process drives
    home: int  # the one of those whose card has the model
    homes: Sequence[int]  # that of every process

    def turn(self, share: int) -> AbstractContextManager[Any]:
        """Work queued inside runs on the share's card."""

    def send(self, share: int, peer: int, tensors: Sequence[Tensor]) -> None: ...

    def receive(self, share: int, peer: int, tensors: Sequence[Tensor]) -> None: ...

    def start(self) -> Wait:
        """Start all that was posted. Call the result before any share touches or frees those tensors."""

    def require_same(self, stream: Tensor) -> None:
        """Raise if the processes are not all computing the same forward."""

    def drain(self) -> None:
        """Return once nothing is running."""


def deliver(transport: Transport) -> None:
    wait = transport.start()
    wait()


def lend(transport: Transport, share: int, value: Any) -> Any:
    """`value`, which is on the model's card, on that of `share`. The copies are only posted."""
    if share == transport.home:
        return value
    sent, received = [], []

    def twin(tensor: Tensor) -> Tensor:
        sent.append(tensor)
        received.append(torch.empty(tensor.shape, dtype=tensor.dtype, device=transport.devices[share]))
        return received[-1]

    with transport.turn(share):
        lent = _map_tensors(twin, value)
    transport.send(transport.home, share, [tensor.contiguous() for tensor in sent])
    transport.receive(share, transport.home, received)
    return lent


def gather(transport: Transport, whole: Tensor, spans: Mapping[int, slice], parts: Mapping[int, Tensor]) -> None:
    """Bring every process's `whole` up to date with the shares' rows of it. `parts` are those in this process."""
    for (share, span), home in itertools.product(spans.items(), transport.homes):
        if share != home and share in parts:
            transport.send(share, home, [parts[share]])
        if share != home == transport.home:
            transport.receive(home, share, [whole[span]])
    deliver(transport)


def nonempty_spans(sizes: Iterable[int]) -> dict[int, slice]:
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return {place: slice(start, stop) for place, (start, stop) in enumerate(edges) if stop > start}


def holding(layer: Layer, weight: Projection) -> Layer:
    """The layer with a weight that is borrowed already, LoRAs applied, in a form that can be lent."""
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
