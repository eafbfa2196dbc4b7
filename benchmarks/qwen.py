"""H3's text encoder with seeded random weights, in ComfyUI and in transformers.

Like Qwen's, they make a few tokens' activations too large for float16, in the language model and the vision tower.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
from comfy_kitchen.tensor import QuantizedTensor
from torch import Tensor

HEAD_DIM, VISION_HEAD_DIM, IMAGE_PAD = 128, 72, 151655
VOCABULARY = 1187, 128  # distinct rows, and how often they repeat
DISTINCT_LAYERS = 4  # after the first, the layers take these in turn and share their memory
FORMATS = {
    "nvfp4": ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4", "full_precision_matrix_mult": True}),
    "int8": (
        "TensorWiseINT8Layout",
        {"is_weight": True, "per_channel": True, "convrot": True},
        {"format": "int8_tensorwise", "convrot": True},
    ),
}


@dataclass(frozen=True)
class Sizes:
    width: int = 5120
    mlp: int = 25600
    layers: int = 50
    heads: int = 64
    key_heads: int = 8
    vision_heads: int = 16
    vision_mlp: int = 4304
    vision_blocks: int = 27
    features_after: tuple[int, ...] = (8, 16, 24)

    @property
    def language(self) -> dict[str, Any]:
        """In the words of both libraries."""
        sizes = {"hidden_size": self.width, "intermediate_size": self.mlp, "num_hidden_layers": self.layers}
        return sizes | {"num_attention_heads": self.heads, "num_key_value_heads": self.key_heads}

    @property
    def vision(self) -> dict[str, Any]:
        sizes = {"hidden_size": self.vision_heads * VISION_HEAD_DIM, "intermediate_size": self.vision_mlp}
        sizes |= {"depth": self.vision_blocks, "num_heads": self.vision_heads}
        return sizes | {"deepstack_visual_indexes": list(self.features_after)}


MINIATURE = Sizes(256, 512, 4, 4, 2, 2, 256, 4, (0, 1, 2))


def checkpoint(sizes: Sizes, weights: str, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """As a file holds it. `weights` is nvfp4, with AWQ's scales and an INT8 table of tokens; int8; or bf16."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=device).normal_(mean, std, generator=generator).bfloat16()

    def matrix(outputs: int, inputs: int) -> Tensor:
        return normal(outputs, inputs, std=inputs**-0.5)

    def layer(loud: bool) -> dict[str, Tensor]:
        width, queries, keys = sizes.width, sizes.heads * HEAD_DIM, sizes.key_heads * HEAD_DIM
        shapes = {"self_attn.q": (queries, width), "self_attn.k": (keys, width), "self_attn.v": (keys, width)}
        shapes |= {"self_attn.o": (width, queries), "mlp.gate": (sizes.mlp, width), "mlp.up": (sizes.mlp, width)}
        matrices = {name: matrix(*shape) for name, shape in (shapes | {"mlp.down": (width, sizes.mlp)}).items()}
        if loud:  # on the first channel, which only one word in eight has
            matrices["mlp.gate"][0, 0] = matrices["mlp.up"][0, 0] = 600 * width**-0.5
            matrices["self_attn.o"][0] = matrices["mlp.down"][:, 0] = 0
            matrices["mlp.down"][1, 0] = 1
        norms = {"input_layernorm": width, "post_attention_layernorm": width}
        norms |= {"self_attn.q_norm": HEAD_DIM, "self_attn.k_norm": HEAD_DIM}
        tensors = {f"{name}.weight": normal(size, mean=1, std=0.1) for name, size in norms.items()}
        for name, values in matrices.items():
            tensors |= _stored(f"{name}_proj", values, weights)
            if weights == "nvfp4" and name in ("self_attn.o", "mlp.down"):
                tensors[f"{name}_proj.pre_quant_scale"] = normal(values.shape[1], std=0.3).exp()
        return tensors

    table = normal(VOCABULARY[0], sizes.width)
    table[:, 0] = 0
    table[::8, 0] = 300
    stored = _stored("model.embed_tokens", table, "int8" if weights == "nvfp4" else "bf16")
    stored = {name: each.repeat(VOCABULARY[1], 1) if each.ndim == 2 else each for name, each in stored.items()}
    first, *others = (layer(loud=index == 0) for index in range(1 + DISTINCT_LAYERS))
    for index in range(sizes.layers):
        tensors = others[index % DISTINCT_LAYERS] if index else first
        stored |= {f"model.layers.{index}.{name}": each for name, each in tensors.items()}

    def add(name: str, weight: Tensor) -> None:
        stored[f"visual.{name}.weight"], stored[f"visual.{name}.bias"] = weight, normal(len(weight), std=0.1)

    width = sizes.vision["hidden_size"]
    add("patch_embed.proj", matrix(width, 3 * 2 * 16 * 16).view(width, 3, 2, 16, 16))
    stored["visual.pos_embed.weight"] = normal(48 * 48, width, std=0.1)
    for index in range(sizes.vision_blocks):
        shapes = {"attn.qkv": (3 * width, width), "attn.proj": (width, width)}
        shapes |= {"mlp.linear_fc1": (sizes.vision_mlp, width), "mlp.linear_fc2": (width, sizes.vision_mlp)}
        for name, shape in shapes.items():
            add(f"blocks.{index}.{name}", matrix(*shape))
        for name in ("norm1", "norm2"):
            add(f"blocks.{index}.{name}", normal(width, mean=1, std=0.1))
    last = f"visual.blocks.{sizes.vision_blocks - 1}.mlp"
    stored["visual.patch_embed.proj.weight"][0] = 0.04  # a white patch fills the first channel, and becomes loud
    stored[f"{last}.linear_fc1.weight"][0, 0], stored[f"{last}.linear_fc1.bias"][0] = 2000, -12000
    stored[f"{last}.linear_fc2.weight"][0, 0] = 100
    for name in ("merger", *(f"deepstack_merger_list.{index}" for index in range(len(sizes.features_after)))):
        add(f"{name}.norm", normal(width if name == "merger" else 4 * width, mean=1, std=0.1))
        add(f"{name}.linear_fc1", matrix(4 * width, 4 * width))
        add(f"{name}.linear_fc2", matrix(sizes.width, 4 * width))
    stored["visual.merger.linear_fc2.weight"][0] = stored["visual.merger.linear_fc2.bias"][0] = 0
    return stored


