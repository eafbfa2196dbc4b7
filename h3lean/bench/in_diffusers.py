"""diffusers' H3 transformer sampling a synthetic model: the stock side of the demo, benchmarks and tests."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel
from torch import Tensor, nn

from ..errors import UnsupportedError
from ..geometry import AUDIO_CHANNELS, VIDEO_CHANNELS, Clip
from ..hosts.diffusers.transformer import make_lean
from ..settings import Settings
from ..weights.formats import is_quantized, stack_rows
from . import synthetic

LINEARS = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")
RENAMES = {
    "token_refiner.blocks.": "token_refiner.refiner_blocks.",
    "attn.q_norm": "attn.norm_q",
    "attn.k_norm": "attn.norm_k",
    "attn.out_proj": "attn.to_out.0",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
    "video_patch_proj": "proj_in",
    "audio_patch_proj": "audio_proj_in",
    "condition_proj": "context_embedder",
    "final_layer.video_out": "proj_out",
    "final_layer.audio_out": "audio_proj_out",
    "final_layer.adaln_proj": "norm_out",
    "final_layer.norm": "norm_out.norm",
}


def load(tensors: dict[str, Any], dtype: torch.dtype) -> Any:
    """A transformer with a synthetic checkpoint's weights. Only the time embedder is new."""
    inner, hidden = tensors["blocks.0.attn.out_proj.weight"].shape[::-1]
    head_dim = len(tensors["blocks.0.attn.q_norm.weight"])
    with torch.device("meta"):
        model = MiniMaxH3Transformer3DModel(
            num_attention_heads=inner // head_dim,
            attention_head_dim=head_dim,
            hidden_size=hidden,
            num_layers=sum(name.startswith("blocks.") and name.endswith("norm1.weight") for name in tensors),
            num_refiner_layers=1,
            ffn_dim=tensors["blocks.0.mlp.fc2.weight"].shape[1],
            text_dim=tensors["condition_proj.weight"].shape[1],
            time_embed_hidden_dim=synthetic.TIME_WIDTH,
            time_embed_dim=synthetic.TIME_WIDTH,
        )
    if "blocks.0.attn.to_gate_compress.weight" in tensors:
        for block in model.transformer_blocks:
            block.attn.to_gate_compress = nn.Linear(hidden, inner, bias=False, device="meta")
    renamed = {new: tensor for name, weight in tensors.items() for new, tensor in _convert(name, weight)}
    generator, device = torch.Generator().manual_seed(2), tensors["rope.inv_freq"].device
    for name, parameter in list(model.named_parameters()):
        if name.startswith("time_embedder"):
            renamed[name] = (torch.randn(parameter.shape, generator=generator) * parameter.shape[-1] ** -0.5).to(device)
        precise = name.split(".")[0] in model._keep_in_fp32_modules
        weight = renamed[name] if is_quantized(renamed[name]) else renamed[name].to(torch.float32 if precise else dtype)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(weight, requires_grad=False))
    model.rope.inv_freq = tensors["rope.inv_freq"]
    return model.eval()


def _convert(name: str, tensor: Any) -> list[tuple[str, Any]]:
    def rows(*spans: slice) -> Any:
        return stack_rows([tensor], list(spans))

    for old, new in RENAMES.items():
        name = name.replace(old, new)
    if name.startswith("blocks."):
        name = "transformer_" + name
    if "qkv_proj" in name:
        inner = len(tensor) // 3
        return [
            (name.replace("qkv_proj", f"to_{part}"), rows(slice(i * inner, (i + 1) * inner)))
            for i, part in enumerate("qkv")
        ]
    if "ff.net.0" in name:  # diffusers has the gate second
        return [(name, rows(slice(len(tensor) // 2, None), slice(len(tensor) // 2)))]
    return [(name, tensor)]


def inputs(model: Any, clip: Clip, text_tokens: int = synthetic.TEXT_TOKENS) -> dict[str, Tensor]:
    """A forward's arguments at the first step, packed as text, audio, video."""
    generator = torch.Generator().manual_seed(0)
    counts = torch.tensor([text_tokens, clip.audio_tokens, clip.video_tokens])
    text, audio, video = torch.arange(int(counts.sum())).split(counts.tolist())
    frames, height, width = clip.video_shape[2:]
    positions = torch.zeros(int(counts.sum()), 3)
    positions[: video[0], 0] = torch.arange(int(video[0]))
    positions[video] = torch.cartesian_prod(*(torch.arange(float(n)) for n in (frames, height // 2, width // 2)))
    arguments = {
        "hidden_states": torch.randn(1, len(video), 4 * VIDEO_CHANNELS, generator=generator),
        "audio_hidden_states": torch.randn(1, len(audio), AUDIO_CHANNELS, generator=generator),
        "encoder_hidden_states": synthetic.text_states(model.config.text_dim, text_tokens, sinks=False),
        "timestep": torch.zeros(2),
        "timestep_indices": torch.tensor([0, 1, 0]).repeat_interleave(counts),
        "token_tags": torch.tensor([1, 2, 0]).repeat_interleave(counts),
        "position_ids": positions,
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }
    return {name: tensor.to(model.rope.inv_freq.device) for name, tensor in arguments.items()}


def twin(model: Any) -> Any:
    """Another module tree on the same weights."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class DiffusersSubject:
    """A synthetic model in diffusers, as the demo and the benchmark drive it."""

    def __init__(self, tensors: dict[str, Any], dtype: torch.dtype) -> None:
        self.model = load(tensors, dtype)
        self.blocks = self.model.transformer_blocks
        self.report = ""

    def use_blocks(self, count: int) -> None:
        self.model.transformer_blocks = self.blocks[:count]

    def sample(
        self, clip: Clip, steps: int, settings: Settings | None, attention: str, each_step: Callable[..., Any]
    ) -> list[Tensor]:
        """Stock if `settings` is None, with `attention` chosen in the host. `each_step` wraps every forward."""
        if attention != "default":
            raise UnsupportedError("Comparing with another of the host's attention backends needs --comfyui.")
        model = twin(self.model)
        if settings:
            make_lean(model, settings, SimpleNamespace(sigmas=torch.linspace(1, 0, steps + 1)))
        arguments = inputs(model, clip)
        latents = [arguments["hidden_states"], arguments["audio_hidden_states"]]
        for now, then in itertools.pairwise(torch.linspace(0, 1, steps + 1).tolist()):
            arguments["timestep"] = latents[0].new_tensor([now, now**0.5])
            with torch.no_grad():
                velocities = each_step(model, **arguments, return_dict=False)
            for latent, velocity in zip(latents, velocities, strict=True):
                latent += (then - now) * velocity
        self.report = model.h3lean.report if settings else ""
        return latents
