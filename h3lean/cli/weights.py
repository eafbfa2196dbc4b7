"""The formats of model files, by the names that people give them."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError
from typing import NamedTuple

from .quantities import tidy


class Format(NamedTuple):
    spelling: str  # a pattern
    bits: float  # a weight, with its share of the scales
    native_from: tuple[int, int] | None = None  # the first card on which ComfyUI multiplies by it as it is stored


# The first that a name matches counts.
FORMATS = {
    "gguf-q8": Format(r"q8", 8.5),
    "gguf-q6": Format(r"q6", 6.6),
    "gguf-q5": Format(r"q5", 5.5),
    "gguf-q4": Format(r"q4|^gguf$", 4.5),
    "w4a4": Format(r"w4a4|int4", 4, (7, 5)),
    "w4a8": Format(r"w4a8", 4.5, (7, 5)),
    "w6a8": Format(r"w6a8", 6.5, (7, 5)),
    "nvfp4": Format(r"nvfp4|fp4", 4.5, (10, 0)),
    "mxfp8": Format(r"mxfp8", 8.25, (10, 0)),
    "fp8": Format(r"fp8|float8|e4m3|e5m2", 8, (8, 9)),
    "int8": Format(r"int8|convrot", 8, (7, 5)),
    "bf16": Format(r"bf16|bfloat16", 16),
    "fp16": Format(r"fp16|float16", 16),
}


def named(text: str) -> str:
    """From a format's name, or a file's."""
    name = re.split(r"[\\/]", tidy(text))[-1]
    for key, each in FORMATS.items():
        if re.search(rf"(?<![a-z0-9])(?:{each.spelling})", name):
            return key
    raise ArgumentTypeError(f"{text!r} names none of the formats {', '.join(FORMATS)}")
