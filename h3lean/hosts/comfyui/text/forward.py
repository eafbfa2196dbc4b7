"""Stands in for the language model and the vision tower during one encode. Tokens and RoPE's angles stay the host's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.model_prefetch
import torch
from comfy.text_encoders import llama, qwen35
from torch import Tensor

from ....backends.dense import unfused_attention
from ....backends.select import Platform
from ....errors import NonFiniteError
from ....text.blocks import add_attention_, add_mlp_
from ....weights.formats import is_quantized
from ...modules import is_patched, replaced
from . import layers
from .vision import Picture, Tower

Spliced = list[dict[str, Any]]  # the host's record of the pictures and embeddings among the tokens


def why_not_lean(qwen: Any, platform: Platform) -> str | None:
    language, vision = qwen.model, qwen.visual
    kinds = {language: llama.Llama2_}
    for block in language.layers:
        kinds |= {block: llama.TransformerBlock, block.self_attn: llama.Attention, block.mlp: llama.MLP}
    for block in vision.blocks:
        kinds |= {block: qwen35.Qwen35VisionBlock, block.attn: qwen35.Qwen35VisionAttention}
    if any(type(module) is not kind for module, kind in kinds.items()):
        return "its blocks are of an unknown kind"
    mlps = vision.merger, *vision.deepstack_merger_list, *(block.mlp for block in vision.blocks)
    if any(map(is_patched, (*kinds, vision, *mlps))):
        return "another node has patched it"
    if not all(hasattr(each.self_attn, "q_proj") and hasattr(each.mlp, "gate_proj") for each in language.layers):
        return "its projections are merged"
    return "torch has no fused attention for this card" if platform.batched_attention() is unfused_attention else None


@contextmanager
def lean_forwards(qwen: Any, platform: Platform, pictures: list[Picture], prefetch: bool) -> Iterator[None]:
    table = qwen.model.embed_tokens
    with ExitStack() as stack:
        for owner, name, function, *arguments in (
            (table, "forward_comfy_cast_weights", _look_up, table, table.forward_comfy_cast_weights),
            (qwen, "preprocess_embed", Tower(qwen, platform, pictures).preprocess_embed),
            (qwen, "build_image_inputs", _without_features, qwen.build_image_inputs),
            (qwen.model, "forward", _read, qwen.model, platform, prefetch),
        ):
            stack.enter_context(replaced(owner, name, functools.partial(function, *arguments)))
        yield


def _look_up(table: Any, hosts: Callable[..., Tensor], ids: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """Where the table lies. The host would send all of it, up to 1.4 GiB, to the card for a few rows."""
    weight = table.weight
    if layers.is_changed_when_cast(table) or type(table).__module__ != "comfy.ops":
        return hosts(ids, out_dtype=out_dtype)
    if not is_quantized(weight):
        return weight[ids.to(weight.device)].to(ids.device, out_dtype)
    if table.quant_format != "int8_tensorwise":
        return hosts(ids, out_dtype=out_dtype)
    values, _ = weight.layout_cls.get_plain_tensors(weight)
    rows = weight.layout_cls.dequantize_embedding(values, weight.params, ids.to(weight.device))
    return rows.to(ids.device, out_dtype)


def _without_features(hosts: Callable[..., Any], embeds: Tensor, spliced: Spliced) -> Any:
    """The host would join all pictures' features into a second copy."""
    return hosts(embeds, [{**each, "extra": each["extra"] and {**each["extra"], "deepstack": []}} for each in spliced])


def _read(
    language: Any,
    platform: Platform,
    prefetch: bool,
    _ids: None,
    *,
    embeds: Tensor,
    embeds_info: Spliced,
    position_ids: Tensor | None,
    intermediate_output: int | None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Updates `embeds`, `[prompts, tokens, width]`, in place. H3 takes the residual as it is, with no final norm."""
    device, tokens = embeds.device, embeds.shape[1]
    positions = torch.arange(tokens, device=device)[None] if position_ids is None else position_ids
    half = language.config.head_dim // 2
    cos, sin = (each.reshape(tokens, 1, -1)[..., :half] for each in language.compute_freqs_cis(positions, device)[:2])
    blocks = list(language.layers)
    if intermediate_output is not None:  # CLIP Set Last Layer
        blocks = blocks[: intermediate_output % len(blocks) + 1]

    queue = comfy.model_prefetch.make_prefetch_queue(blocks, device, {"prefetch_dynamic_vbars": prefetch})
    for block in blocks:
        comfy.model_prefetch.prefetch_queue_pop(queue, device, block)
        attention, mlp = layers.language_block(block, platform)
        for x in embeds:
            add_attention_(x, attention, cos, sin, platform.dtype)
            add_mlp_(x, x, mlp, platform.dtype)
        for each in embeds_info:
            if each["type"] == "image" and (features := each["extra"]["deepstack"]):
                embeds.narrow(1, each["index"], each["size"]).add_(features.pop(0))
    comfy.model_prefetch.prefetch_queue_pop(queue, device, None)

    if not embeds.isfinite().all():
        raise NonFiniteError("The text encoder produced NaN or infinity. Its file, a LoRA or a picture may be damaged.")
    return embeds, embeds
