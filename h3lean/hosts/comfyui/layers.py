"""ComfyUI's linear layers, lent to the engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy.ops
import comfy.quant_ops
import torch
from torch import Tensor

from ...plan import Route
from ...weights.adapters import Adapter, Lora, rank_of
from ...weights.formats import is_convrot, is_quantized, route_of
from ...weights.layers import AttentionLayers, Layer, Linear, MlpLayers
from ..modules import has_hooks
from .bypass import bypass_loras


def attention_layers(attn: Any, device: torch.device, dtype: torch.dtype) -> AttentionLayers:
    qkv, out = (describe_layer(module, device, dtype) for module in (attn.qkv_proj, attn.out_proj))
    return AttentionLayers((qkv,), out, attn.heads, attn.head_dim)


def mlp_layers(mlp: Any, device: torch.device, dtype: torch.dtype) -> MlpLayers:
    return MlpLayers(describe_layer(mlp.fc1, device, dtype), describe_layer(mlp.fc2, device, dtype), gate_first=True)


def describe_layer(module: Any, device: torch.device, dtype: torch.dtype, in_vae: bool = False) -> Layer:
    """The VAE's blocks add biases but no LoRAs, and return each weight before they borrow the next."""
    weight: Any = getattr(module, "weight", None)
    float_bytes = module.in_features * module.out_features * dtype.itemsize
    route, loras = route_of(weight), bypass_loras(module)
    is_known = _is_plain(module) and route is not Route.OPAQUE
    if loras is None or not is_known or (loras if in_vae else module.bias is not None):
        return Layer.opaque(module, weight, float_bytes)

    stays_quantized = _stays_quantized(module, dtype)
    if getattr(module, "weight_lowvram_function", None) or module.weight_function:
        copy_bytes = 2 * float_bytes  # a LoRA is merged in floats on the way
    elif not stays_quantized and (is_quantized(weight) or weight.dtype != dtype):
        copy_bytes = float_bytes
    else:
        copy_bytes = 0 if hasattr(module, "_v") or weight.device == device else weight.nbytes
    borrow = functools.partial(_borrow, module, loras, device, dtype, alone=in_vae)
    return Layer(borrow, route if stays_quantized else Route.WEIGHTS, is_convrot(weight), copy_bytes, rank_of(loras))


def _is_plain(module: Any) -> bool:
    """Whether the layer's own forward is a cast followed by a product, and nothing else."""
    kind = type(module)
    known = kind in (comfy.ops.disable_weight_init.Linear, comfy.ops.manual_cast.Linear) or (
        kind.__module__ == "comfy.ops" and kind.__qualname__.endswith("MixedPrecisionOps.Linear")
    )
    return known and not has_hooks(module) and getattr(module, "pre_quant_scale", None) is None


def _stays_quantized(module: Any, dtype: torch.dtype) -> bool:
    """Whether the host would multiply by the quantised weight, and not by its floats."""
    if not is_quantized(module.weight) or module.weight_function or getattr(module, "_full_precision_mm", True):
        return False
    forced = getattr(module, "comfy_force_cast_weights", False)
    return not forced or (module.weight.dtype == dtype and not _quantizes_input(module))


def _quantizes_input(module: Any) -> bool:
    return comfy.quant_ops.QUANT_ALGOS[module.quant_format].get("quantize_input", True)


@contextmanager
def _borrow(module: Any, loras: list[Lora], device: torch.device, dtype: torch.dtype, alone: bool) -> Iterator[Linear]:
    quantized = _stays_quantized(module, dtype)
    # Unless it was prefetched, a streamed weight lands in a staging buffer that the next cast reuses.
    staged = not alone and module.weight.device != device and not hasattr(module, "_prefetch")
    quantize_input = _input_quantizer(module, device) if quantized and _quantizes_input(module) else None
    adapter = Adapter.of(loras, module.out_features, device, dtype)
    with comfy.ops.CastBiasWeightContext(
        module,
        device=device,
        dtype=module.weight.dtype if quantized else dtype,
        bias_dtype=dtype,
        offloadable=True,
        compute_dtype=dtype,
        want_requant=quantized,
    ) as (weight, bias):
        if is_quantized(weight) and not quantized:
            weight = weight.dequantize()
        elif staged:
            weight = weight.clone()
        linear = Linear(weight if weight.dtype == dtype else weight.to(dtype), quantize_input, bias, adapter)
        if not staged:
            yield linear
    if staged:
        yield linear


def _input_quantizer(module: Any, device: torch.device) -> Callable[[Tensor], Tensor]:
    scale = getattr(module, "input_scale", None)
    if scale is not None:
        scale = comfy.model_management.cast_to_device(scale, device, None)
    return functools.partial(comfy.quant_ops.QuantizedTensor.from_float, layout_cls=module.layout_type, scale=scale)
