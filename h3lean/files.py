"""Writing a file so that readers, and whoever comes after a crash, find the old one or the new one."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A temporary to write, which then takes the place of `path`. Its suffix is `.tmp`, so name the format."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".h3lean-{secrets.token_hex(8)}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:  # Windows flushes only what is open for writing
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
