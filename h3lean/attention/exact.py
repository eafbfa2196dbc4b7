"""Exact attention on torch's fastest kernel for the card."""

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
    device = platform.device
    # On data-centre cards only cuDNN uses the newest tensor-core instructions.
    cudnn = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(CUDNN_FIRST if cudnn else FLASH_FIRST, set_priority=True):
            return tokens_first(functional.scaled_dot_product_attention(*map(heads_first, (q, k, v))))

    return Attention("exact (cuDNN)" if cudnn else "exact (torch)", run, scratch=1.05)
