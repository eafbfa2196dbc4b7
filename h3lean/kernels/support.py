"""Which of our kernels run on a device. Each family is tried once, against its torch twin."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..progress import loading
from . import language
from .bounded import bounded_attention, bounded_attention_torch
from .modulate import modulate, modulate_torch
from .operands import Gate, Norm, Rotary, TokenRows, rotation_matrices, split_heads
from .quantize import quantize_torch
from .routing import Pattern, sparse_attention_torch

logger = logging.getLogger("h3lean")


@dataclass(frozen=True)
class Platform:
    """Each `why_no_...` gives the reason that a family of kernels is out, or None if it runs."""

    device: torch.device
    dtype: torch.dtype  # that the products compute in
    kernels: str = "auto"
    usual_heads: bool = True  # 128 channels, or 64 in the VAE, of which RoPE turns three quarters

    def why_no_triton(self) -> str | None:
        return "kernels=no_triton" if self.kernels == "no_triton" else _failure(_try_triton, self.device, self.dtype)

    def why_no_hopper_matmul(self, with_lora: bool = False) -> str | None:
        return self._why_no_hopper() or _failure(_try_matmul, self.device, with_lora)

    def why_no_hopper_attention(self, kind: str) -> str | None:
        """`kind` is exact, int8 or sparse."""
        return self._why_no_hopper() or _failure(_try_attention, self.device, kind)

    def why_no_hopper_decoder(self, int8: bool) -> str | None:
        reason = self._why_no_hopper((torch.float16, torch.bfloat16))
        return reason or _failure(_try_decoder, self.device, self.dtype, int8)

    def _why_no_hopper(self, dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)) -> str | None:
        if self.kernels != "auto":
            return f"kernels={self.kernels}"
        if not _is_hopper(self.device):
            return "this is no Hopper card"
        if self.dtype not in dtypes:
            return f"the model computes in {self.dtype}"
        return self.why_no_triton() if self.usual_heads else "the model has unusual heads"


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def _failure(attempt: Callable[..., None], *arguments: Any) -> str | None:
    try:
        attempt(*arguments)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing C compiler, an older Triton, a changed Gluon: all end the same way
        logger.debug("h3lean: %s failed", attempt.__name__, exc_info=True)
        return (str(error).strip() or type(error).__name__).splitlines()[-1].strip()
    return None


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise RuntimeError(reason)


def _require_close(actual: Tensor, expected: Tensor) -> None:
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    _require(bool(error < 0.03), f"Triton {language.triton.__version__} compiled a kernel that gives wrong results")


def _sampler(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


def _try_triton(device: torch.device, dtype: torch.dtype) -> None:
    _require(device.type == "cuda", f"the device is {device.type}")
    _require(language.triton is not None, "Triton 3.2 or newer is not installed")
    _require(torch.cuda.get_device_capability(device) >= (8, 0), "the card is older than RTX 30")
    sample = _sampler(device, dtype)
    x = sample(4, 256)
    norm = Norm(sample(1, 256), sample(1, 256), 1e-5, TokenRows.from_runs([(0, 4, 0)], x))
    with loading("Triton kernels"), torch.cuda.device(device):
        _require_close(modulate(x, norm, dtype), modulate_torch(x, norm, dtype))


@loading("Hopper matrix kernels")
def _try_matmul(device: torch.device, with_lora: bool) -> None:
    sample = _sampler(device)
    x, w = sample(200, 768), quantize_torch(sample(768, 768) / 32)
    rotary = Rotary(sample(2, 128), 1e-5, rotation_matrices(*sample(2, 200, 48)))
    lora = (quantize_torch(sample(256, 768) / 32), sample(768, 72) / 8) if with_lora else ()
    _try_tails(x, [quantize_torch(x), quantize_torch(x, scales=3)], (w, None, *lora), rotary)


@loading("Hopper VAE kernels")
def _try_decoder(device: torch.device, dtype: torch.dtype, int8: bool) -> None:
    sample = _sampler(device, dtype)
    x, w = sample(200, 768), sample(768, 768) / 32
    rotary = Rotary(sample(2, 64).float(), 1e-5, rotation_matrices(*sample(2, 200, 24)))
    _try_tails(x, [quantize_torch(x) if int8 else x], (quantize_torch(w) if int8 else w, sample(768)), rotary)
    q, k, v = split_heads(x[None] / 4, 64, interleaved=True)
    with torch.cuda.device(device):
        _require_close(bounded_attention(q, k, v), bounded_attention_torch(q, k, v))


def _try_tails(stream: Tensor, inputs: list[Any], weight: tuple[Any, ...], rotary: Rotary) -> None:
    from . import matmul

    w = matmul.Weight(*weight)
    gate = Gate(stream[:1], TokenRows.from_runs([(0, len(stream), 0)], stream))

    def result(function: Any, width: int, *operands: Any) -> Tensor:
        out = stream[:, :width].clone()
        with torch.cuda.device(stream.device):
            function(out, *operands)
        return out

    cases = (
        (matmul.project_swiglu_, matmul.project_swiglu_torch_, (384, inputs[0], w, True)),
        (matmul.project_heads_, matmul.project_heads_torch_, (768, inputs[0], [w], rotary)),
        *((matmul.project_residual_, matmul.project_residual_torch_, (768, x, w, gate)) for x in inputs),
    )
    torch.cuda.synchronize(stream.device)  # the threads use the default stream
    with ThreadPoolExecutor() as compilers:
        results = [compilers.submit(result, kernel, *operands) for kernel, _, operands in cases]
    torch.cuda.synchronize(stream.device)
    for actual, (_, twin, operands) in zip(results, cases, strict=True):
        _require_close(actual.result(), result(twin, *operands))


@loading("Hopper attention kernels")
def _try_attention(device: torch.device, kind: str) -> None:
    from .flash import exact_flash, int8_flash

    q, k, v = _sampler(device)(300, 3, 2, 128).unbind(1)
    # Every block is kept, so that rounding cannot change the choice.
    pattern = Pattern(torch.arange(3, device=device).int(), 1, q.new_zeros(4, dtype=torch.int8), 4, pooled=True)
    with torch.cuda.device(device):
        actual = exact_flash(q, k, v) if kind == "exact" else int8_flash(q, k, v, pattern if kind == "sparse" else None)
    _require_close(actual, sparse_attention_torch(q, k, v, pattern))
