"""From a prefix, as people type it, and a segment to a file inside a folder."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import CheckpointError

SEGMENTS = range(1, 10000)
MOST_FRAMES = 100_000
FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f\ud800-\udfff]')  # on Windows, and so everywhere: workflows travel
DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
LONGEST_PART = 200  # bytes, which leaves room for either ending


@dataclass(frozen=True)
class Naming:
    default: str
    before: str
    digits: int
    after: str
    strips_parts: bool


OURS = Naming("latents/H3", "_", 4, ".h3latent", strips_parts=True)
MYANG = Naming("video/H3_长视频", "_一采检查点_第", 2, "段.h3pass1", strips_parts=False)


def path_of(root: Path, prefix: str, segment: int, naming: Naming = OURS) -> Path:
    folder, start = _split(root, prefix, naming)
    return _inside(root, folder / f"{start}{segment:0{naming.digits}}{naming.after}", prefix)


def candidates(root: Path, prefix: str, segment: int) -> list[Path]:
    return [path_of(root, prefix, segment, naming) for naming in (OURS, MYANG)]


def find(root: Path, prefix: str, segment: int) -> Path:
    """Under our name or Myang's, whichever was saved last."""
    paths = candidates(root, prefix, segment)
    if found := [path for path in paths if path.is_file()]:
        return max(found, key=lambda path: path.stat().st_mtime_ns)
    others = ", ".join(map(str, saved_segments(root, prefix)))
    advice = f"Saved segments of this prefix: {others}." if others else "Nothing is saved under this prefix."
    raise CheckpointError(f"Segment {segment} of {prefix!r} was not found: there is no {paths[0]}. {advice}")


def saved_segments(root: Path, prefix: str) -> list[int]:
    segments: set[int] = set()
    for naming in (OURS, MYANG):
        folder, start = _split(root, prefix, naming)
        pattern = re.compile(f"{re.escape(start)}([0-9]{{{naming.digits},4}}){re.escape(naming.after)}")
        with suppress(OSError):
            segments.update(int(match[1]) for path in folder.iterdir() if (match := pattern.fullmatch(path.name)))
    return sorted(segments)


def _split(root: Path, prefix: str, naming: Naming) -> tuple[Path, str]:
    """The folder, and the file name up to the segment."""
    text = prefix.strip().strip('"').strip().replace("\\", "/")
    text = text.removeprefix(root.as_posix() + "/")  # a full path, pasted
    *folders, name = parts = (text.lstrip("/") or naming.default).split("/")
    if naming.strips_parts:
        *folders, name = parts = [part.strip() for part in parts]
    for part in parts:
        if character := FORBIDDEN.search(part):
            raise CheckpointError(f"The prefix {prefix!r} has {character[0]!r}, which a file name cannot hold.")
        if len(part.encode()) > LONGEST_PART:
            raise CheckpointError(f"The prefix {prefix!r:.60}… has a name longer than {LONGEST_PART} bytes.")
    if device := next(filter(DEVICES.fullmatch, folders), None):
        raise CheckpointError(f"The prefix {prefix!r} has a folder {device!r}, a name that Windows reserves.")
    return _inside(root, root.joinpath(*folders), prefix), name + naming.before


def _inside(root: Path, path: Path, prefix: str) -> Path:
    resolved = Path(os.path.realpath(path))
    if not resolved.is_relative_to(os.path.realpath(root)):
        raise CheckpointError(f"The prefix {prefix!r} leads outside the output folder, {root}.")
    return resolved
