"""Which of our kernels run on a device. Each family is tried once, against its torch twin."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import language
from .operands import Gate, Norm, Rotary, TokenRows

@dataclass(frozen=True)
class Platform:
    """Each `why_no_...` gives the reason that a family of kernels is out, or None if it runs."""

    device: torch.device
    dtype: torch.dtype  # that the products compute in
    kernels: str = "auto"

    def why_no_triton(self) -> str | None:
        return "kernels=no_triton" if self.kernels == "no_triton" else _why_no_triton(self.device, self.dtype)

    def why_no_hopper_matmul(self) -> str | None:
        return self._switched_off or _why_no_hopper_matmul(self.device, self.dtype)

    def why_no_hopper_attention(self, sparse: bool) -> str | None:
        return self._switched_off or _why_no_hopper_attention(self.device, self.dtype, sparse)

    @property
    def _switched_off(self) -> str | None:
        return None if self.kernels == "auto" else f"kernels={self.kernels}"


def _reason(check: Callable[..., None]) -> Callable[..., str | None]:
    @functools.cache
    def reason(*arguments: object) -> str | None:
        try:
            check(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a missing C compiler, an older Triton, a changed Gluon: all end the same way
            return (str(error).strip() or type(error).__name__).splitlines()[-1]
        return None

    return reason


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise RuntimeError(reason)


def _require_close(actual: Tensor, expected: Tensor, tolerance: float = 0.02) -> None:
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    _require(bool(error < tolerance), f"Triton {language.triton.__version__} compiled a kernel that gives wrong results")


def _sampler(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)


@_reason
def _why_no_triton(device: torch.device, dtype: torch.dtype) -> None:
    from .modulate import modulate, modulate_torch

    _require(device.type == "cuda", f"the device is {device.type}")
    _require(language.triton is not None, "Triton is not installed")
    _require(torch.cuda.get_device_capability(device) >= (8, 0), "the card is older than RTX 30")
    sample = _sampler(device, dtype)
    x = sample(4, 256)
    norm = Norm(sample(1, 256), sample(1, 256), 1e-5, TokenRows.from_runs([(0, 4, 0)], x))
    with torch.cuda.device(device):
        _require_close(modulate(x, norm, dtype), modulate_torch(x, norm, dtype))


def _require_hopper(device: torch.device, dtype: torch.dtype) -> None:
    reason = _why_no_triton(device, dtype)
    _require(reason is None, str(reason))
    _require(not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0), "the card is not a Hopper")
    _require(dtype == torch.bfloat16, f"the model computes in {dtype}")


@_reason
def _why_no_hopper_matmul(device: torch.device, dtype: torch.dtype) -> None:
    _require_hopper(device, dtype)
    from . import matmul
    from .quantize import quantize_torch

    sample = _sampler(device, dtype)
    x, w = sample(200, 768), quantize_torch(sample(768, 768) / 32)
    rows, runs = quantize_torch(x), quantize_torch(x, scales=3)
    gate = Gate(sample(1, 768), TokenRows.from_runs([(0, 200, 0)], x))
    rotary = Rotary(sample(2, 128), 1e-5, sample(200, 48, 2, 2))
    rotary.matrices[..., 1] = rotary.matrices[..., 0].flip(2) * x.new_tensor([-1, 1])
    with torch.cuda.device(device):
        _require_close(matmul.project_swiglu(rows, w, True, dtype), matmul.project_swiglu_torch(rows, w, True, dtype))
        for kernel, twin, operands in (
            (matmul.project_heads_, matmul.project_heads_torch_, (rows, w, rotary)),
            (matmul.project_residual_, matmul.project_residual_torch_, (rows, w, gate)),
            (matmul.project_residual_, matmul.project_residual_torch_, (runs, w, gate)),
        ):
            actual, expected = x.clone(), x.clone()
            kernel(actual, *operands)
            twin(expected, *operands)
            _require_close(actual, expected)


@_reason
def _why_no_hopper_attention(device: torch.device, dtype: torch.dtype, sparse: bool) -> None:
    _require_hopper(device, dtype)
    from .flash import int8_flash
    from .routing import Pattern, sparse_attention_torch

    q, k, v = _sampler(device, dtype)(300, 3, 2, 128).unbind(1)
    # Every block is kept, so that rounding cannot change the choice.
    pattern = Pattern(torch.arange(3, device=device).int(), 1, q.new_zeros(4, dtype=torch.int8), 4, pooled=True)
    with torch.cuda.device(device):
        _require_close(int8_flash(q, k, v, pattern if sparse else None), sparse_attention_torch(q, k, v, pattern), 0.03)
