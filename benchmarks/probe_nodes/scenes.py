"""Conditioning and latents of the shapes that users' prompts have, and a clock between stages."""

from __future__ import annotations

import logging
import time
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .witnesses import Witness


def conditioning(scene: str, width: int = 64) -> list[Any]:
    """References are 864x480, and the reference video has 56 frames."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    text, size = noise(1, 256, width), {"latent_h": 30, "latent_w": 54}
    video = {"latent_t": 17, "latent": noise(1, 24, 17, 30, 54), "ref_audio_t": 93, "audio_latent": noise(1, 32, 2, 93)}
    extras = {
        "text": {},
        "segments": {"minimax_token_tags": torch.arange(256) // 4 % 2},
        "images": {"minimax_refs": [{"kind": "image", "latent": noise(1, 24, 1, 30, 54), **size} for _ in range(9)]},
        "video": {"minimax_refs": [{"kind": "video_audio", **video, **size}]},
    }
    return [[text, extras[scene]]]


class ProbeStill(Witness):
    """The first latent frame alone."""

    INPUTS, RETURN_TYPES = (("samples", "LATENT"),), ("LATENT",)

    def run(self, samples: dict[str, Any]) -> tuple[Any, ...]:
        video, audio = samples["samples"].unbind()
        return ({"samples": type(samples["samples"])([video[:, :, :1], audio[..., :2]])},)


class ProbeCudnn(Witness):
    """Stock with the fastest exact attention that torch has on an H100."""

    INPUTS, RETURN_TYPES = (("model", "MODEL"),), ("MODEL",)

    def run(self, model: Any) -> tuple[Any, ...]:
        def attend(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> torch.Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.MATH):
                return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

        model = model.clone()
        model.set_model_optimized_attention(attend)
        return (model,)


class ProbeClock(Witness):
    """Neither it nor what follows it is served from ComfyUI's cache."""

    INPUTS, RETURN_TYPES = (("samples", "LATENT"),), ("LATENT",)

    @classmethod
    def IS_CHANGED(cls, **_: Any) -> float:
        return float("nan")

    def run(self, samples: dict[str, Any]) -> tuple[Any, ...]:
        logging.info("probe: clock %f", time.time())
        return (samples,)
