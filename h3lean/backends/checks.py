"""For each family of kernels, small launches and the torch twins that must agree with them.

The launches have the real ones' types and widths, so that they compile what a forward will use.
Those that compile soonest come first.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..geometry import ROTATION, VAE_ENCODER_WIDTHS, VAE_FFN, VAE_WIDTH, Widths
from ..kernels import language
from ..kernels.operands import Gate, Norm, Quantized, Rotary, TokenRows, rotation_matrices, split_heads
from ..kernels.portable.bounded import bounded_attention, bounded_attention_torch
from ..kernels.portable.modulate import modulate, modulate_torch
from ..kernels.portable.padding import GroupNorm, norm_and_pad, norm_and_pad_torch
from ..kernels.portable.quantize import quantize_rows, quantize_runs_, quantize_torch
from ..kernels.portable.routing import Pattern, sparse_attention_torch


class Check(NamedTuple):
    kernel: Callable[[], Tensor | Quantized]
    twin: Callable[[], Tensor | Quantized]

    @classmethod
    def of(cls, kernel: Callable[..., Any], twin: Callable[..., Any], *operands: Any) -> Check:
        return cls(partial(kernel, *operands), partial(twin, *operands))


def glue_checks(device: torch.device, dtype: torch.dtype) -> list[Check]:
    if device.type != "cuda":
        raise RuntimeError(f"the device is {device.type}")
    if language.triton is None:
        raise RuntimeError("Triton 3.2 or newer is not installed")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise RuntimeError("the card is older than RTX 30")
    return [Check.of(modulate, modulate_torch, *_normed(_sampler(device, dtype), VAE_WIDTH), dtype)]


def matmul_checks(device: torch.device, with_lora: bool) -> list[Check]:
    sample, widths = _sampler(device), Widths()
    x, w = sample(200, 768), quantize_torch(sample(768, 768) / 32)
    rotary = Rotary(sample(2, 128), 1e-5, rotation_matrices(*sample(2, 200, 48)))
    lora = (quantize_torch(sample(256, 768) / 32), sample(768, 72) / 8) if with_lora else ()
    return [
        *_rounding_checks(sample, widths.hidden, [widths.ffn, *[widths.hidden, widths.inner] * with_lora]),
        Check.of(_rounded_runs, partial(quantize_torch, scales=widths.inner // ROTATION), sample(4, widths.inner)),
        *_tail_checks(x, [quantize_torch(x), quantize_torch(x, scales=3)], (w, None, *lora), rotary),
    ]


def decoder_checks(device: torch.device, dtype: torch.dtype, int8: bool) -> list[Check]:
    sample = _sampler(device, dtype)
    x, w = sample(200, 768), sample(768, 768) / 32
    rotary = Rotary(sample(2, 64).float(), 1e-5, rotation_matrices(*sample(2, 200, 24)))
    weight = quantize_torch(w) if int8 else w, sample(768)
    return [
        Check.of(bounded_attention, bounded_attention_torch, *split_heads(x[None] / 4, 64, interleaved=True)),
        *(_rounding_checks(sample, VAE_WIDTH, [VAE_WIDTH, VAE_FFN]) if int8 else ()),
        *_tail_checks(x, [quantize_torch(x) if int8 else x], weight, rotary),
    ]


def encoder_checks(device: torch.device, dtype: torch.dtype) -> list[Check]:
    sample, widths = _sampler(device, dtype), sorted(set(VAE_ENCODER_WIDTHS))
    plain = [(width, None) for width in widths[:-1]]  # the widest is never downsampled
    normed = [(width, GroupNorm(sample(width), sample(width), 1e-6)) for width in widths]
    return [
        Check.of(norm_and_pad, norm_and_pad_torch, sample(1, width, 2, 3, 5), norm, 1, 2)
        for width, norm in (*plain, *normed)
    ]


def attention_checks(device: torch.device, kind: str) -> list[Check]:
    from ..kernels.hopper.flash import exact_flash, int8_flash

    q, k, v = _sampler(device)(300, 3, 2, 128).unbind(1)
    # Every block is kept, so that rounding cannot change the choice.
    pattern = Pattern(torch.arange(3, device=device).int(), 1, q.new_zeros(4, dtype=torch.int8), 4, pooled=True)
    kernel: Any = {"exact": exact_flash, "int8": int8_flash, "sparse": partial(int8_flash, pattern=pattern)}[kind]
    return [Check.of(kernel, partial(sparse_attention_torch, pattern=pattern), q, k, v)]


def _tail_checks(stream: Tensor, inputs: list[Any], weight: tuple[Any, ...], rotary: Rotary) -> list[Check]:
    from ..kernels.hopper import matmul

    w = matmul.Weight(*weight)
    gate = Gate(stream[:1], TokenRows.from_runs([(0, len(stream), 0)], stream))

    def result(function_: Any, width: int, *operands: Any) -> Tensor:
        out = stream[:, :width].clone()
        function_(out, *operands)
        return out

    cases = (
        (matmul.project_swiglu_, matmul.project_swiglu_torch_, (384, inputs[0], w, True)),
        (matmul.project_heads_, matmul.project_heads_torch_, (768, inputs[0], [w], rotary)),
        *((matmul.project_residual_, matmul.project_residual_torch_, (768, x, w, gate)) for x in inputs),
    )
    return [Check.of(partial(result, kernel), partial(result, twin), *operands) for kernel, twin, operands in cases]


def _rounding_checks(sample: Callable[..., Tensor], normed_width: int, widths: list[int]) -> list[Check]:
    inputs = _normed(sample, normed_width), *((sample(4, width),) for width in widths)
    return [Check.of(quantize_rows, quantize_torch, *operands) for operands in inputs]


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
