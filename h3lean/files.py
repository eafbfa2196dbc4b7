"""Writing a file so that readers, and whoever comes after a crash, find the old one or the new one."""

from __future__ import annotations

import ntpath
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

ABANDONED_SECONDS = 24 * 3600
PAUSES = 0.05, 0.1, 0.25, 0.5, 1.0, 2.0  # seconds between tries to replace a file that is open
SHORT_ENOUGH = 200  # Windows stops at 248 characters for a folder, and a scratch folder adds to the path

Stamp = tuple[int, int, int]


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. Unlike pathlib, this lets a file be called `~a`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def openable(path: Path) -> Path:
    """The same file, spelt so that Windows takes it at any length."""
    return Path(spelt_for_windows(str(path.absolute()))) if os.name == "nt" else path


def spelt_for_windows(path: str) -> str:
    if len(path) <= SHORT_ENOUGH or path.startswith("\\\\?\\"):
        return path
    path = ntpath.normpath(path)
    return "\\\\?\\" + ("UNC" + path[1:] if path.startswith("\\\\") else path)


@contextmanager
def written_whole(path: Path, keep_as: Path | None = None) -> Iterator[Path]:
    """A temporary file to write, with the suffix of `path`, whose place it then takes.

    With `keep_as`, the file that it displaces lives on under that name.
    """
    path = openable(path)
    with _scratch_in(path.parent) as scratch:
        _remove_abandoned(path.parent)
        temporary = scratch / f"new{path.suffix}"
        yield temporary
        with temporary.open("rb+") as file:  # Windows flushes only what is open for writing
            os.fsync(file.fileno())
        with suppress(OSError):  # safetensors ignores the umask, and some disks have no permissions
            temporary.chmod(scratch.stat().st_mode & 0o666)
        if keep_as:
            _duplicate(path, openable(keep_as))
        _replace(temporary, path)


def try_writing(path: Path) -> None:
    """Raises the OSError that creating `path` would, and leaves nothing behind."""
    existing = next(folder for folder in path.absolute().parents if os.path.lexists(openable(folder)))
    if not openable(existing).is_dir():
        raise NotADirectoryError(f"{existing} is {'a link that leads nowhere' if not existing.exists() else 'a file'}")
    with _scratch_in(openable(existing)) as scratch:
        trial = openable(scratch / path.absolute().relative_to(existing))
        trial.parent.mkdir(parents=True, exist_ok=True)
        trial.write_bytes(bytes(4096))


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """A whole folder, because safetensors makes further temporaries, which a kill would leave behind."""
    scratch = folder / f".h3lean-{secrets.token_hex(6)}.tmp"
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _duplicate(path: Path, copy: Path) -> None:
    copy.parent.mkdir(exist_ok=True)
    try:
        os.link(path.resolve(), copy)
    except OSError:  # exFAT and many network disks have no hard links
        with written_whole(copy) as temporary:
            shutil.copyfile(path, temporary)


def _replace(temporary: Path, path: Path) -> None:
    """Windows refuses while either file is open, as a virus scanner or an indexer has it for a moment."""
    for pause in PAUSES:
        with suppress(PermissionError):
            temporary.replace(path)
            return
        time.sleep(pause)
    raise PermissionError(f"{path.name} is read-only, or another program has it open")


def _remove_abandoned(folder: Path) -> None:
    for scratch in folder.glob(".h3lean-*.tmp"):
        with suppress(OSError):
            if time.time() - scratch.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(scratch)


def stamp(path: Path) -> Stamp | None:
    """What changes when a file is written or replaced. None if there is no such file."""
    try:
        status = openable(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_file(path: Path) -> bool:
    """False too for a name that no disk could hold."""
    return os.path.isfile(openable(path))  # noqa: PTH113
