"""The server's scenes as arguments of diffusers' transformer, laid out by diffusers' own pipeline."""

from __future__ import annotations

from collections.abc import Sequence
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
    rows = (arguments[name][0].cpu() for name in ("hidden_states", "audio_hidden_states"))
    tags = extras.get("minimax_token_tags", torch.ones(len(arguments["text_indices"])))
    changes = packed(clip, *rows, tags, extras.get("minimax_refs", []), (0.1, 0.3, 0.999, 1.0))
    return {name: changes.get(name, tensor).to(tensor.device) for name, tensor in arguments.items()}


def packed(
    clip: Clip, video_rows: Tensor, audio_rows: Tensor, text_tags: Tensor, references: list[Any], times: Sequence[float]
) -> dict[str, Tensor]:
    """`references` are ComfyUI's. `times` are those of the video, the audio, and the references of each."""
    pictures = [each["latent"] for each in references if "latent" in each]
    sounds = [each["audio_latent"][0].flatten(1).T for each in references if "audio_latent" in each]
    positions, tags, video, audio, text, *conditions = (
        pipeline.MiniMaxH3Ref2VAPrepareLayoutStep.build_ref2va_packed_sequence(
            text_tags,
            [SimpleNamespace(kind=each["kind"].split("_")[0], has_audio="audio_latent" in each) for each in references],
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
    timesteps, timestep_indices = pipeline.MiniMaxH3SetTimestepsStep.build_row_timesteps(
        video, audio, *conditions, len(text_tags), *times
    )
    patches = [pipeline.patchify_video_latents(each, PATCH) for each in pictures]
    return {
        "hidden_states": torch.cat([*patches, video_rows])[None],
        "audio_hidden_states": torch.cat([*sounds, audio_rows])[None],
        "timestep": timesteps,
        "timestep_indices": timestep_indices,
        "token_tags": tags,
        "position_ids": positions,
        "video_indices": video,
        "audio_indices": audio,
        "text_indices": text,
    }
