"""Where checkpoints keep their values, and their notes about them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import folder_paths

from ....errors import CheckpointError
from ....store.cache import Cache
from ....units import MIB

NOTES_LIMIT = 4 * MIB


def values() -> Cache:
    return Cache(Path(folder_paths.get_system_user_directory("cache"), "h3lean"))


def read_note(key: str) -> Any:
    return _notes().get(key)


def write_note(key: str, note: Any) -> None:
    """A note that is lost costs an explanation or a hit, and never gives a wrong result."""
    with suppress(CheckpointError):
        _notes().put(key, note, NOTES_LIMIT)


def _notes() -> Cache:
    return Cache(values().folder / "notes")
