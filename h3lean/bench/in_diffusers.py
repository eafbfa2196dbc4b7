"""diffusers' H3 transformer sampling a synthetic model: the stock side of the demo, benchmarks and tests."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..geometry import AUDIO_CHANNELS, VIDEO_CHANNELS, Clip
from ..hosts.diffusers.transformer import make_lean
from ..hosts.diffusers.transformer_files import load_stock_transformer
from ..settings import Settings
from . import synthetic

LINEARS = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")


def load(tensors: dict[str, Any], dtype: torch.dtype) -> Any:
    """What `load_transformer` makes of a synthetic checkpoint, before it is optimized."""
    return load_stock_transformer(tensors, tensors["rope.inv_freq"].device, dtype)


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
