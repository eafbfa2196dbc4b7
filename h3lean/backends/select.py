"""Which of our kernels run on a device. Each family is tried once, against its torch twin."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .checks import attention_checks, decoder_checks, encoder_checks, glue_checks, matmul_checks
from .self_tests import Trial, failure, run_together


@dataclass(frozen=True)
class Platform:
    """Each `why_no_...` gives the reason that a family of kernels is out, or None if it runs."""

    device: torch.device
    dtype: torch.dtype  # that the products compute in
    kernels: str = "auto"
    usual_heads: bool = True  # 128 channels, or 64 in the VAE, of which RoPE turns three quarters

    def why_no_triton(self) -> str | None:
        if self.kernels == "no_triton":
            return "kernels=no_triton"
        return failure("Triton kernels", Trial(glue_checks, self.device, (self.dtype,)))

    def why_no_triton_encoder(self) -> str | None:
        return self.why_no_triton() or failure("VAE encoder kernels", Trial(encoder_checks, self.device, (self.dtype,)))

    def why_no_hopper_matmul(self, with_lora: bool = False) -> str | None:
        return self._why_no_hopper() or failure("Hopper matrix kernels", self._matmul_trial(with_lora))

    def why_no_hopper_attention(self, kind: str) -> str | None:
        """`kind` is exact, int8 or sparse."""
        return self._why_no_hopper() or failure("Hopper attention kernels", self._attention_trial(kind))

    def why_no_hopper_decoder(self, int8: bool) -> str | None:
        reason = self._why_no_hopper((torch.float16, torch.bfloat16))
        return reason or failure("Hopper VAE kernels", Trial(decoder_checks, self.device, (self.dtype, int8)))

    def try_together(self, attention_kinds: Iterable[str], with_loras: Iterable[bool]) -> None:
        """Families that are about to be asked for compile sooner together than one by one."""
        if not self._why_no_hopper():
            trials = [*map(self._matmul_trial, with_loras), *map(self._attention_trial, attention_kinds)]
            run_together("Hopper model kernels", trials)

    def _matmul_trial(self, with_lora: bool) -> Trial:
        return Trial(matmul_checks, self.device, (with_lora,))

    def _attention_trial(self, kind: str) -> Trial:
        return Trial(attention_checks, self.device, (kind,))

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
