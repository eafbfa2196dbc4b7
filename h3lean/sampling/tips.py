"""The one setting that would speed a job up most on its card."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ..backends import costs
from ..backends.interface import Attention
from ..backends.select import Platform

FP16 = "set precision to fp16 on H3 Lean Model. This card has no bf16, so it now computes in slow float32."
INT8 = "set attention to int8 on H3 Lean Model. It is much faster on this card, and changes the picture slightly."
LONG = 12_288  # tokens, below which attention is a small part of a step


def tip(platform: Platform, attentions: Iterable[Attention], tokens: int) -> str | None:
    if not (platform.is_nvidia and platform.capability):
        return None
    if platform.dtype == torch.float32 and (7, 0) <= platform.capability < (8, 0):
        return FP16
    # Data-centre cards have an exact kernel that is about as fast as INT8.
    slow = platform.capability[0] not in (9, 10) and all(each.costs is costs.TORCH_EXACT for each in attentions)
    return INT8 if slow and tokens >= LONG and platform.has_kitchen_int8_attention else None
