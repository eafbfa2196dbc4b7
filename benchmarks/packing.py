"""The server's scenes as arguments of diffusers' transformer, laid out by diffusers' own pipeline."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from diffusers.modular_pipelines.minimax_h3 import before_denoise as pipeline
from torch import Tensor

from h3lean.bench.in_diffusers import inputs
from h3lean.geometry import Clip

from .probe_nodes.scenes import conditioning

PATCH = 1, 2, 2


def scene_inputs(model: Any, clip: Clip, scene: str) -> dict[str, Tensor]:
    arguments, extras = inputs(model, clip), conditioning(scene)[0][1]
    references, text_tokens = extras.get("minimax_refs", []), len(arguments["text_indices"])
    pictures = [each["latent"] for each in references]
    sounds = [each["audio_latent"][0].flatten(1).T for each in references if "audio_latent" in each]
    positions, tags, video, audio, text, *conditions = (
        pipeline.MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence(
            extras.get("minimax_token_tags", torch.ones(text_tokens)),
            [SimpleNamespace(kind=each["kind"].partition("_")[0], has_audio=bool(sounds)) for each in references],
            pictures,
            sounds,
            *clip.video_shape[2:],
            clip.audio_shape[3],
            PATCH,
            audio_channels=2,
            audio_tag=2,
            video_tag=0,
        )
    )
    times, time_indices = pipeline.MiniMaxH3SetTimestepsStep.build_row_timesteps(
        video, audio, *conditions, text_tokens, 0.1, 0.3, 0.999, 1.0
    )
    patches = [pipeline.patchify_video_latents(each, PATCH) for each in pictures]
    packed = {
        "hidden_states": torch.cat([*patches, arguments["hidden_states"][0].cpu()])[None],
        "audio_hidden_states": torch.cat([*sounds, arguments["audio_hidden_states"][0].cpu()])[None],
        "timestep": times,
        "timestep_indices": time_indices,
        "token_tags": tags,
        "position_ids": positions,
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }
    return {name: packed.get(name, tensor).to(tensor.device) for name, tensor in arguments.items()}
