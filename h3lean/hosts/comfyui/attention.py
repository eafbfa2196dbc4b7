"""The attention backend that a user chose in ComfyUI, if any."""

from __future__ import annotations

from typing import Any

import comfy.model_management
import torch
from comfy.cli_args import args
from comfy.ldm.modules import attention as host
from torch import Tensor

from ...backends.interface import Attention, heads_first

FLAGS = (
    "use_sage_attention",
    "use_flash_attention",
    "use_ck_attention",
    "use_split_cross_attention",
    "use_quad_cross_attention",
)


def users_attention(attn: Any, options: dict[str, Any], device: torch.device) -> Attention | None:
    preferred = getattr(attn, "comfy_attention", None)
    overridden = "optimized_attention_override" in options
    flag = next((flag for flag in FLAGS if getattr(args, flag, False)), None)
    if overridden:
        name = "from another node"
    elif getattr(preferred, "function", None):
        name = "named by the checkpoint"
    elif flag:
        name = "from --" + flag.replace("_", "-")
    elif device.type != "cpu" and not comfy.model_management.is_nvidia():
        name = "of ComfyUI"  # it knows on which of these cards torch's kernel is usable
    else:
        return None
    keywords = {} if preferred is None else {"preferred_attention": preferred}

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        containers = (host.AttentionTensorContainer(heads_first(each)) for each in (q, k, v))
        return host.optimized_attention(
            *containers, q.shape[1], mask=None, skip_reshape=True, transformer_options=options, **keywords
        )[0]

    return Attention(name, run, foreign=overridden)
