"""The decoder's transformer blocks, on the operations of the diffusion model's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..backends.dense import BatchedAttention
from ..backends.interface import Backend
from ..backends.select import Platform
from ..geometry import VAE_HEAD_DIM, spans
from ..kernels.operands import Gate, Norm, Rotary, TokenRows, split_heads
from ..kernels.portable.bounded import QUERY_GAIN, bounded_attention
from ..sampling.modulation import Modulation, norm_weight
from ..weights.layers import AttentionLayers, Layer, MlpLayers, SideBySide
from .needs import mlp_chunk


@dataclass(frozen=True)
class DecoderBlock:
    """A host's block. A single QKV layer alternates Q, K and V head by head."""

    attention: AttentionLayers
    mlp: MlpLayers
    norms: tuple[Any, Any]  # the host's modules
    scales: tuple[Tensor, Tensor]
    head_eps: float
    attend: BatchedAttention | None = None  # the user's choice

    @property
    def layers(self) -> list[Layer]:
        return [*self.attention.all, *self.mlp.all]


def why_not_fused(blocks: Sequence[DecoderBlock], platform: Platform) -> str | None:
    if any(block.attention.head_dim != VAE_HEAD_DIM for block in blocks):
        return "the VAE has unusual heads"
    return platform.why_no_hopper_decoder([layer for block in blocks for layer in block.layers])


class BlockRunner:
    """Each weight is returned before the next is borrowed, so a streamed one needs no copy."""

    def __init__(self, block: DecoderBlock, platform: Platform, fused: bool) -> None:
        self.block, self.platform, self.fused = block, platform, fused
        self._tables: list[tuple[Tensor, Tensor, Tensor]] = []
        self._head_gains = torch.ones(2, block.attention.head_dim, dtype=torch.float32 if fused else platform.dtype)
        self._head_gains[0] *= QUERY_GAIN if fused else 1
        attention, mlp = block.attention, block.mlp
        self._attend_heads: Any = None if fused else block.attend or platform.batched_attention()
        self._qkv_ops = self._ops(*attention.qkv)
        self._out_ops, self._expand_ops, self._contract_ops = map(self._ops, (attention.out, *mlp.all))

    def __call__(self, tiles: Tensor, matrices: Tensor) -> Tensor:
        """Updates `[tiles, tokens, width]` in place. `matrices` holds the rotations of all their tokens."""
        attention, x = self.block.attention, tiles.view(-1, tiles.shape[2])
        first, second = self._modulations(x)

        attended = self._out_ops.prepare(self._attend(x, len(tiles), first, matrices), None)
        with attention.out.borrow() as out:
            self._out_ops.add_projection_(x, attended, out, first.gate)
        del attended

        for span in spans(len(x), mlp_chunk(tiles.shape[0], tiles.shape[1], self.fused)):
            self._add_mlp_(x[span], second.norm_at(span), second.gate[span])
        return tiles

    def copy(self, like: Tensor, copy_to: Callable[[Any], Any]) -> BlockRunner:
        """For another card, to which `copy_to` copies a layer or some tensors."""
        self._load_tables(like)
        attention, mlp = self.block.attention, self.block.mlp
        attention = replace(attention, qkv=tuple(map(copy_to, attention.qkv)), out=copy_to(attention.out))
        mlp = replace(mlp, expand=copy_to(mlp.expand), contract=copy_to(mlp.contract))
        other = BlockRunner(replace(self.block, attention=attention, mlp=mlp), self.platform, self.fused)
        other._tables, other._head_gains = copy_to((self._tables, self._head_gains))
        return other

    def _attend(self, x: Tensor, tiles: int, modulation: Modulation, matrices: Tensor) -> Tensor:
        layers, interleaved = self.block.attention, len(self.block.attention.qkv) == 1
        ops, rotary = self._qkv_ops, Rotary(self._head_gains, self.block.head_eps, matrices)
        with ExitStack() as borrowed:
            parts = [borrowed.enter_context(each.borrow()) for each in layers.qkv]
            qkv = parts[0] if interleaved else SideBySide(parts)
            projected = ops.project_heads(ops.prepare(x, modulation.norm), qkv, rotary, None, interleaved)
        heads = split_heads(projected.unflatten(0, (tiles, -1)), layers.head_dim, interleaved)
        if self.fused:
            return bounded_attention(*heads).flatten(0, 1)
        attended = self._attend_heads(*(each.transpose(1, 2) for each in heads))
        return attended.transpose(1, 2).reshape(len(x), -1).nan_to_num_()

    def _add_mlp_(self, x: Tensor, norm: Norm | None, gate: Gate) -> None:
        mlp, ops = self.block.mlp, self._expand_ops
        with mlp.expand.borrow() as expand:
            hidden = ops.expand(ops.prepare(x, norm), expand, mlp.gate_first)
        with mlp.contract.borrow() as contract:
            self._contract_ops.add_contraction_(x, hidden, contract, mlp.gate_first, gate)

    def _ops(self, *layers: Layer) -> Backend:
        platform = self.platform
        return platform.hopper_backend(layers) if self.fused else platform.library_backend(platform.dtype, layers)

    def _load_tables(self, x: Tensor) -> None:
        if not self._tables:
            self._head_gains = self._head_gains.to(x.device, non_blocking=True)
            gains = [norm_weight(norm, x.device, x.dtype)[None] for norm in self.block.norms]
            scales = [scale.to(x, non_blocking=True)[None] for scale in self.block.scales]
            self._tables = [(gain, torch.zeros_like(gain), scale) for gain, scale in zip(gains, scales, strict=True)]

    def _modulations(self, x: Tensor) -> list[Modulation]:
        self._load_tables(x)
        rows = TokenRows(((0, len(x), 0),), x.new_zeros(len(x), dtype=torch.int32))
        return [
            Modulation(Norm(gain, shift, norm.eps, rows), Gate(scale, rows))
            for norm, (gain, shift, scale) in zip(self.block.norms, self._tables, strict=True)
        ]
