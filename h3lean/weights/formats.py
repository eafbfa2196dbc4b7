"""What the engine can do with a weight, by the format that it is stored in."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import torch
from comfy_kitchen import tensor as kitchen
from torch import Tensor

from ..geometry import ROTATION

# Every tensor of these layouts is either shared by all output rows or stored
# row by row (block scales in runs of 128 rows, and a head is 128 rows).
ROW_MAJOR_LAYOUTS = (
    kitchen.TensorWiseINT8Layout,
    kitchen.TensorCoreFP8Layout,
    kitchen.TensorCoreMXFP8Layout,
    kitchen.TensorCoreNVFP4Layout,
    kitchen.AsymW4A8Int8Layout,
    kitchen.TensorCoreConvRotW4A4Layout,
)
PER_ROW_FIELDS = ("scale", "block_scale", "s_channel")


class Access(enum.IntEnum):
    """What a backend may do with a layer, from the most to the least."""

    CONVROT = 0  # read its rotated INT8 rows, in whole tiles
    SLICEABLE = 1  # borrow its weight, and slice that by rows
    OPAQUE = 2  # call it


def is_quantized(weight: Any) -> bool:
    return isinstance(weight, kitchen.QuantizedTensor)


def is_int8(weight: Any) -> bool:
    return is_quantized(weight) and weight.layout_cls is kitchen.TensorWiseINT8Layout and not weight.params.transposed


def is_convrot(weight: Any) -> bool:
    return is_int8(weight) and weight.params.convrot and weight.params.convrot_groupsize == ROTATION


def is_sliceable(weight: Any) -> bool:
    if not is_quantized(weight):
        return type(weight) in (Tensor, torch.nn.Parameter)
    params = weight.params
    repacked = getattr(params, "transposed", False) or getattr(params, "mma_packed", False)
    return (
        issubclass(weight.layout_cls, ROW_MAJOR_LAYOUTS)
        and not repacked
        and getattr(params, "correction", None) is None
    )


def in_floats(quantized: Any, dtype: torch.dtype) -> Tensor:
    params = dataclasses.replace(quantized.params, orig_dtype=dtype)
    return kitchen.QuantizedTensor(quantized._qdata, quantized._layout_cls, params).dequantize()


def access_to(weight: Any) -> Access:
    if is_convrot(weight) and weight.shape[0] % ROTATION == 0:
        return Access.CONVROT
    return Access.SLICEABLE if is_sliceable(weight) else Access.OPAQUE


def are_stackable(weights: Sequence[Any]) -> bool:
    """Other formats have scales that all rows of one weight share."""
    floats = not any(map(is_quantized, weights))
    return all(map(is_sliceable, weights)) and (len(weights) == 1 or floats or all(map(is_convrot, weights)))


def stack_rows(weights: Sequence[Any], rows: Sequence[slice]) -> Any:
    """Each span of each weight. A span past a weight's end adds nothing."""

    def stack(tensors: Sequence[Tensor]) -> Tensor:
        # As bytes, because `cat` lacks some 8-bit float types.
        parts = [tensor.reshape(len(tensor), -1).view(torch.uint8)[span] for tensor in tensors for span in rows]
        return torch.cat(parts).view(tensors[0].dtype).view(-1, *tensors[0].shape[1:])

    first = weights[0]
    if not is_quantized(first):
        return stack(weights)
    data = stack([weight._qdata for weight in weights])
    fields = {
        name: stack([getattr(weight.params, name) for weight in weights])
        for name in PER_ROW_FIELDS
        if hasattr(first.params, name) and getattr(first.params, name).numel() > 1
    }
    params = dataclasses.replace(first.params, orig_shape=(len(data), first.shape[1]), **fields)
    return kitchen.QuantizedTensor(data, first._layout_cls, params)
