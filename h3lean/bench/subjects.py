"""Finding the host to compare with, and measuring one way of running a model in it."""

from __future__ import annotations

import functools
import importlib.metadata
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..compare import relative_error
from ..errors import DoesNotFitError, UnsupportedError
from ..geometry import Clip
from .measure import StepMeter
from .modes import Mode


def find_host(comfyui: Path | None) -> tuple[Any, str]:
    """The class of its subjects, and its name."""
    if comfyui:
        from .in_comfyui import ComfySubject, import_comfyui

        return ComfySubject, f"ComfyUI {import_comfyui(comfyui)}"
    from .in_diffusers import DiffusersSubject

    return DiffusersSubject, f"diffusers {importlib.metadata.version('diffusers')}"


def measure_mode(
    subject: Any, device: torch.device, clip: Clip, mode: Mode, blocks: int, steps: int, expected: list[Tensor] | None
) -> tuple[dict[str, Any], list[Tensor]]:
    sample = functools.partial(subject.sample, clip, settings=mode.settings, attention=mode.host_attention)
    try:
        subject.use_blocks(1)  # enough to compile and warm up every kernel
        sample(steps=1, each_step=StepMeter(device))
        subject.use_blocks(blocks)
        latents = sample(steps=steps, each_step=(meter := StepMeter(device)))
    except torch.OutOfMemoryError:
        return {"failed": "out of memory"}, []
    except (DoesNotFitError, UnsupportedError) as refusal:
        return {"failed": str(refusal)}, []
    finally:
        subject.use_blocks(blocks)
    row = {
        "seconds": round(statistics.median(meter.seconds), 5),
        "peak_bytes": meter.peak_bytes,
        "plan": subject.report,
    }
    for stream, actual, exact in zip(("video", "audio"), latents, expected or (), strict=False):
        row[f"{stream}_error"] = round(relative_error(actual, exact), 6)
    return row, latents
