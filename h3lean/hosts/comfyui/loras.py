"""The LoRAs that ComfyUI's loaders have put on a layer, as low-rank terms."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import torch
from comfy.weight_adapter import BypassForwardHook, LoRAAdapter
from torch import Tensor

from ...kernels.contracts import FLOATS
from ...memory import is_out_of_memory
from ...weights.adapters import Lora
from ..modules import has_own_forward, is_stock_method, replaced

# By hook: the adapter's plain attributes when it was tried, and the scale that it then applied.
_tried: weakref.WeakKeyDictionary[Any, tuple[Any, float | None]] = weakref.WeakKeyDictionary()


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


def patched_loras(module: Any, patches: list[Any]) -> list[Lora] | None:
    """From a patcher's list for the layer's weight. None if merging that does anything but add plain LoRAs."""
    loras = []
    for strength, adapter, kept_of_weight, offset, function in patches:
        lora = type(adapter) is LoRAAdapter and _plain_lora(adapter, module, offset, strength)
        if not lora or kept_of_weight != 1 or function or {lora.up.dtype, lora.down.dtype} - set(FLOATS):
            return None
        loras.append(lora)
    return loras


def _plain_lora(adapter: Any, module: Any, offset: Any, strength: float) -> Lora | None:
    up, down, alpha, *variants = adapter.weights
    dimension, first, outputs = offset or (0, 0, module.out_features)  # a LoRA may cover only Q, K or V
    fits = (dimension, *up.shape, *down.shape) == (0, outputs, len(down), len(down), module.in_features)
    if not fits or any(each is not None for each in variants):
        return None
    return Lora(down, up, strength * (1 if alpha is None else alpha / len(down)), first)


def _lora(hook: Any) -> Lora | None:
    adapter = hook.adapter
    if not isinstance(adapter, LoRAAdapter):
        return None
    if not (usual := _plain_lora(adapter, hook.module, getattr(hook, "offset", None), adapter.multiplier)):
        return None
    if type(adapter) is LoRAAdapter and not any(
        has_own_forward(adapter, name) for name in ("bypass_forward", "g", "h")
    ):
        return usual
    state = [each for each in vars(adapter).values() if isinstance(each, int | float | str)]
    if hook not in _tried or _tried[hook][0] != state:
        _tried[hook] = state, _applied_scale(hook, usual, (usual.scale, adapter.multiplier))
    scale = _tried[hook][1]
    return None if scale is None else dataclasses.replace(usual, scale=scale)


def _applied_scale(hook: Any, lora: Lora, scales: tuple[float, ...]) -> float | None:
    """The one of `scales` at which another pack's adapter adds just its LoRA, on rows from faint to loud."""
    generator, inputs = torch.Generator().manual_seed(0), []
    loudness = torch.logspace(-2, 2, 8)[:, None]
    x = (torch.randn(8, hook.module.in_features, generator=generator) * loudness).to(lora.down)
    term = x.new_zeros(8, hook.module.out_features, dtype=torch.float32)
    term[:, lora.first_output :][:, : len(lora.up)] = x.float() @ lora.down.float().T @ lora.up.float().T
    # As large as the LoRA's term, so that neither hides a change to the other.
    size = term.std(1, keepdim=True) * (max(map(abs, scales)) or 1)
    base = (torch.randn(term.shape, generator=generator).to(term) * size).to(x)

    def layer(rows: Tensor, *_: Any, **__: Any) -> Tensor:
        inputs.append(rows.clone())
        return base.clone()

    try:
        with replaced(hook, "original_forward", layer):
            added = hook._bypass_forward(x.clone()).float() - base
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None  # it needs more than rows, so it is no plain LoRA
    if len(inputs) != 1 or not torch.equal(inputs[0], x) or added.shape != term.shape:
        return None
    tolerance = max(1e-4, 2 * torch.finfo(x.dtype).eps) * base.float().norm(dim=1)
    return next((scale for scale in scales if ((added - scale * term).norm(dim=1) <= tolerance).all()), None)
