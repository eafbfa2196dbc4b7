"""A diffusers block's layers and attention backend, described to the engine."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from diffusers.models import attention_dispatch
from torch import Tensor, nn

from ...backends.interface import Attention
from ...weights.adapters import Adapter, rank_of
from ...weights.formats import is_convrot, is_quantized, is_sliceable
from ...weights.layers import AttentionLayers, Layer, Linear, MlpLayers
from ..modules import is_patched
from .loras import unwrap


def attention_layers(attn: Any) -> AttentionLayers:
    projections = (attn.to_qkv,) if attn.fused_projections else (attn.to_q, attn.to_k, attn.to_v)
    qkv = tuple(describe_layer(module, copied=len(projections) > 1) for module in projections)
    gate = getattr(attn, "to_gate_compress", None)
    return AttentionLayers(
        qkv, describe_layer(attn.to_out[0]), attn.heads, attn.head_dim, gate and describe_layer(gate)
    )


def mlp_layers(ff: Any) -> MlpLayers:
    return MlpLayers(describe_layer(ff.net[0].proj), describe_layer(ff.net[2]), gate_first=False)


def describe_layer(module: Any, copied: bool = False, in_vae: bool = False) -> Layer:
    weight: Any = getattr(module, "weight", None)
    base, loras = unwrap(module)
    if not (_is_plain(base) and is_sliceable(weight)) or (loras if in_vae else base.bias is not None):
        return Layer.opaque(module, weight)

    def borrow() -> nullcontext[Linear]:
        # Offloading hooks move the weights when the block starts, so they are read only then.
        adapter = Adapter.of(loras, base.out_features, base.weight.device, base.weight.dtype)
        return nullcontext(Linear(base.weight, bias=base.bias, adapter=adapter))

    return Layer.of(weight, borrow, weight.nbytes if copied else 0, rank_of(loras))


def _is_plain(module: Any) -> bool:
    is_linear = type(module) is nn.Linear or type(module).__name__ == "ComfyLinear"
    if not is_linear or is_patched(module):
        return False
    weight = module.weight
    return not is_quantized(weight) or (
        is_convrot(weight)
        and getattr(weight, "pre_quant_scale", None) is None
        and not getattr(weight, "comfy_quant", {}).get("full_precision_matrix_mult")
    )


def users_attention(attn: Any) -> Attention | None:
    """The backend chosen by `set_attention_backend`, by the `attention_backend` context or by the environment."""
    backend = getattr(attn.processor, "_attention_backend", None)
    backend = backend or attention_dispatch._AttentionBackendRegistry.get_active_backend()[0]
    if backend == attention_dispatch.AttentionBackendName.NATIVE:
        return None

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention_dispatch.dispatch_attention_fn(q[None], k[None], v[None], backend=backend)[0].flatten(1)

    return Attention(f"{attention_dispatch.AttentionBackendName(backend).value} (diffusers)", run)
