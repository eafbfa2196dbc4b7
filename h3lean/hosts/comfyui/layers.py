"""ComfyUI's linear layers, described to the engine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import comfy.model_management
import comfy.ops
import comfy.quant_ops
import torch
from torch import Tensor

from ...weights.adapters import Adapter, Lora, rank_of
from ...weights.formats import is_quantized, is_sliceable
from ...weights.layers import AttentionLayers, Layer, Linear, MlpLayers
from ..modules import has_hooks
from .loras import bypass_loras


class Casting(NamedTuple):
    """What loading has done to a layer, or will."""

    through_functions: bool  # which take its weight as floats
    merges: bool  # a LoRA, on every cast
    forced: bool
    offloaded: bool  # and not streamed

    @classmethod
    def now(cls, module: Any, device: torch.device) -> Casting:
        own = vars(module)  # a module takes long to find that it lacks an attribute
        merges, forced = own.get("weight_lowvram_function"), own.get("comfy_force_cast_weights")
        offloaded = "_v" not in own and module.weight.device != device
        return cls(bool(module.weight_function), bool(merges), bool(forced), offloaded)

    @classmethod
    def after_load(cls, patcher: Any) -> CastingOf:
        """Until then, the layers are as the previous prompt left them."""
        keys = {module: f"{name}.weight" for name, module in patcher.model.named_modules()}

        def casting(module: Any, device: torch.device) -> Casting:
            key, may_leave = keys.get(module), patcher.offload_device != device
            wrapped, merges = key in patcher.weight_wrapper_patches, key in patcher.patches and may_leave
            return cls(wrapped, merges, patcher.force_cast_weights, may_leave and not patcher.is_dynamic())

        return casting


CastingOf = Callable[[Any, torch.device], Casting]


def attention_layers(
    attn: Any, device: torch.device, dtype: torch.dtype, casting: CastingOf = Casting.now
) -> AttentionLayers:
    describe = functools.partial(describe_layer, device=device, dtype=dtype, casting=casting)
    gate = getattr(attn, "to_gate_compress", None)
    return AttentionLayers(
        (describe(attn.qkv_proj),), describe(attn.out_proj), attn.heads, attn.head_dim, gate and describe(gate)
    )


def mlp_layers(mlp: Any, device: torch.device, dtype: torch.dtype, casting: CastingOf = Casting.now) -> MlpLayers:
    expand, contract = (describe_layer(each, device, dtype, casting=casting) for each in (mlp.fc1, mlp.fc2))
    return MlpLayers(expand, contract, gate_first=True)


def describe_layer(
    module: Any, device: torch.device, dtype: torch.dtype, in_vae: bool = False, casting: CastingOf = Casting.now
) -> Layer:
    """The VAE's blocks add biases but no LoRAs, and return each weight before they borrow the next."""
    weight: Any = getattr(module, "weight", None)
    float_bytes, loras = module.in_features * module.out_features * dtype.itemsize, bypass_loras(module)
    if (
        loras is None
        or not (_is_plain(module) and is_sliceable(weight))
        or (loras if in_vae else module.bias is not None)
    ):
        return Layer.opaque(module, weight, float_bytes)

    cast = casting(module, device)
    stays_quantized = _stays_quantized(module, weight, dtype, cast)
    if cast.merges or cast.through_functions:
        copy_bytes = 2 * float_bytes  # a LoRA is merged in floats on the way
    elif not stays_quantized and (is_quantized(weight) or weight.dtype != dtype):
        copy_bytes = float_bytes
    else:
        copy_bytes = weight.nbytes if cast.offloaded else 0
    borrow = functools.partial(_borrow, module, loras, device, dtype, alone=in_vae)
    return Layer.of(weight, borrow, copy_bytes, rank_of(loras), as_floats=not stays_quantized)


def _is_plain(module: Any) -> bool:
    """Whether the layer's own forward is a cast followed by a product, and nothing else."""
    kind = type(module)
    known = kind in (comfy.ops.disable_weight_init.Linear, comfy.ops.manual_cast.Linear) or (
        kind.__module__ == "comfy.ops" and kind.__qualname__.endswith("MixedPrecisionOps.Linear")
    )
    return known and not has_hooks(module) and getattr(module, "pre_quant_scale", None) is None


def _stays_quantized(module: Any, weight: Any, dtype: torch.dtype, cast: Casting) -> bool:
    """Whether the host would multiply by the quantised weight, and not by its floats."""
    if not is_quantized(weight) or cast.through_functions or getattr(module, "_full_precision_mm", True):
        return False
    return not cast.forced or (weight.dtype == dtype and not _quantizes_input(module))


def _quantizes_input(module: Any) -> bool:
    return comfy.quant_ops.QUANT_ALGOS[module.quant_format].get("quantize_input", True)


@contextmanager
def _borrow(module: Any, loras: list[Lora], device: torch.device, dtype: torch.dtype, alone: bool) -> Iterator[Linear]:
    stored = module.weight
    quantized = _stays_quantized(module, stored, dtype, Casting.now(module, device))
    # Unless it was prefetched, a streamed weight lands in a staging buffer that the next cast reuses.
    staged = not alone and "_prefetch" not in vars(module) and stored.device != device
    quantize_input = _input_quantizer(module, device) if quantized and _quantizes_input(module) else None
    adapter = Adapter.of(loras, module.out_features, device, dtype)
    with comfy.ops.CastBiasWeightContext(
        module,
        device=device,
        dtype=stored.dtype if quantized else dtype,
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
