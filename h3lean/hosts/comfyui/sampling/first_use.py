"""Making a step give the same bits right after a start or a load as it does later, which a resume relies on."""

from __future__ import annotations

import functools
from typing import Any

import comfy.ops
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ....weights.formats import is_quantized
from ...modules import is_patched


@functools.cache
def settle_attention_order(device: torch.device) -> None:
    """On an H100, torch's first choice of an attention kernel in a process puts cuDNN first, whatever was asked for.

    That first choice would be the token refiner's. Here it is spent on nothing, and torch's order is left as it was.
    """
    if device.type == "cuda":
        x = torch.zeros(1, 1, 1, 8, device=device)
        with sdpa_kernel([SDPBackend.MATH], set_priority=True):
            functional.scaled_dot_product_attention(x, x, x)


def merged_on_the_way(network: Any) -> list[Any]:
    """The float layers outside attention and MLPs into which dynamic VRAM merges a LoRA as they are cast."""
    layers = [block.adaln_proj.linear for block in network.blocks if hasattr(block, "adaln_proj")]
    for name, child in network.named_children():
        layers += [] if name in ("blocks", "token_refiner") else child.modules()
    return [
        layer
        for layer in layers
        if getattr(layer, "weight_lowvram_function", None) or getattr(layer, "bias_lowvram_function", None)
        if hasattr(layer, "in_features") and not (is_quantized(layer.weight) or is_patched(layer))
    ]


def linear_as_resident(layer: Any, x: Tensor) -> Tensor:
    """The host uses a merge unrounded once, and from then on the copy that it has rounded to the weight's type."""
    cast = comfy.ops.CastBiasWeightContext(layer, x, offloadable=True, compute_dtype=x.dtype, want_requant=True)
    with cast as (weight, bias):
        return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
