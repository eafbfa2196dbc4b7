"""What PEFT has wrapped around a layer."""

from __future__ import annotations

from typing import Any

from torch import nn

from ...weights.adapters import Lora
from ..modules import is_patched


def unwrap(module: Any) -> tuple[Any, list[Lora]]:
    """The layer inside and its active LoRAs, or the wrapper itself if it does more than add them."""
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or is_patched(module):
        return module, []
    if module.disable_adapters or module.merged:
        unmerges = module.disable_adapters and module.merged  # on its next call
        return module if unmerges else module.base_layer, []
    names = [name for name in module.active_adapters if name in module.lora_A]
    if not all(_is_plain(module, name) for name in names):
        return module, []
    loras = [Lora(module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]) for name in names]
    return module.base_layer, loras


def _is_plain(module: Any, name: str) -> bool:
    dropout, factors = module.lora_dropout[name], (module.lora_A[name], module.lora_B[name])
    return (
        name not in module.lora_variant  # such as DoRA
        and (type(dropout) is nn.Identity or not dropout.training)
        and all(type(each) is nn.Linear and each.bias is None and not is_patched(each) for each in factors)
    )
