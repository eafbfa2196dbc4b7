"""Exact attention: our kernel on Hopper, torch's fastest for the card elsewhere."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .interface import Attention, heads_first, tokens_first
from .select import Platform

FLASH_FIRST = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def exact_attention(platform: Platform) -> Attention:
    reason = platform.why_no_hopper_attention("exact")
    if reason is None:
        from ..kernels.hopper.flash import DENSE_QUERIES, exact_flash

        return Attention("exact (Hopper kernel)", exact_flash, scratch=1.0, query_tile=DENSE_QUERIES)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return tokens_first(library_attention(heads_first(q), heads_first(k), heads_first(v)))

    name = f"exact (cuDNN, as {reason})" if _prefers_cudnn(platform.device) else "exact (torch)"
    return Attention(name, run, scratch=1.05)


def library_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """From `[batch, heads, tokens, head_dim]`."""
    with sdpa_kernel(CUDNN_FIRST if _prefers_cudnn(q.device) else FLASH_FIRST, set_priority=True):
        return functional.scaled_dot_product_attention(q, k, v)


@functools.cache
def _prefers_cudnn(device: torch.device) -> bool:
    """Of torch's kernels, only cuDNN's use the newest instructions of data-centre cards."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)
