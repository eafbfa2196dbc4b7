"""The small bundles of tensors that kernels take. Indexing one by a span of tokens slices it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

Run = tuple[int, int, "int | Tensor"]


@dataclass(frozen=True)
class TokenRows:
    """Which row of a modulation table each token uses, as runs for torch and as an index for Triton."""

    runs: tuple[Run, ...]
    index: Tensor  # int32 [tokens]

    @classmethod
    def from_runs(cls, runs: Iterable[Run], like: Tensor) -> TokenRows:
        runs = tuple((start, stop, row.to(like.device) if torch.is_tensor(row) else row) for start, stop, row in runs)
        index = like.new_zeros(len(like), dtype=torch.int32)
        for start, stop, row in runs:
            index[start:stop] = row
        return cls(runs, index)

    @classmethod
    def from_index(cls, index: Tensor) -> TokenRows:
        rows, lengths = index.unique_consecutive(return_counts=True)
        if len(rows) > 64:  # past this, one gather beats a launch for each run
            return cls(((0, len(index), index),), index.int())
        stops = lengths.cumsum(0).tolist()
        return cls(tuple(zip([0, *stops[:-1]], stops, rows.tolist(), strict=True)), index.int())

    def __getitem__(self, span: slice) -> TokenRows:
        if span.stop - span.start == self.index.shape[0]:
            return self
        runs = []
        for start, stop, row in self.runs:
            first, last = max(start, span.start), min(stop, span.stop)
            if first < last:
                if isinstance(row, Tensor) and row.ndim:
                    row = row[first - start : last - start]
                runs.append((first - span.start, last - span.start, row))
        return TokenRows(tuple(runs), self.index[span])


@dataclass(frozen=True)
class Norm:
    """RMS norm with modulation: `x / rms(x) * gain[row] + shift[row]`."""

    gain: Tensor  # [table rows, width]
    shift: Tensor
    eps: float
    rows: TokenRows

    def __getitem__(self, span: slice) -> Norm:
        return Norm(self.gain, self.shift, self.eps, self.rows[span])


@dataclass(frozen=True)
class Gate:
    """The residual update `x += table[row] * update`."""

    table: Tensor  # [table rows, width]
    rows: TokenRows

    def __getitem__(self, span: slice) -> Gate:
        return Gate(self.table, self.rows[span])

    def times(self, factor: float) -> Gate:
        return Gate(self.table * factor, self.rows)


@dataclass(frozen=True)
class Rotary:
    """Per-head RMS norm of Q and K, then split-half RoPE by `[tokens, pairs, 2, 2]` rotation matrices."""

    weights: Tensor  # [2, head_dim]: Q's, then K's
    eps: float
    matrices: Tensor

    def __getitem__(self, span: slice) -> Rotary:
        return Rotary(self.weights, self.eps, self.matrices[span])


def rotation_matrices(cos: Tensor, sin: Tensor) -> Tensor:
    return torch.stack([cos, -sin, sin, cos], dim=2).unflatten(2, (2, 2))


def split_heads(qkv: Tensor, head_dim: int, interleaved: bool, parts: int = 3) -> tuple[Tensor, ...]:
    """Q, K, V and any gate as `[..., heads, head_dim]` views of a projection."""
    if interleaved:
        return qkv.unflatten(-1, (-1, parts, head_dim)).unbind(-2)
    return qkv.unflatten(-1, (parts, -1, head_dim)).unbind(-3)


@dataclass(frozen=True)
class Quantized:
    """Rotated INT8 rows, with one float32 scale for each row or for each rotation in a row."""

    values: Tensor  # int8 [rows, width]
    scales: Tensor  # [rows, 1] or [rows, width / 256]

    @classmethod
    def empty(cls, rows: int, width: int, scales: int, device: torch.device) -> Quantized:
        return cls(
            torch.empty(rows, width, dtype=torch.int8, device=device),
            torch.empty(rows, scales, dtype=torch.float32, device=device),
        )

    def __getitem__(self, span: slice) -> Quantized:
        return Quantized(self.values[span], self.scales[span])

    def columns(self, span: slice) -> Quantized:
        run = self.values.shape[1] // self.scales.shape[1]
        return Quantized(self.values[:, span], self.scales[:, span.start // run : span.stop // run])


def in_float64(x: Quantized | Tensor) -> Tensor:
    if isinstance(x, Tensor):
        return x.double()
    return (x.values.view(len(x.values), x.scales.shape[1], -1).double() * x.scales[..., None]).flatten(1)
