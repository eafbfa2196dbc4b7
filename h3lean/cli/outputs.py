"""Which files a command may replace."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ..errors import UnsupportedError


def require_replaceable(output: Path, force: bool, inputs: Sequence[Path] = ()) -> None:
    if not output.exists():
        return
    if any(each.exists() and each.samefile(output) for each in inputs):
        raise UnsupportedError(f"The output, {output}, is also an input. Choose another name.")
    if not force:
        raise UnsupportedError(f"{output} exists. Choose another name with -o, or add --force to replace it.")
