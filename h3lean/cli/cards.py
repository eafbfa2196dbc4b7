"""Graphics cards by their usual names, and those of this machine as the driver lists them. No torch."""

from __future__ import annotations

import re
import subprocess
from argparse import ArgumentTypeError
from typing import NamedTuple

from ..units import GIB, MIB
from .quantities import tidy

# Each kind's compute capability. `rtx` is RTX 40, and stands for any card of which nothing more is known.
KINDS = {"rtx20": (7, 5), "rtx30": (8, 6), "rtx": (8, 9), "hopper": (9, 0), "rtx50": (12, 0)}

# In GB. Of a card that is sold in several sizes, the usual one.
MODELS = {
    "rtx20": {
        **{"2060": 6, "2060super": 8, "2070": 8, "2070super": 8, "2080": 8, "2080super": 8, "2080ti": 11},
        **{"2060laptop": 6, "2070laptop": 8, "2080laptop": 8, "t4": 16},
    },
    "rtx30": {
        **{"3050": 8, "3060": 12, "3060ti": 8, "3070": 8, "3070ti": 8, "3080": 10, "3080ti": 12},
        **{"3090": 24, "3090ti": 24, "3050laptop": 4, "3060laptop": 6, "3070laptop": 8, "3070tilaptop": 8},
        **{"3080laptop": 8, "3080tilaptop": 16, "a4000": 16, "a5000": 24, "a6000": 48, "a40": 48, "a100": 80},
    },
    "rtx": {
        **{"4060": 8, "4060ti": 8, "4070": 12, "4070super": 12, "4070ti": 12, "4070tisuper": 16, "4080": 16},
        **{"4080super": 16, "4090": 24, "4090d": 24, "4050laptop": 6, "4060laptop": 8, "4070laptop": 8},
        **{"4080laptop": 12, "4090laptop": 16, "6000ada": 48, "l4": 24, "l40": 48, "l40s": 48},
    },
    "hopper": {"h100": 80, "h800": 80, "h200": 140},
    "rtx50": {
        **{"5050": 8, "5060": 8, "5060ti": 8, "5070": 12, "5070ti": 16, "5080": 16, "5090": 32, "5090d": 32},
        **{"5050laptop": 8, "5060laptop": 8, "5070laptop": 8, "5070tilaptop": 12, "5080laptop": 16},
        **{"5090laptop": 24, "pro6000": 96},
    },
}
SERIES = {"20": "rtx20", "30": "rtx30", "40": "rtx", "50": "rtx50"}
FILLERS = r"nvidia|geforce|tesla|rtx|gpu|series|generation|blackwell|workstation|edition|pcie|sxm\d?|hbm\w*|[ _-]"


class Card(NamedTuple):
    name: str
    kind: str
    vram: int | None = None  # in bytes
    driver: str = ""


def named(text: str) -> Card:
    """Such as `3060`, `RTX 4060 Ti 16GB`, `NVIDIA H100 80GB HBM3` or `rtx20`."""
    if (plain := tidy(text)) in KINDS:
        return Card("", plain)
    size = re.search(r"(?:(?<![0-9])|(?<=[0-9]{4}))([1-9][0-9]{0,2}) ?(?:g|gb|gib)\b", plain)
    model = re.sub(FILLERS, "", plain.replace(size[0], " ") if size else plain).replace("mobile", "laptop")
    vram = int(size[1]) * GIB if size else None
    if model in SERIES:
        return Card("", SERIES[model], vram)
    for kind, sizes in MODELS.items():
        if model in sizes:
            return Card(" ".join(text.split()), kind, vram or sizes[model] * GIB)
    raise ArgumentTypeError(
        f"{text!r} is not a card that is known, such as 3060, '4060 Ti 16GB' or h100. "
        f"For another, give --vram and the nearest of: {', '.join(KINDS)}"
    )


def local() -> list[Card]:
    """NVIDIA's only."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,memory.total,driver_version", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    rows = filter(None, (re.fullmatch(r"(.*), (\d+)\.(\d+), (\d+), (.*)", line.strip()) for line in lines))
    return [Card(row[1], _kind((int(row[2]), int(row[3]))), int(row[4]) * MIB, row[5]) for row in rows]


def _kind(capability: tuple[int, int]) -> str:
    if capability < (8, 0):
        return "rtx20"
    return {(8, 9): "rtx", (9, 0): "hopper"}.get(capability, "rtx30" if capability < (9, 0) else "rtx50")
