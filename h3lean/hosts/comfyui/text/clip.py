"""A ComfyUI CLIP that evicts first, recovers from running out of memory and encodes through the engine."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import comfy.model_management as management
import torch
from comfy.text_encoders.minimax import MiniMaxH3TEModel

from ....backends.select import Platform
from ....errors import NonFiniteError, UnsupportedError
from ....sampling.retry import EVERYTHING
from ....text.blocks import working_bytes
from ....vae.recovery import Needs, Recovery
from ...modules import replaced
from ..decoding.memory import StageHost
from ..subclasses import mixed_into
from .forward import lean_forwards, why_not_lean
from .vision import pictures_among, token_count

logger = logging.getLogger("h3lean")


def make_lean_clip(clip: Any) -> Any:
    """A copy that shares the weights."""
    model = getattr(clip, "cond_stage_model", clip)
    if not isinstance(model, MiniMaxH3TEModel):
        raise UnsupportedError(
            f"H3 Lean Text Encoder works only on MiniMax H3's Qwen3-VL-32B, but this is a {type(model).__name__}. "
            "Load H3's text encoder, or bypass the node."
        )
    return mixed_into(clip.clone(), LeanClip)


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if management.should_use_fp16(device) else torch.float32


class TextHost(StageHost):
    def __init__(self, clip: Any) -> None:
        super().__init__(clip.patcher, clip.cond_stage_model)
        self._staging += 2 * management.module_size(_qwen(clip).model.layers[0]) * clip.patcher.is_dynamic()


class LeanClip:
    """Mixed in before the host's class."""

    _encoding = False

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        """The host's own builds a stock CLIP, and every LoRA loader calls it."""
        return mixed_into(super().clone(*args, **kwargs), LeanClip)  # type: ignore[misc]

    def encode_from_tokens(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        hosts = super().encode_from_tokens  # type: ignore[misc]
        return _encode(self, tokens, lambda: hosts(tokens, *args, **kwargs))

    def encode_from_tokens_scheduled(self, tokens: Any, *args: Any, **kwargs: Any) -> Any:
        hosts = super().encode_from_tokens_scheduled  # type: ignore[misc]
        return _encode(self, tokens, lambda: hosts(tokens, *args, **kwargs))


def _encode(clip: Any, tokens: Any, encode: Callable[[], Any]) -> Any:
    if clip._encoding:  # one of the host's methods calls the other
        return encode()
    device = clip.patcher.load_device
    with management.cuda_device_context(device), replaced(clip, "_encoding", True):
        if compute_dtype(device) == torch.float16:
            with suppress(NonFiniteError):
                return _encode_on(Platform(device, torch.float16), clip, tokens, encode)
            logger.warning("h3lean: the text encoder overflowed in float16, and starts again in float32")
        return _encode_on(Platform(device, torch.float32), clip, tokens, encode)


def _encode_on(platform: Platform, clip: Any, tokens: Any, encode: Callable[[], Any]) -> Any:
    qwen, host, streamed = _qwen(clip), TextHost(clip), clip.patcher.is_dynamic()
    sizes = qwen.model.config.hidden_size, qwen.model.config.intermediate_size, platform.dtype.itemsize
    recovery = Recovery(host, Needs(working_bytes(_length(tokens), *sizes)), "The text encoder")

    def load_model(*_: Any) -> Any:
        host.load(recovery.wanted)
        if streamed:  # loading may have emptied torch's cache, which held the working memory
            host.make_room(recovery.wanted)
        return clip.patcher

    def attempt() -> Any:
        """From the load on, since evicting a weight drops the hooks that were merged into it."""
        reason = "several layers are asked for" if isinstance(clip.layer_idx, list) else why_not_lean(qwen, platform)
        if reason:
            logger.warning("h3lean: the text encoder runs through ComfyUI's own code, as %s", reason)
            return encode()
        prefetch = streamed and recovery.wanted != EVERYTHING  # it holds two layers
        with lean_forwards(qwen, platform, pictures_among(tokens), prefetch), replaced(clip, "load_model", load_model):
            return encode()

    try:
        return recovery.guard(attempt, making_room=True)()
    finally:
        management.soft_empty_cache()  # streamed weights cannot use what torch has cached


def _qwen(clip: Any) -> Any:
    return clip.cond_stage_model.qwen3vl_32b.transformer


def _length(tokens: Mapping[str, Any]) -> int:
    """With each picture as the tokens that it will become."""
    words = sum(map(len, tokens["qwen3vl_32b"]))
    return max(1, words + sum(token_count(each) - 1 for each in pictures_among(tokens)))
