"""Installs the lean forward on diffusers' H3 transformers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from diffusers import MiniMaxH3ImageTransformer2DModel, MiniMaxH3Transformer3DModel
from torch import Tensor

from ...errors import UnsupportedError
from ...settings import Settings
from ..modules import uncompiled
from .block import LeanTransformer
from .compiling import outside_graphs
from .forward import image_forward, video_forward


def is_transformer(module: Any) -> bool:
    return isinstance(module, (MiniMaxH3Transformer3DModel, MiniMaxH3ImageTransformer2DModel))


def require_schedule(settings: Settings, scheduler: Any) -> None:
    by_step = settings.sparse and settings.sparse.steps == "middle"
    if (by_step or settings.step_cache) and not hasattr(scheduler, "sigmas"):
        option = 'Sparse(steps="middle")' if by_step else "step_cache"
        raise UnsupportedError(
            f"{option} needs the video scheduler: optimize the whole pipeline, or pass scheduler=pipe.scheduler."
        )


def make_lean(model: Any, settings: Settings, scheduler: Any = None) -> None:
    require_schedule(settings, scheduler)
    if not hasattr(model, "h3lean"):
        lean = LeanTransformer(settings, scheduler)
        for block in map(uncompiled, model.transformer_blocks):
            _set_innermost_forward(block, functools.partial(_on_its_device, lean.block, block))
        forward = video_forward if isinstance(model, MiniMaxH3Transformer3DModel) else image_forward
        _set_innermost_forward(model, functools.partial(outside_graphs, forward, model))
        model.h3lean = lean
    model.h3lean.configure(settings, scheduler)


def _set_innermost_forward(module: Any, forward: Callable[..., Any]) -> None:
    """Go beneath offloading and caching hooks, which may have been added first."""
    # Pipelines pick a forward's arguments by its signature.
    functools.update_wrapper(forward, type(module).forward.__get__(module))
    holders = [(module, "forward"), (module, "_old_forward")]
    for hook in getattr(getattr(module, "_diffusers_hook", None), "_fn_refs", ()):
        holders += [(hook, "forward"), (hook, "original_forward")]
    holders = [each for each in holders if getattr(getattr(*each, None), "__func__", None) is type(module).forward]
    if not holders:
        raise UnsupportedError(f"Something has replaced {type(module).__name__}.forward. Call h3lean.optimize first.")
    for holder, name in holders:
        setattr(holder, name, forward)


def _on_its_device(
    forward: Callable[..., Tensor], block: Any, hidden_states: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    with torch.cuda.device_of(hidden_states):  # Triton launches on the current device, wherever the tensors are
        return forward(block, hidden_states, *args, **kwargs)
