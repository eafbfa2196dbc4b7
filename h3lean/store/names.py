"""From a prefix and a segment, or a file's name, as people type them, to a file inside a folder."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from ..errors import CheckpointError
from ..files import is_file, openable, stamp
from ..geometry import consecutive
from . import listing, tokens

SEGMENTS = range(1, 10000)
MOST_FRAMES = 100_000
FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f\ud800-\udfff]')  # on Windows, and so everywhere: workflows travel
DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)
LONGEST_PART = 200  # bytes, which leaves room for either ending
LONGEST_PREFIX = 1000
MOST_SPANS = 10  # of segments, in an error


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
    return folder / f"{start}{segment:0{naming.digits}}{naming.after}"


def candidates(root: Path, prefix: str, segment: int) -> list[Path]:
    return [path_of(root, prefix, segment, naming) for naming in (OURS, MYANG)]


def named_file(root: Path, name: str) -> Path | None:
    """The file that a whole name or path means. Our suffix and our default folder may be left out."""
    relative = _relative(root, name)
    folders = root, root / Path(OURS.default).parent
    paths = (folder / f"{relative}{suffix}" for folder in folders for suffix in ("", OURS.after))
    return next(filter(is_file, paths), None)


def look_up(root: Path, prefix: str, segment: int) -> Path | None:
    """The segment under our name or Myang's, whichever was saved last; or else the file that `prefix` names."""
    named = named_file(root, prefix)
    try:
        times = {path: found[1] for path in candidates(root, prefix, segment) if (found := stamp(path))}
    except CheckpointError:
        if not named:  # a file may have a name that we would not give it
            raise
        return named
    return max(times, key=times.__getitem__, default=named)


def find(root: Path, prefix: str, segment: int) -> Path:
    if path := look_up(root, prefix, segment):
        return path
    wanted = _relative(root, prefix)
    if not wanted.lower().endswith(listing.SUFFIXES):
        wanted = path_of(root, prefix, segment).relative_to(root).as_posix()
    if segments := saved_segments(root, prefix):
        advice = f"Saved segments of this prefix: {spans_of(segments)}."
    elif near := listing.near(root, wanted):
        advice = "Paste one of these near names into filename_prefix:\n" + "\n".join(near)
    else:
        advice = "Nothing is saved under this name, or a near one."
    raise CheckpointError(f"{wanted} was not found in {root}. {advice}")


def saved_segments(root: Path, prefix: str) -> list[int]:
    """In rising order. The copies that later saves displaced are not among them."""
    segments: set[int] = set()
    for naming in (OURS, MYANG):
        folder, start = _split(root, prefix, naming)
        pattern = re.compile(f"{re.escape(start)}([0-9]{{{naming.digits},4}}){re.escape(naming.after)}")
        with suppress(OSError):
            numbers = {int(match[1]) for path in openable(folder).iterdir() if (match := pattern.fullmatch(path.name))}
            segments.update(number for number in numbers if number in SEGMENTS)
    return sorted(segments)


def spans_of(segments: list[int]) -> str:
    """Short however many there are: `1 to 40, 42`."""
    spans = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in consecutive(segments)]
    return ", ".join(spans[:MOST_SPANS]) + (f" and more, up to {segments[-1]}" if spans[MOST_SPANS:] else "")


def tidied(text: str) -> str:
    return text.strip().strip('"').strip().replace("\\", "/")


def within(root: Path, text: str) -> str | None:
    """What follows `root`, if `text` is a full path into it."""
    for spelling in (root, Path(os.path.realpath(root))):
        start = spelling.as_posix() + "/"
        if os.path.normcase(tidied(text)[: len(start)]) == os.path.normcase(start):
            return tidied(text)[len(start) :]
    return None


def _relative(root: Path, prefix: str) -> str:
    """Judged by its text alone, so that a link which the owner made inside `root` may lead to another disk."""
    if len(prefix) > LONGEST_PREFIX:
        raise CheckpointError(f"The prefix {prefix!r:.60}… is longer than {LONGEST_PREFIX:,} characters.")
    text = within(root, prefix) or tidied(prefix)
    *folders, _ = text.lstrip("/").split("/")
    # A stray slash before `latents/H3` is a slip, but `/mnt/disk/H3` means another place.
    absolute = text.startswith("//") or (text.startswith("/") and folders and stamp(Path("/", folders[0])))
    drive = PureWindowsPath(text.lstrip("/")).drive
    if absolute or drive or any(re.fullmatch(r"\s*\.\.[.\s]*", folder) for folder in folders):
        raise CheckpointError(
            f"The prefix {prefix!r} leads outside the output folder, {root}. "
            "Use a name inside it. A folder there may be a link to another disk."
        )
    return text.lstrip("/")


def _split(root: Path, prefix: str, naming: Naming) -> tuple[Path, str]:
    """The folder, and the file name up to the segment."""
    *folders, name = parts = (_relative(root, tokens.with_time(prefix)) or naming.default).split("/")
    if naming.strips_parts:
        *folders, name = parts = [part.strip() for part in parts]
    for part in parts:
        if character := FORBIDDEN.search(part):
            raise CheckpointError(f"The prefix {prefix!r} has {character[0]!r}, which a file name cannot hold.")
        if len(part.encode()) > LONGEST_PART:
            raise CheckpointError(f"The prefix {prefix!r:.60}… has a name longer than {LONGEST_PART} bytes.")
    if device := next(filter(DEVICES.fullmatch, folders), None):
        raise CheckpointError(f"The prefix {prefix!r} has a folder {device!r}, a name that Windows reserves.")
    return root.joinpath(*folders), name + naming.before
