"""Finding the latents in a folder, and those whose names are near a wrong one."""

from __future__ import annotations

import difflib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

SUFFIXES = ".h3latent", ".h3pass1", ".latent", ".safetensors"
MOST_FOLDERS = MOST_FILES = 2000  # that are searched for near names
MOST_NEAR = 5


def latent_files(folder: Path, most_folders: int | None = None) -> Iterator[Path]:
    """By their suffixes, in `folder` and below it, through links too."""
    seen = set()
    for place, subfolders, files in itertools.islice(os.walk(folder, followlinks=True), most_folders):
        if (real := os.path.realpath(place)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(place, name) for name in sorted(files) if name.lower().endswith(SUFFIXES))


def near(root: Path, wanted: str) -> list[str]:
    """Names under `root`, the most alike first. The right name in another folder counts as alike."""

    def likeness(name: str) -> float:
        pairs = (name, wanted), (name.rpartition("/")[2], wanted.rpartition("/")[2])
        return sum(difflib.SequenceMatcher(None, _plain(a), _plain(b)).ratio() for a, b in pairs) / 2

    paths = itertools.islice(latent_files(root, MOST_FOLDERS), MOST_FILES)
    scores = {name: likeness(name) for name in (path.relative_to(root).as_posix() for path in paths)}
    return sorted((name for name in scores if scores[name] > 0.6), key=lambda name: -scores[name])[:MOST_NEAR]


def _plain(name: str) -> str:
    name = name.casefold()[-200:]
    return name.rpartition(".")[0] if name.endswith(SUFFIXES) else name
