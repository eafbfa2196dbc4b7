"""ComfyUI's Qwen3-VL modules, described to the engine."""

from __future__ import annotations

import functools
from typing import Any

import comfy.ops
from torch import Tensor
from torch.nn import functional

from ....backends.select import Platform
from ....text.blocks import Attention, Function, Mlp, Projection
from ....weights.formats import in_floats, is_quantized
from ...modules import replaced


def language_block(block: Any, platform: Platform) -> tuple[Attention, Mlp]:
    attn, mlp = block.self_attn, block.mlp
    layers = attn.q_proj, attn.k_proj, attn.v_proj, attn.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj
    *qkv, out, gate, up, down = (_projection(each, platform) for each in layers)
    # The host's order of kernels. cuDNN's would be built anew for every length of prompt.
    attend = functools.partial(comfy.ops.scaled_dot_product_attention, is_causal=True)
    heads, head_norms = (attn.num_heads, attn.num_kv_heads), (attn.q_norm, attn.k_norm)
    return (
        Attention(block.input_layernorm, qkv, out, heads, head_norms, attend),
        Mlp(block.post_attention_layernorm, gate, functools.partial(functional.silu, inplace=True), up, down),
    )


def vision_block(block: Any, platform: Platform) -> tuple[Attention, Mlp]:
    attn, mlp = block.attn, block.mlp
    qkv, out, expand, contract = (
        _projection(each, platform) for each in (attn.qkv, attn.proj, mlp.linear_fc1, mlp.linear_fc2)
    )
    return (
        Attention(block.norm1, [qkv], out, (attn.num_heads, attn.num_heads), None, platform.batched_attention()),
        Mlp(block.norm2, expand, functools.partial(functional.gelu, approximate="tanh"), None, contract),
    )


def merger(module: Any, platform: Platform) -> Mlp:
    """It takes four patches side by side. Its norm is over one of them, or over all four."""

    def norm(x: Tensor) -> Tensor:
        return module.norm(x.view(-1, *module.norm.normalized_shape)).view(x.shape)

    expand, contract = (_projection(each, platform) for each in (module.linear_fc1, module.linear_fc2))
    return Mlp(norm, expand, functional.gelu, None, contract)


def is_changed_when_cast(module: Any) -> bool:
    """By a LoRA, or another patch that the stored weight does not hold."""
    return bool(module.weight_function or getattr(module, "weight_lowvram_function", None))


def _projection(module: Any, platform: Platform) -> Projection:
    return Projection(functools.partial(_load, module, platform), module.out_features, module.bias is not None)


def _load(module: Any, platform: Platform) -> Function:
    """Only the cast is taken over. AWQ's scale, bypass LoRAs and hooks stay in the layer's own forward."""
    if type(module).__module__ != "comfy.ops":  # another pack's format, such as GGUF
        return module
    dtype = platform.dtype
    # The host's conversion of a quantised weight copies its scales first, which takes longer than a small product.
    stored = module.weight.dtype if is_quantized(module.weight) and not is_changed_when_cast(module) else dtype
    cast = comfy.ops.CastBiasWeightContext(
        module, device=platform.device, dtype=stored, bias_dtype=dtype, offloadable=True, compute_dtype=dtype
    )
    with cast as (weight, bias):
        if is_quantized(weight):
            weight = in_floats(weight, dtype)
        elif dtype in (module.weight.dtype, getattr(module, "weight_comfy_model_dtype", None)):
            weight = weight.clone()  # unconverted, it may lie in a buffer that the next cast reuses
        bias = None if bias is None else bias.clone()

    def project(rows: Tensor) -> Tensor:
        with replaced(module, "forward_comfy_cast_weights", lambda x, *_, **__: functional.linear(x, weight, bias)):
            return module(rows)

    return project
