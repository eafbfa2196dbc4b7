"""The files that a node's widgets name, and whether they changed while this server ran."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths
from comfy_execution.graph_utils import is_link

from ....errors import CheckpointError
from ....files import Stamp, stamp

FILE_NAME = re.compile(r"[^\n]{1,1000}\.[^\W_]{1,12}( ?\[(input|output|temp)\])?")
FOLDER_INPUT = re.compile(r"(.*[_.])?(folder|dir|directory|path)s?(_.*)?", re.IGNORECASE)
MOST_FILES = 2000
HASHED_WHOLE = 16 << 20
SAMPLE = 64 << 10


class Reference(NamedTuple):
    kind: str  # a file, a folder, or all `models` of one type
    name: str


EMBEDDINGS = Reference("models", "embeddings")

# ComfyUI keeps what a loader read, and never looks at the file again. This is how each was when first named.
_first_stamps: dict[Reference, list[Stamp | None]] = {}


def references(inputs: dict[str, Any]) -> Iterator[Reference]:
    for name, value in sorted(inputs.items()):
        if isinstance(value, dict):
            yield from references(value)
        elif isinstance(value, list) and not is_link(value):
            yield from itertools.chain.from_iterable(references({name: item}) for item in value)
        elif isinstance(value, str) and (text := value.strip().strip('"')):
            if FILE_NAME.fullmatch(text):
                yield Reference("file", text)
            if FOLDER_INPUT.fullmatch(name):
                yield Reference("folder", text)
            if "embedding:" in text:
                yield EMBEDDINGS
            if name == "vae_name" and text.startswith("tae"):  # stands for a pair of files
                yield Reference("models", "vae_approx")


def identity(reference: Reference) -> list[Any]:
    """Small files count by content. Large ones, and whole folders, by size and times."""
    if reference.kind != "file":
        return [(str(path), stamp(path)) for path in _files(reference)]
    try:
        return [_file_identity(path) for path in _files(reference)]
    except OSError as error:
        raise CheckpointError(f"{reference.name} cannot be read ({error})") from error


def change_of(reference: Reference) -> list[Stamp | None] | None:
    """The present stamps, if they are not those of the first prompt that named it."""
    stamps = [stamp(path) for path in _files(reference)]
    return None if _first_stamps.setdefault(reference, stamps) == stamps else stamps


def watch(inputs: dict[str, Any]) -> None:
    for reference in {EMBEDDINGS, *references(inputs)} - _first_stamps.keys():
        with suppress(CheckpointError):
            change_of(reference)


def _files(reference: Reference) -> list[Path]:
    """Every file that it could mean: a widget does not say which folder its node looks in."""
    if reference.kind == "models":
        places = list(map(Path, folder_paths.get_folder_paths(reference.name)))
    else:
        name, root = folder_paths.annotated_filepath(reference.name)
        name = name.replace("\\", "/")
        if name.startswith("//"):  # merely looking would log in to that host
            raise CheckpointError(f"{reference.name} is a network path")
        places = list(dict.fromkeys(Path(each, name) for each in ([root] if root else _roots())))
    if reference.kind == "file":
        return [path for path in places if stamp(path) and path.is_file()]
    files = list(itertools.islice((file for place in places for file in _walk(place)), MOST_FILES + 1))
    if len(files) > MOST_FILES:
        raise CheckpointError(f"the folder {reference.name} has more than {MOST_FILES} entries")
    return [file for file in files if file.is_file()]


def _roots() -> list[str]:
    models = [folder for folders, _ in folder_paths.folder_names_and_paths.values() for folder in folders]
    return [folder_paths.get_input_directory(), folder_paths.get_output_directory(), folder_paths.base_path, *models]


def _walk(folder: Path) -> Iterator[Path]:
    with suppress(OSError, ValueError):
        for path in sorted(folder.iterdir()):
            yield path
            yield from _walk(path)


def _file_identity(path: Path) -> Any:
    with path.open("rb") as file:
        size = file.seek(0, 2)
        # Samples too, because Windows lets a copy of another file of the same size keep all its times.
        parts = [(0, size)] if size <= HASHED_WHOLE else [((size - SAMPLE) * i // 3, SAMPLE) for i in range(4)]
        digest = hashlib.sha256()
        for start, length in parts:
            file.seek(start)
            digest.update(file.read(length))
    return digest.hexdigest(), stamp(path) if size > HASHED_WHOLE else None
