"""ComfyUI's video encoder, with a still's tiles in batches, and the norms and padding of 0.33 fused."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import comfy.ops
import torch
from comfy.ldm.minimax import vae as h3
from torch import Tensor

from ....backends.select import Platform
from ....kernels.portable.padding import GROUPS, GroupNorm, norm_and_pad
from ....vae.tiles import TileBatches
from ...modules import is_patched, replaced

# A still's tile is too small to keep a card busy. Four take less memory than one tile of a clip.
STILL_BATCH = 4


@contextmanager
def batched_stills(model: Any, shape: Sequence[int]) -> Iterator[None]:
    with ExitStack() as stack:
        if type(model) is h3.MiniMaxH3VideoVAE and shape[2] == 1:
            batches = TileBatches(model._encode_moments, (1, *[1 / model.vae_ratio] * 2), lambda: STILL_BATCH)
            window = functools.partial(batches.window, model._adaptive_encode)
            stack.enter_context(replaced(model, "_encode_moments", batches.tile))
            stack.enter_context(replaced(model, "_adaptive_encode", window))
        yield


@contextmanager
def fused_encoder(model: Any, platform: Platform) -> Iterator[None]:
    """Later releases fuse it themselves."""
    with ExitStack() as stack:
        # Only cuDNN gains from channels that come last.
        if not (hasattr(h3, "_fused_norm_pad") or torch.version.hip or platform.why_no_triton_encoder()):
            for module in filter(_is_plain, model.modules()):
                stack.enter_context(replaced(module, "forward", functools.partial(FORWARDS[type(module)], module)))
        yield


def _is_plain(module: Any) -> bool:
    if type(module) not in FORWARDS or any(map(is_patched, module.modules())):
        return False
    widths = {each.in_channels for each in module.modules() if isinstance(each, h3.CausalConv3d)}
    return widths <= {GROUPS << doublings for doublings in range(7)}


def _resnet(block: Any, x: Tensor) -> Tensor:
    update = _convolve(block.conv2, _convolve(block.conv1, x, block.norm1), block.norm2)
    return update.add_(block.nin_shortcut(x) if block.in_channels != block.out_channels else x)


def _downsample(block: Any, x: Tensor) -> Tensor:
    return _convolve(block.conv, x, before=0) if block.space_stride == 2 else block.conv(x)


def _convolve(conv: Any, x: Tensor, norm: Any = None, before: int = 1) -> Tensor:
    front = 2 if x.shape[2] > 1 else 0  # a still meets the last of the three taps alone
    with comfy.ops.CastBiasWeightContext(norm, x, offloadable=True) as (weight, bias):
        x = norm_and_pad(x, norm and GroupNorm(weight, bias, norm.eps), before, front)
    with comfy.ops.CastBiasWeightContext(conv, x, offloadable=True) as (weight, bias):
        taps = weight[:, :, 2 - front :].contiguous(memory_format=torch.channels_last_3d)
        return conv._conv_forward(x, taps, bias)  # which avoids a memory fault of torch 2.9 and 2.10


FORWARDS = {h3.ResnetBlock3D: _resnet, h3.Downsample3D: _downsample}
