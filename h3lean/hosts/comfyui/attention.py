"""The attention that a user chose in ComfyUI, if any: a dense backend, and the host's own sparse node."""

from __future__ import annotations

from typing import Any

import comfy.model_management
import torch
from comfy.cli_args import args
from comfy.ldm.modules import attention as host
from comfy.patcher_extension import CallbacksMP
from torch import Tensor

from ...backends.interface import Attention, heads_first
from ...backends.sparse import HostSparse
from ..modules import captured

FLAGS = (
    "use_ck_attention",
    "use_sage_attention",
    "use_flash_attention",
    "use_split_cross_attention",
    "use_quad_cross_attention",
)
OVERRIDE = "optimized_attention_override"
BY_A_NODE = "from another node"


def users_attention(attn: Any, options: dict[str, Any], device: torch.device) -> Attention | None:
    preferred, override = getattr(attn, "comfy_attention", None), options.get(OVERRIDE)
    flag = next((flag for flag in FLAGS if getattr(args, flag, False)), None)
    if override:
        function = hosts_backend(override)
        name = "from Model Attention Backend" if function else BY_A_NODE
    elif function := getattr(preferred, "function", None):
        name = "named by the checkpoint"
    elif flag:
        function, name = host.optimized_attention, "from --" + flag.replace("_", "-")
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

    return Attention(
        name, run, foreign=name == BY_A_NODE, is_kitchen_int8=function is host.attention_comfy_kitchen_int8
    )


def hosts_backend(override: Any) -> Any:
    """The function of ComfyUI's own that an override does nothing but call, if it is such a one."""
    function = captured(override).get("optimized_attention")
    modules = (getattr(each, "__module__", None) for each in (override, function))
    return function if tuple(modules) == ("comfy.model_patcher", host.__name__) else None


def is_from_sparse_node(function: Any) -> bool:
    """Its override, its block patches and their attentions all hold the node's settings."""
    return type(captured(function).get("patch")).__name__ == "SparseAttnPatch"


def sparse_nodes(patcher: Any) -> list[Any]:
    return patcher.get_callbacks(CallbacksMP.ON_PREPARE_STATE, "block_sparse_attention")


def sparse_node(patcher: Any, packed: Any) -> HostSparse | None:
    """The settings of the last Model Sparse Attention node, for the host's `packed` layout."""
    callbacks = sparse_nodes(patcher)
    if not callbacks or not is_from_sparse_node(callbacks[-1]):
        return None
    node = captured(callbacks[-1])["patch"]
    sink_blocks, sink_queries = node.sinks({"minimax_h3_layout": packed}, packed.seq_len)
    return HostSparse(
        "vsa" if node.vsa else "sla" if node.topk_ratio else "sol-attn",
        node.topk_ratio,
        node.tau,
        node.extra_tokens,
        sink_blocks,
        sink_queries,
        min_tokens=node.min_tokens,
        dense_blocks=frozenset(node.dense_blocks),
        sigmas=(node.sigma_end, node.sigma_start),
    )


def without_sparse_node(options: dict[str, Any]) -> dict[str, Any]:
    """A copy in which our schedule takes that node's place."""
    options = dict(options)
    while is_from_sparse_node(options.get(OVERRIDE)):
        if previous := captured(options.pop(OVERRIDE))["previous"]:
            options[OVERRIDE] = previous
    if slots := options.get("patches_replace", {}).get("dit"):
        others = {slot: patch for slot, patch in slots.items() if not is_from_sparse_node(patch)}
        options["patches_replace"] = {**options["patches_replace"], "dit": others}
    return options
