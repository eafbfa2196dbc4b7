"""Dense INT8 attention: our kernel on Hopper, comfy-kitchen's elsewhere."""

from __future__ import annotations

import comfy_kitchen
from torch import Tensor

from ..errors import UnsupportedError
from .interface import Attention, heads_first, tokens_first
from .select import Platform


def _kitchen(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return tokens_first(comfy_kitchen.int8_attention(*map(heads_first, (q, k, v))))


def int8_attention(platform: Platform) -> Attention:
    reason = platform.why_no_hopper_attention("int8")
    if reason is None:
        from ..kernels.hopper.flash import DENSE_QUERIES, int8_flash

        return Attention("int8 (Hopper kernel)", int8_flash, scratch=2.05, query_tile=DENSE_QUERIES)
    if platform.device.type != "cuda" or not comfy_kitchen.int8_attention_is_available(platform.device):
        raise UnsupportedError(
            f"attention=int8 cannot run on {platform.device}: it needs comfy-kitchen's GPU kernels and an RTX 20, "
            "RDNA3 or newer card. Use attention=auto."
        )
    return Attention(f"int8 (comfy-kitchen, as {reason})", _kitchen, scratch=2.55)
