"""Installs the lean forward on diffusers' `MiniMaxH3Transformer3DModel`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.transformers import transformer_minimax_h3 as h3
from torch import Tensor

from ...errors import UnsupportedError
from ...settings import Settings
from .block import LeanTransformer
from .forward import lean_forward


def make_lean(model: Any, settings: Settings, scheduler: Any = None) -> None:
    if not isinstance(model, h3.MiniMaxH3Transformer3DModel):
        raise UnsupportedError(
            f"h3lean.optimize takes diffusers' MiniMaxH3Transformer3DModel, not a {type(model).__name__}. "
            "For a pipeline, pass its `transformer`."
        )
    if settings.sparse and settings.sparse.steps == "middle" and not hasattr(scheduler, "sigmas"):
        raise UnsupportedError('Sparse(steps="middle") needs the video scheduler: pass scheduler=pipe.scheduler.')
    if settings.step_cache and not hasattr(scheduler, "sigmas"):
        raise UnsupportedError("step_cache needs the video scheduler: pass scheduler=pipe.scheduler.")
    if not hasattr(model, "h3lean"):
        lean = LeanTransformer(settings, scheduler)
        for block in model.transformer_blocks:
            _set_innermost_forward(block, functools.partial(_on_its_device, lean.block, block))
        _set_innermost_forward(model, functools.partial(lean_forward, model))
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
