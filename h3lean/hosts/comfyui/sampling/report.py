"""A run's record with what only ComfyUI knows, shown on the nearest h3lean node after each step."""

from __future__ import annotations

import functools
import importlib.metadata
from typing import Any

import comfyui_version
import torch

from .... import __version__
from ....kernels import language
from ....sampling.report import Record
from ....units import GIB
from ..attention import BY_A_NODE
from ..display import show_on_model_node
from . import patches


class Report:
    text = ""

    def update(self, record: Record, patcher: Any, options: dict[str, Any]) -> None:
        lora = f"; {len(patcher.patches)} of its weights have a LoRA or patch" if patcher.patches else ""
        weights = (
            f"{patcher.loaded_size() / GIB:.2f} of {patcher.model_size() / GIB:.2f} GiB is on the card, "
            f"as spare memory allows{lora}"
        )
        ran = record.attention_steps
        others = patches.described(patcher, options, BY_A_NODE in ran, Record.FOREIGN in ran)
        self.text = "\n".join(record.lines(_card(patcher.load_device), weights, others, _versions()))
        show_on_model_node(self.text)


def _card(device: torch.device) -> str:
    if device.type != "cuda":
        return "none, so it runs on the CPU" if device.type == "cpu" else str(device)
    card = torch.cuda.get_device_properties(device)
    return f"{card.name}, {card.total_memory / GIB:.0f} GiB"


@functools.cache
def _versions() -> str:
    return (
        f"h3lean {__version__}, ComfyUI {comfyui_version.__version__}, torch {torch.__version__}, "
        f"comfy-kitchen {importlib.metadata.version('comfy-kitchen')}, "
        + (f"Triton {language.triton.__version__}" if language.triton else "no Triton")
    )
