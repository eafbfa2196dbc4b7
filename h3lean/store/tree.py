"""Lists and dictionaries of tensors as JSON that names the tensors. Nothing is pickled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ..errors import CheckpointError

Nest = Callable[[list[Tensor]], Any]  # makes the host's container of video and audio


def pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for `value`, whose tensors are added to `tensors`."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is Tensor and not (value.is_nested or value.is_sparse or value.is_complex()):
        name = f"tensor_{len(tensors)}"
        tensors[name] = value
        return ["tensor", name]
    if kind in (list, tuple):
        return [kind.__name__, [pack(item, tensors) for item in value]]
    if kind is dict:
        return ["dict", [[pack(key, tensors), pack(item, tensors)] for key, item in value.items()]]
    if kind.__name__ == "NestedTensor":
        return ["streams", [pack(stream, tensors) for stream in value.unbind()]]
    raise CheckpointError(f"it holds a {kind.__name__}, which is not plain data")


def unpack(packed: Any, tensors: Mapping[str, Tensor], nest: Nest) -> Any:
    try:
        return _unpack(packed, tensors, {"list": list, "tuple": tuple, "streams": nest})
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError("its record is malformed") from error


def _unpack(node: Any, tensors: Mapping[str, Tensor], makers: Mapping[str, Callable[[Any], Any]]) -> Any:
    """No closure: one that calls itself would keep the tensors until the next garbage collection."""
    if not isinstance(node, list):
        return node
    kind, content = node
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {_unpack(key, tensors, makers): _unpack(item, tensors, makers) for key, item in content}
    return makers[kind]([_unpack(item, tensors, makers) for item in content])
