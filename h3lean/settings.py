"""The choices a user makes, shared by the nodes, the Python API and the command line."""

from __future__ import annotations

import math
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from .errors import UnsupportedError

CHOICES = {
    "attention": ("auto", "exact", "int8"),
    "memory": ("auto", "lowest"),
    "precision": ("auto", "fp16"),
    "kernels": ("auto", "kitchen", "no_triton"),
    "split": ("auto", "heads", "blocks"),
    "method": ("sol", "sla", "vsa"),
    "steps": ("middle", "all"),
}

MOST_CARDS = 8
STEP_CACHE_THRESHOLD = 0.1


@dataclass(frozen=True)
class Sparse:
    """Block-sparse attention. `density` is the share of key blocks that a video query attends exactly."""

    method: str = "sol"
    density: float = 0.15
    steps: str = "middle"
    min_tokens: int = 12288

    def __post_init__(self) -> None:
        _check_choices(self)
        _check(self, "density", _is_number(self.density) and 0 < self.density <= 1, "above 0 and at most 1")
        _check(self, "min_tokens", _is_count(self.min_tokens), "a whole number, 0 or more")


@dataclass(frozen=True)
class Settings:
    """Zero leaves a number to the planner."""

    attention: str = "auto"
    memory: str = "auto"
    precision: str = "auto"
    kernels: str = "auto"
    budget_gib: float = 0.0
    heads_per_group: int = 0
    chunk_tokens: int = 0
    sparse: Sparse | None = None
    step_cache: float = 0.0  # the threshold under which a step skips its later blocks
    devices: str = "disabled"
    split: str = "auto"
    min_sequence_length: int = 32768
    resume: bool = True  # in ComfyUI, keep finished steps on disk

    def __post_init__(self) -> None:
        _check_choices(self)
        _check(
            self, "budget_gib", _is_number(self.budget_gib) and self.budget_gib >= 0, "0 (automatic) or a size in GiB"
        )
        for name, step in (("heads_per_group", 2), ("chunk_tokens", 128)):
            value = getattr(self, name)
            _check(
                self, name, _is_count(value) and value % step == 0, f"0 (automatic) or a positive multiple of {step}"
            )
        _check(self, "sparse", self.sparse is None or isinstance(self.sparse, Sparse), "None or an h3lean.Sparse(...)")
        _check(self, "step_cache", _is_number(self.step_cache) and 0 <= self.step_cache <= 1, "from 0 (off) to 1")
        _check(self, "min_sequence_length", _is_count(self.min_sequence_length), "a whole number, 0 or more")
        object.__setattr__(self, "devices", _tidy_devices(self.devices))


def _tidy_devices(devices: Any) -> str:
    """A word, a count, or torch's names for cards with commas between, from any way of writing those."""
    text = "".join(f"{each}," for each in devices) if isinstance(devices, (list, tuple)) else str(devices)
    text = unicodedata.normalize("NFKC", text).strip().lower()
    if text in ("disabled", "auto", "distributed") or re.fullmatch(r"[2-8]", text):
        return text
    if text == "1":
        return "disabled"
    names = re.findall(r"[^\s,;、'\"\[\]()]+", re.sub(r"\s*:\s*", ":", text))
    cards = [re.fullmatch(r"(?:cuda:?|gpu:?)?([0-9]{1,2})|cpu", name) for name in names]
    if not cards or not all(cards) or len(cards) > MOST_CARDS or text.isdigit():
        raise UnsupportedError(
            f"devices must be disabled, auto, a number of cards from 2 to {MOST_CARDS}, or a list of them "
            f"such as cuda:0,cuda:2, not {devices!r}."
        )
    return ",".join(f"cuda:{int(card[1])}" if card[1] else "cpu" for card in cards if card)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and math.isfinite(value)


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


def _check_choices(owner: Any) -> None:
    for name, choices in CHOICES.items():
        if hasattr(owner, name):
            _check(owner, name, getattr(owner, name) in choices, f"one of {', '.join(choices)}")


def _check(owner: Any, name: str, valid: bool, expected: str) -> None:
    if not valid:
        raise UnsupportedError(f"{name} must be {expected}, not {getattr(owner, name)!r}.")
