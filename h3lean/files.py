"""Writing a file so that readers, and whoever comes after a crash, find the old one or the new one."""

from __future__ import annotations

import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

ABANDONED_SECONDS = 24 * 3600

Stamp = tuple[int, int, int]


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A temporary file to write, with the suffix of `path`, whose place it then takes."""
    # In a folder of its own, because safetensors makes further temporaries, which a kill would leave behind.
    scratch = path.with_name(f".h3lean-{secrets.token_hex(6)}.tmp")
    scratch.mkdir(parents=True)
    try:
        _remove_abandoned(path.parent)
        temporary = scratch / f"new{path.suffix}"
        yield temporary
        with temporary.open("rb+") as file:  # Windows flushes only what is open for writing
            os.fsync(file.fileno())
        with suppress(OSError):  # safetensors ignores the umask, and some disks have no permissions
            temporary.chmod(scratch.stat().st_mode & 0o666)
        temporary.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    for scratch in folder.glob(".h3lean-*.tmp"):
        with suppress(OSError):
            if time.time() - scratch.stat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(scratch)


def stamp(path: Path) -> Stamp | None:
    """What changes when a file is written or replaced. None if there is no such file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
