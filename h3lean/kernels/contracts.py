"""What a kernel assumes of its operands. Given anything else it would not fail, but read the wrong memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import UnsupportedError
from .operands import Gate, Norm, Quantized

HALVES = torch.bfloat16, torch.float16
FLOATS = *HALVES, torch.float32


def require(condition: bool, assumption: str) -> None:
    if not condition:
        raise UnsupportedError(
            f"A kernel of h3lean's needs {assumption}. Set kernels=no_triton, and report this model."
        )


def expect(
    name: str, tensor: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype] = FLOATS, rows_apart: bool = False
) -> None:
    """Contiguous, or with `rows_apart` each row contiguous and the rows any distance apart."""
    dense = tensor.is_contiguous() or (rows_apart and tensor[:1].is_contiguous())
    if not (dense and tensor.shape == tuple(shape) and tensor.dtype in dtypes):
        found = f"{list(tensor.shape)} of {tensor.dtype} with strides {list(tensor.stride())}"
        require(False, f"{name} as contiguous {list(shape)} of {' or '.join(map(str, dtypes))}, not {found}")


def expect_tables(modulation: Norm | Gate, tokens: int, width: int) -> None:
    for table in (modulation.gain, modulation.shift) if isinstance(modulation, Norm) else (modulation.table,):
        expect("a modulation table", table, (table.shape[0], width))
    expect("the tokens' table rows", modulation.rows.index, (tokens,), (torch.int32,))


def expect_rounded(name: str, x: Quantized, shape: Sequence[int], scales: int, rows_apart: bool = False) -> None:
    expect(name, x.values, shape, (torch.int8,), rows_apart)
    expect(f"the scales of {name}", x.scales, (shape[0], scales), (torch.float32,), rows_apart)
