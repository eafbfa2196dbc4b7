"""For each family of kernels, small launches and the torch twins that must agree with them.

The launches have the real ones' types and widths, so that they compile what a forward will use.
Those that compile soonest come first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..geometry import KEY_BLOCK, ROTATION, VAE_ENCODER_WIDTHS, VAE_FFN, VAE_WIDTH, Layout, Widths
from ..kernels.operands import Gate, Norm, Quantized, Rotary, TokenRows, in_float64, rotation_matrices, split_heads
from ..kernels.portable.bounded import bounded_attention, bounded_attention_torch
from ..kernels.portable.cubes import TORCH, TRITON, Cubes, vsa_torch
from ..kernels.portable.heads import finish_heads, finish_heads_kitchen
from ..kernels.portable.merge import merge_, merge_torch_
from ..kernels.portable.modulate import modulate, modulate_torch
from ..kernels.portable.padding import GroupNorm, norm_and_pad, norm_and_pad_torch
from ..kernels.portable.quantize import quantize_rows, quantize_runs_, quantize_torch
from ..kernels.portable.residual import add_gated_, add_gated_torch_
from ..kernels.portable.routing import Pattern, sparse_attention_torch
from ..kernels.portable.swiglu import swiglu, swiglu_torch
from . import dense
from .interface import heads_first
from .library import kitchen_triton_product
from .vsa import make_cubes


class Check(NamedTuple):
    kernel: Callable[[], Tensor | Quantized]
    twin: Callable[[], Tensor | Quantized]
    rehearsed: bool = True  # only our own kernels can be compiled without a launch

    @classmethod
    def of(cls, kernel: Callable[..., Any], twin: Callable[..., Any], *operands: Any) -> Check:
        return cls(partial(kernel, *operands), partial(twin, *operands))


def glue(device: torch.device, dtype: torch.dtype) -> list[Check]:
    sample = _sampler(device, dtype)
    x, norm = _normed(sample, VAE_WIDTH)
    heads = sample(4, 768), Rotary(sample(2, 128), 1e-5, rotation_matrices(*sample(2, 4, 48)))

    def finished(finish: Callable[..., Tensor]) -> Tensor:
        return finish(heads[0], heads[1], torch.empty_like(heads[0]), False)

    def added(add_: Callable[..., None]) -> Tensor:
        add_(residual := x.clone(), x.flip(0), Gate(norm.gain, norm.rows))
        return residual

    return [
        Check.of(modulate, modulate_torch, x, norm, dtype),
        Check.of(swiglu, swiglu_torch, x, True),
        Check(partial(added, add_gated_), partial(added, add_gated_torch_)),
        Check(partial(finished, finish_heads), partial(finished, finish_heads_kitchen)),
    ]


def merge(device: torch.device, dtype: torch.dtype) -> list[Check]:
    sample = _sampler(device, dtype)
    weight, down, up = sample(256, 512), sample(128, 512) / 8, sample(256, 128)

    def merged(function_: Callable[..., Tensor]) -> Quantized:
        function_(rounded := quantize_torch(weight), down, up)
        return rounded

    return [Check(partial(merged, merge_), partial(merged, merge_torch_))]


def triton_product(device: torch.device, dtype: torch.dtype) -> list[Check]:
    sample = _sampler(device, dtype)
    x, w = sample(128, 512), quantize_torch(sample(256, 512))
    product = partial(kitchen_triton_product, x, w.values, w.scales, out_dtype=dtype, convrot=True)
    return [Check(product, lambda: in_float64(quantize_torch(x)) @ in_float64(w).T, rehearsed=False)]


def fused_attention(device: torch.device, dtype: torch.dtype, order: Sequence[Any]) -> list[Check]:
    q, k, v = map(heads_first, _sampler(device, dtype)(256, 3, 2, 128).unbind(1))
    return [Check.of(partial(dense.fused_attention, order), dense.unfused_attention, q, k, v)]


def cubes(device: torch.device, dtype: torch.dtype) -> list[Check]:
    tiling, (q, k, v, gate) = _small_cubes(device, dtype)

    def coarse_branch(gather: Any, attend_coarsely: Any, scatter: Any) -> Tensor:
        tiles, means = zip(*(gather(each, tiling, zeros=True) for each in (q, k, v)), strict=True)
        return scatter(tiles[2] / 8, tiling, gate, attend_coarsely(*means, None))

    return [Check(partial(coarse_branch, *TRITON), partial(coarse_branch, *TORCH))]


def matmul(device: torch.device, with_lora: bool) -> list[Check]:
    sample, widths = _sampler(device), Widths()
    x, w = sample(200, 768), quantize_torch(sample(768, 768) / 32)
    rotary = Rotary(sample(2, 128), 1e-5, rotation_matrices(*sample(2, 200, 48)))
    lora = (quantize_torch(sample(256, 768) / 32), sample(768, 72) / 8) if with_lora else ()
    return [
        *_rounding_checks(sample, widths.hidden, [widths.ffn, *[widths.hidden, widths.inner] * with_lora]),
        Check.of(_rounded_runs, partial(quantize_torch, scales=widths.inner // ROTATION), sample(4, widths.inner)),
        *_epilogue_checks(x, [quantize_torch(x), quantize_torch(x, scales=3)], (w, None, *lora), rotary),
    ]


def decoder(device: torch.device, dtype: torch.dtype, int8: bool) -> list[Check]:
    sample = _sampler(device, dtype)
    x, w = sample(200, 768), sample(768, 768) / 32
    rotary = Rotary(sample(2, 64).float(), 1e-5, rotation_matrices(*sample(2, 200, 24)))
    weight = quantize_torch(w) if int8 else w, sample(768)
    return [
        Check.of(bounded_attention, bounded_attention_torch, *split_heads(x[None] / 4, 64, interleaved=True)),
        *(_rounding_checks(sample, VAE_WIDTH, [VAE_WIDTH, VAE_FFN]) if int8 else ()),
        *_epilogue_checks(x, [quantize_torch(x) if int8 else x], weight, rotary),
    ]


def encoder(device: torch.device, dtype: torch.dtype) -> list[Check]:
    sample, widths = _sampler(device, dtype), sorted(set(VAE_ENCODER_WIDTHS))
    plain = [(width, None) for width in widths[:-1]]  # the widest is never downsampled
    normed = [(width, GroupNorm(sample(width), sample(width), 1e-6)) for width in widths]
    return [
        Check.of(norm_and_pad, norm_and_pad_torch, sample(1, width, 2, 3, 5), norm, 1, 2)
        for width, norm in (*plain, *normed)
    ]


def attention(device: torch.device, kind: str) -> list[Check]:
    from ..kernels.hopper.flash import exact_flash, int8_flash, vsa_flash

    if kind == "vsa":
        tiling, heads = _small_cubes(device, torch.bfloat16)
        return [Check.of(vsa_flash, vsa_torch, tiling, *heads)]
    q, k, v = _sampler(device)(300, 3, 2, 128).unbind(1)
    # Every block is kept, so that rounding cannot change the choice.
    pattern = Pattern(torch.arange(3, device=device).int(), 1, q.new_zeros(4, dtype=torch.int8), 4, pooled=True)
    kernel: Any = {"exact": exact_flash, "int8": int8_flash, "sparse": partial(int8_flash, pattern=pattern)}[kind]
    return [Check.of(kernel, partial(sparse_attention_torch, pattern=pattern), q, k, v)]


def _epilogue_checks(residual: Tensor, inputs: list[Any], weight: tuple[Any, ...], rotary: Rotary) -> list[Check]:
    from ..kernels.hopper import matmul as products

    w = products.Weight(*weight)
    gate = Gate(residual[:1], TokenRows.from_runs([(0, len(residual), 0)], residual))

    def result(function_: Any, width: int, *operands: Any) -> Tensor:
        out = residual[:, :width].clone()
        function_(out, *operands)
        return out

    cases = (
        (products.project_swiglu_, products.project_swiglu_torch_, (384, inputs[0], w, True)),
        (products.project_heads_, products.project_heads_torch_, (768, inputs[0], [w], rotary)),
        *((products.project_residual_, products.project_residual_torch_, (768, x, w, gate)) for x in inputs),
    )
    return [Check.of(partial(result, kernel), partial(result, twin), *operands) for kernel, twin, operands in cases]


def _rounding_checks(sample: Callable[..., Tensor], normed_width: int, widths: list[int]) -> list[Check]:
    inputs = _normed(sample, normed_width), *((sample(4, width),) for width in widths)
    return [Check.of(quantize_rows, quantize_torch, *operands) for operands in inputs]


def _small_cubes(device: torch.device, dtype: torch.dtype) -> tuple[Cubes, tuple[Tensor, ...]]:
    """Ragged on every side. Tiles of the same parity point the same way, so that rounding cannot change the choice."""
    layout = Layout(((0, 70, "text"), (70, 80, "audio"), (80, 230, "video")), (5, 6, 5))
    tiling, sample = make_cubes(layout, 0.5, device), _sampler(device, dtype)
    heads = sample(layout.tokens, 4, 2, 128)
    heads[:, :2] += (tiling.slots // KEY_BLOCK % 2 - 0.5).view(-1, 1, 1, 1)
    return tiling, heads.unbind(1)


def _rounded_runs(x: Tensor) -> Quantized:
    out = Quantized.empty(len(x), x.shape[1], x.shape[1] // ROTATION, x.device)
    quantize_runs_(out, x)
    return out


def _normed(sample: Callable[..., Tensor], width: int) -> tuple[Tensor, Norm]:
    x = sample(4, width)
    return x, Norm(sample(1, width), sample(1, width), 1e-5, TokenRows.from_runs([(0, len(x), 0)], x))


def _sampler(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)
