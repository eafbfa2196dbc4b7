"""Dense attention by torch's and comfy-kitchen's kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import comfy_kitchen
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..geometry import spans
from .costs import SCORE_BYTES
from .interface import heads_first, tokens_first

# From `[batch, heads, tokens, head_dim]` to the same.
BatchedAttention = Callable[[Tensor, Tensor, Tensor], Tensor]

FLASH_FIRST = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
CUDNN_FIRST = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def fused_attention(order: Sequence[SDPBackend], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Never torch's math backend, whose scores grow with the square of the length."""
    with sdpa_kernel(list(order), set_priority=True):
        return functional.scaled_dot_product_attention(q, k, v)


def unfused_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In float32, one head and a few queries at a time."""
    out = q.new_empty(q.shape)
    for head in range(q.shape[1]):
        keys, values = k[:, head].float() * q.shape[3] ** -0.5, v[:, head].float()
        for span in spans(q.shape[2], max(1, SCORE_BYTES // (4 * len(k) * k.shape[2]))):
            out[:, head, span] = (q[:, head, span].float() @ keys.mT).softmax(2) @ values
    return out


def kitchen_int8_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return comfy_kitchen.int8_attention(q, k, v)


def on_one_sequence(attend: BatchedAttention) -> Callable[..., Tensor]:
    return lambda *qkv: tokens_first(attend(*map(heads_first, qkv)))