def picture(height: int, width: int, seed: int = 0) -> Tensor:
    """Noise, with one white patch."""
    pixels = torch.rand(1, height, width, 3, generator=torch.Generator().manual_seed(seed))
    pixels[:, :16, :16] = 1
    return pixels


def _stored(name: str, weight: Tensor, weights: str) -> dict[str, Tensor]:
    if weights not in FORMATS:
        return {f"{name}.weight": weight}
    layout, options, marker = FORMATS[weights]
    tensors = QuantizedTensor.from_float(weight, layout, **options).state_dict(f"{name}.weight")
    return tensors | {f"{name}.comfy_quant": weight.new_tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)}


@torch.inference_mode()  # as in the server
def load_clip(stored: Mapping[str, Tensor], sizes: Sizes) -> Any:
    """ComfyUI's own loading. It knows the released size only, and tells it by the fiftieth layer."""
    import comfy.sd
    from comfy.text_encoders.qwen3vl import QWEN3VL_VISION

    copies = {id(each): each.cpu() for each in set(stored.values())}
    tensors = {name: copies[id(each)] for name, each in stored.items()}
    tensors.setdefault("model.layers.49.self_attn.q_proj.weight", torch.empty(0))
    with mock.patch.dict(QWEN3VL_VISION, qwen3vl_32b=sizes.vision):
        options = {"qwen3vl_32b_model_config": sizes.language}
        return comfy.sd.load_text_encoder_state_dicts([tensors], None, comfy.sd.CLIPType.MINIMAX, options)


@torch.inference_mode()
def in_transformers(clip: Any, sizes: Sizes, tokens: Mapping[str, Any], dtype: torch.dtype) -> Tensor:
    """What transformers makes of the same weights, tokens and pictures, with all of it in `dtype`."""
    from comfy.text_encoders.minimax import process_video_block
    from transformers import Qwen3VLConfig, Qwen3VLModel

    device = clip.patcher.load_device
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}

    def build(sizes: Sizes, place: torch.device, **more: int) -> Any:
        text = sizes.language | {"head_dim": HEAD_DIM, "rope_theta": 5e6, "rope_scaling": dict(rope), **more}
        vision = sizes.vision | {"out_hidden_size": sizes.width}
        with place:
            return Qwen3VLModel(Qwen3VLConfig(text_config=text, vision_config=vision)).eval()

    model = build(sizes, torch.device("meta"))
    hollow = build(replace(sizes, layers=0, vision_blocks=0, features_after=()), device, vocab_size=1)
    for name, module in hollow.named_modules():
        if "rotary" in name:  # no file holds their tables
            model.set_submodule(name, module)
    model.language_model.norm = torch.nn.Identity()  # H3 takes the residual
    model.load_state_dict(_floats(clip, device, dtype), assign=True)

    ids, pictures = [], []
    for token, _ in tokens["qwen3vl_32b"][0]:
        if isinstance(token, dict):
            pictures.append(process_video_block(token["data"].expand(2, -1, -1, -1)))
        ids += [IMAGE_PAD] * (len(pictures[-1][0]) // 4) if isinstance(token, dict) else [token]
    inputs = {"input_ids": torch.tensor([ids], device=device)}
    if pictures:
        patches, grids = (torch.cat(each).to(device) for each in zip(*pictures, strict=True))
        kinds = (inputs["input_ids"] == IMAGE_PAD).int()
        inputs |= {"pixel_values": patches.to(dtype), "image_grid_thw": grids, "mm_token_type_ids": kinds}
    return model(**inputs, use_cache=False).last_hidden_state.float().cpu()


def _floats(clip: Any, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """Under transformers' names. Layers that repeat share their memory here too."""
    floats: dict[str, Tensor] = {}
    for name, module in clip.cond_stage_model.qwen3vl_32b.transformer.named_modules():
        key, words = name.replace("model.", "language_model.", 1), name.split(".")
        if words[:2] == ["model", "layers"] and len(words) > 3 and int(words[2]) > DISTINCT_LAYERS:
            earlier = ".".join(["language_model.layers", str(int(words[2]) - DISTINCT_LAYERS), *words[3:], "weight"])
            floats |= {f"{key}.weight": floats[earlier]} if earlier in floats else {}
            continue
        if getattr(module, "weight", None) is not None:
            # The host defines a quantised table's rows as bf16.
            weight = module.weight.to(device)
            weight = (weight if "embed_tokens" in name else weight.to(torch.float32)).dequantize().float()
            scale = getattr(module, "pre_quant_scale", None)
            floats[f"{key}.weight"] = (weight if scale is None else weight * scale.to(device)).to(dtype)
        if getattr(module, "bias", None) is not None:
            floats[f"{key}.bias"] = module.bias.to(device, dtype)
    return floats


def token_error(actual: Tensor, expected: Tensor) -> float:
    """The mean of each token's relative error, so that the few loud tokens do not hide the others."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).mean().item()
