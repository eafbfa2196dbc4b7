"""A run's record with what only ComfyUI knows, shown on the nearest h3lean node after each step."""

from __future__ import annotations

from typing import Any

from ....sampling.report import Record
from ....units import GIB
from ..attention import BY_A_NODE
from ..display import show_on_model_node
from . import patches


class Report:
    text = ""

    def update(self, record: Record, patcher: Any, options: dict[str, Any]) -> None:
        lora = f"; {len(patcher.patches)} have a LoRA or patch" if patcher.patches else ""
        weights = (
            f"{patcher.loaded_size() / GIB:.2f} of {patcher.model_size() / GIB:.2f} GiB cached on "
            f"{patcher.load_device}, as spare memory allows{lora}"
        )
        ran = record.attention_steps
        others = patches.described(patcher, options, BY_A_NODE in ran, Record.FOREIGN in ran)
        self.text = "\n".join(record.lines(weights, others))
        show_on_model_node(self.text)
