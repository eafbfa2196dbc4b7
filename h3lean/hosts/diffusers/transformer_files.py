"""diffusers' H3 transformer, made from the file that a ComfyUI user has, or from diffusers' own folder."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers
from torch import nn

from .checkpoint import Checkpoint, Source, folder_of, from_folder, opened
from .pruned import prune_

TABLE = "adaln_t_table"
UNCONVERTED = {TABLE: "time_embedder.table", "rope.inv_freq": "rope.inv_freq"}  # diffusers refuses or drops these


def load_stock_transformer(source: Source, device: torch.device | str, dtype: torch.dtype) -> Any:
    if folder := folder_of(source, "transformer"):
        return from_folder(folder, {MiniMaxH3Transformer3DModel: dtype}).to(device)
    with opened(source) as checkpoint:
        checkpoint.require("transformer")
        with torch.device("meta"):
            model = MiniMaxH3Transformer3DModel(**_configuration(checkpoint))
            if TABLE in checkpoint:
                prune_(model, checkpoint.shape(TABLE)[0], dtype)
            if "blocks.0.attn.to_gate_compress.weight" in checkpoint:
                for block in model.transformer_blocks:
                    block.attn.to_gate_compress = nn.Linear(model.config.hidden_size, block.attn.inner_dim, bias=False)
        return checkpoint.fill(model, _convert, device, dtype)


def _configuration(checkpoint: Checkpoint) -> dict[str, int]:
    def rows(layer: str) -> int:
        return checkpoint.shape(f"{layer}.weight")[0]

    pruned, head_dim = TABLE in checkpoint, rows("blocks.0.attn.q_norm")
    time = (
        {"time_embed_dim": checkpoint.shape(TABLE)[1]}
        if pruned
        else {
            "freq_dim": checkpoint.shape("time_embedder.proj_in.weight")[1],
            "time_embed_hidden_dim": rows("time_embedder.proj_in"),
            "time_embed_dim": rows("time_embedder.proj_out"),
        }
    )
    return {
        "hidden_size": rows("video_patch_proj"),
        "attention_head_dim": head_dim,
        "num_attention_heads": rows("blocks.0.attn.qkv_proj") // (3 * head_dim),
        "ffn_dim": rows("blocks.0.mlp.fc1") // 2,
        "num_layers": checkpoint.count(r"blocks\.\d+\.norm1\.weight"),
        "num_refiner_layers": checkpoint.count(r"token_refiner\.blocks\.\d+\.norm1\.weight"),
        "text_dim": checkpoint.shape("condition_proj.weight")[1],
        "rope_freq_dim": checkpoint.shape("rope.inv_freq")[0],
        **time,
    }


def _convert(name: str, tensor: Any) -> Iterable[tuple[str, Any]]:
    if name in UNCONVERTED:
        return [(UNCONVERTED[name], tensor)]
    return convert_minimax_h3_transformer_checkpoint_to_diffusers({name: tensor}, config={}).items()
