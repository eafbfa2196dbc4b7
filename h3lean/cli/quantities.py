"""Sizes, lengths and amounts of memory, as people type them."""

from __future__ import annotations

import math
import re
import unicodedata
from argparse import ArgumentTypeError
from collections.abc import Mapping

from ..geometry import FPS, PIXELS_PER_TOKEN
from ..units import GIB, MIB

# The limits of ComfyUI's H3 nodes.
LONGEST_SIDE, MOST_FRAMES = 16384, 3600

MOST_TOKENS = 1_000_000

MEGAPIXEL = 2**20  # in ComfyUI's Resolution Selector
NATIVE_SIDE, NATIVE_AREA = 768, 1344 * 768  # H3's own canvas: that short side, within that area


def size(text: str) -> tuple[int, int]:
    """Rounded to the nearest size that H3 takes."""
    if match := re.fullmatch(r"(\d{1,9})(?:px)? ?(?:[x×*, ]|by) ?(\d{1,9}) ?(?:px)?", tidy(text)):
        width, height = float(match[1]), float(match[2])
    elif match := re.fullmatch(r"([0-9.,]+) ?(p|mp|megapixels?)(?:[ ,@]+([1-9][0-9]?):([1-9][0-9]?))?", tidy(text)):
        amount, ratio = _amount(match[1], {"": 1}, "720p or 0.4mp"), int(match[3] or 16) / int(match[4] or 9)
        area = amount**2 * max(ratio, 1 / ratio) if match[2] == "p" else amount * MEGAPIXEL
        if (amount, match[2]) == (NATIVE_SIDE, "p"):
            area = min(area, NATIVE_AREA)
        width, height = round(math.sqrt(area * ratio), 6), round(math.sqrt(area / ratio), 6)
    else:
        raise ArgumentTypeError(f"{text!r} is not a size such as 1344x768, 720p, 0.4mp or '0.4mp 9:16'")
    if not PIXELS_PER_TOKEN <= min(width, height) <= max(width, height) <= LONGEST_SIDE:
        raise ArgumentTypeError(f"{text!r} needs sides of {PIXELS_PER_TOKEN} to {LONGEST_SIDE} pixels")
    return _nearest(width), _nearest(height)


def seconds(text: str) -> int:
    """As frames."""
    units = dict.fromkeys(("", "s", "sec", "secs", "second", "seconds", "秒"), FPS)
    match = re.fullmatch(r"([0-9.,]+) ?(?::(?=[0-9])|minutes?|mins?|m|分钟?) ?([0-9].*)?", tidy(text))
    minutes, rest = (match[1], match[2] or "0") if match else ("0", text)
    example = "15, 7.5s, 1m or 1:30"
    return _length(text, _amount(minutes, {"": 60 * FPS}, example) + _amount(rest, units, example))


def frames(text: str) -> int:
    return _length(text, _amount(text, dict.fromkeys(("", "f", "frames", "帧"), 1), "124"))


def memory(text: str) -> int:
    """As bytes. A card that is sold as 16 GB has 16 GiB."""
    units = dict.fromkeys(("", "g", "gb", "gib"), GIB) | dict.fromkeys(("m", "mb", "mib"), MIB)
    amount = _amount(text, units, "16, 16GB or 16384MB")
    if not 0 < amount <= 1024 * GIB:
        raise ArgumentTypeError(f"{text!r} is not between 0 and 1024 GB. For megabytes, add MB")
    return int(amount)


def tokens(text: str) -> int:
    amount = round(_amount(text, {"": 1, "k": 1000}, "256 or 40k"))
    if amount > MOST_TOKENS:
        raise ArgumentTypeError(f"{text!r} is more than {MOST_TOKENS:,} tokens")
    return amount


def share(text: str) -> float:
    amount = _amount(text, {"": 100, "%": 1}, "0.1 or 10%") / 100
    if not 0 < amount <= 1:
        raise ArgumentTypeError(f"{text!r} is not a share such as 0.1 or 10%")
    return amount


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).lower().split())


def _nearest(pixels: float) -> int:
    return int(pixels / PIXELS_PER_TOKEN + 0.5) * PIXELS_PER_TOKEN


def _length(text: str, frames: float) -> int:
    if not 0 < frames <= MOST_FRAMES:
        raise ArgumentTypeError(f"{text!r} is not a length of 1 to {MOST_FRAMES} frames ({MOST_FRAMES // FPS} seconds)")
    return max(1, round(frames))


def _amount(text: str, units: Mapping[str, int], example: str) -> float:
    """A comma before three digits separates thousands. Any other is a decimal point."""
    plain = re.sub(r"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))", "", tidy(text)).replace(",", ".")
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+) ?(\D*)", plain)
    if not match or match[2] not in units:
        raise ArgumentTypeError(f"{text!r} is not an amount such as {example}")
    return float(match[1]) * units[match[2]]
