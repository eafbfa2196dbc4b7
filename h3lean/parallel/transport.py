"""What the sharded schedule needs from whatever carries tensors between shares."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

Wait = Callable[[int], None]


class Transport(Protocol):
    """Sends and receives pair up in the order that they were posted. Tensors are contiguous."""

    devices: dict[int, torch.device]  # of the shares that this process drives
    home: int  # the one of those whose card has the model
    homes: Sequence[int]  # that of every process

    def turn(self, share: int) -> AbstractContextManager[Any]:
        """Work queued inside runs on the share's card."""

    def send(self, share: int, peer: int, tensor: Tensor) -> None: ...

    def receive(self, share: int, peer: int, tensor: Tensor) -> None: ...

    def start(self) -> Wait:
        """Start all that was posted. Each share must wait for it before it touches or frees those tensors."""

    def require_same(self, stream: Tensor) -> None:
        """Raise if the processes are not all computing the same forward."""

    def drain(self) -> None:
        """Return once nothing is running."""


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of weights or kernel operands, with `function` applied to each plain tensor inside."""
    inside = functools.partial(map_tensors, function)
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
    return tensor.view(-1).view(torch.uint8)
