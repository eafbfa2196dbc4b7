"""What the server benchmarks share: a results file, and a card held to a size."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from h3lean.units import GIB


class Results(dict[str, Any]):
    """Printed and written at every entry, so that an interrupted run keeps what it has."""

    def __init__(self, path: Path) -> None:
        super().__init__(card=torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu")
        self.path = path

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        print(name, value, flush=True)
        self.path.write_text(json.dumps(self, indent=1) + "\n", encoding="utf-8")


class Card:
    """Made before the server starts, so that the server's CUDA context comes out of what is left."""

    _gib: float | None = None

    def __init__(self) -> None:
        (self._free, total), self._held = torch.cuda.mem_get_info(), []
        self.others_bytes = total - self._free

    def leave(self, gib: float | None, vacate: Callable[[], None] = lambda: None) -> None:
        """None leaves it all. `vacate` frees what a server holds, if the card shrinks."""
        if gib == self._gib:
            return
        if gib and gib < (self._gib or math.inf):
            vacate()
        self._gib = gib
        self._held.clear()
        torch.cuda.empty_cache()
        if gib:
            self._held.append(torch.empty(self._free - int(gib * GIB), dtype=torch.uint8, device="cuda"))
        time.sleep(2.2)  # a server polls for free memory
