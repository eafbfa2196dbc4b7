"""What ComfyUI's bypass LoRA loader has wrapped around a layer."""

from __future__ import annotations

from typing import Any

from comfy.weight_adapter import BypassForwardHook, LoRAAdapter

from ...weights.adapters import Lora
from ..modules import has_own_forward, is_stock_method


def bypass_loras(module: Any) -> list[Lora] | None:
    """None if the layer's forward does anything but add plain LoRAs to its own."""
    forward, forced, loras = module.forward, getattr(module, "comfy_force_forward", False), []
    while type(getattr(forward, "__self__", None)) is BypassForwardHook:
        hook = forward.__self__
        if not is_stock_method(forward, hook, "_bypass_forward") or (lora := _lora(hook)) is None:
            return None
        loras.append(lora)
        forward, forced = hook.original_forward, getattr(hook, "original_force_forward", forced)
    return loras if is_stock_method(forward, module, "forward") and not forced else None


def _lora(hook: Any) -> Lora | None:
    adapter = hook.adapter
    if type(adapter) is not LoRAAdapter or any(has_own_forward(adapter, name) for name in ("bypass_forward", "g", "h")):
        return None
    up, down, alpha, *variants = adapter.weights
    # In later releases, a LoRA may cover only Q, K or V.
    _, first, outputs = getattr(hook, "offset", None) or (0, 0, hook.module.out_features)
    fits = (*up.shape, *down.shape) == (outputs, len(down), len(down), hook.module.in_features)
    if not fits or any(each is not None for each in variants):
        return None
    return Lora(down, up, adapter.multiplier * (1 if alpha is None else alpha / len(down)), first)
