"""Exact attention: our kernel on Hopper, torch's fastest for the card elsewhere."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..kernels.support import Platform
from .interface import Attention, heads_first, tokens_first

FLASH_FIRST = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def exact_attention(platform: Platform) -> Attention:
    device, reason = platform.device, platform.why_no_hopper_attention("exact")
    if reason is None:
        from ..kernels.flash import DENSE_QUERIES, exact_flash

        return Attention("exact (Hopper kernel)", exact_flash, scratch=1.0, query_tile=DENSE_QUERIES)
    # Of torch's kernels, only cuDNN's use the newest instructions of data-centre cards.
    cudnn = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(CUDNN_FIRST if cudnn else FLASH_FIRST, set_priority=True):
            return tokens_first(functional.scaled_dot_product_attention(heads_first(q), heads_first(k), heads_first(v)))

    return Attention(f"exact (cuDNN, as {reason})" if cudnn else "exact (torch)", run, scratch=1.05)
