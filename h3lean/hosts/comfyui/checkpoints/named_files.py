"""The files that a node's widgets name, and whether they changed while this server ran."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths
import nodes
from comfy_execution.graph_utils import is_link

from ....errors import CheckpointError
from ....files import Stamp, is_file, openable, stamp
from ....store.names import tidied
from .. import environment

FILE_NAME = re.compile(r"[^\n]{1,1000}\.[^\W_]{1,12}(.?\[(input|output|temp)\])?")
FOLDER_INPUT = re.compile(r"(.*[_.])?(folder|dir|directory|path)s?(_.*)?", re.IGNORECASE)
MOST_FILES = 2000
HASHED_WHOLE = 16 << 20
SAMPLE = 64 << 10

Stamps = dict[Path, Stamp | None]


class Reference(NamedTuple):
    kind: str  # a file, a folder, or all `models` of one type
    name: str  # to the letter
    node_type: str = ""
    widget: str = ""


EMBEDDINGS = Reference("models", "embeddings")

# ComfyUI keeps what a loader read, and never looks at the file again. So we note how each was when first named.
_first_named: dict[Reference, int] = {}
_first_stamps: dict[Reference, Stamps] = {}


@dataclass(frozen=True)
class Sighting:
    """What a reference meant at one moment."""

    reference: Reference
    stamps: Stamps
    identity: list[Any]  # small files count by content; large ones, and whole folders, by size and times
    replaced: bool  # since the first prompt that named it

    @classmethod
    def of(cls, reference: Reference) -> Sighting:
        stamps = _stamps(reference)
        if reference.kind == "file":
            try:
                identity = list(map(_file_identity, stamps))
            except OSError as error:
                raise CheckpointError(f"{reference.name} cannot be read ({error})") from error
        else:
            identity = [(str(path), found) for path, found in stamps.items() if is_file(path)]
            since = range(_first_named.get(reference, time.time_ns()), time.time_ns())
            if any(moment in since for found in stamps.values() if found for moment in found[1:]):
                _first_stamps.setdefault(reference, {})
        return cls(reference, stamps, identity, _first_stamps.setdefault(reference, stamps) != stamps)

    def still_holds(self) -> bool:
        """A folder's own stamp tells when an entry came or went."""
        if not self.stamps:
            return not _stamps(self.reference)
        return all(stamp(path) == found for path, found in self.stamps.items())


def references(node_type: str, inputs: dict[str, Any]) -> Iterator[Reference]:
    for name, value in sorted(inputs.items()):
        if isinstance(value, dict):
            yield from references(node_type, value)
        elif isinstance(value, list) and not is_link(value):
            yield from itertools.chain.from_iterable(references(node_type, {name: item}) for item in value)
        elif isinstance(value, str) and (text := tidied(value)):
            if FILE_NAME.fullmatch(text):
                yield Reference("file", value, node_type, name)
            if FOLDER_INPUT.fullmatch(name):
                yield Reference("folder", value, node_type, name)
            if "embedding:" in text:
                yield EMBEDDINGS
            if name == "vae_name" and text.startswith("tae"):  # stands for a pair of files
                yield Reference("models", "vae_approx")


def watch(prompt: Iterable[dict[str, Any]]) -> None:
    """For every prompt, on the server's event loop, and so without touching a disk.

    A new file is stamped on the side, since one that is moved into its place may bring older times. A folder is not.
    """
    named = {each for node in prompt for each in references(node.get("class_type", ""), node.get("inputs", {}))}
    new = (named | {EMBEDDINGS}) - _first_named.keys()
    _first_named.update(dict.fromkeys(new, time.time_ns()))
    if files := [each for each in new if each.kind == "file"]:
        threading.Thread(target=_stamp_first, args=[files], name="h3lean stamps", daemon=True).start()


def declared_inputs(schema: dict[str, Any]) -> dict[str, Any]:
    return {**schema.get("required", {}), **schema.get("optional", {})}


def options_of(spec: Any) -> set[str]:
    options = spec[1].get("options", ()) if str(spec[0]) == "COMBO" and len(spec) > 1 else spec[0]
    return set(map(str, options)) if isinstance(options, list | tuple) else set()


def _stamp_first(files: list[Reference]) -> None:
    for reference in files:
        with suppress(CheckpointError):
            _first_stamps.setdefault(reference, _stamps(reference))


def _stamps(reference: Reference) -> Stamps:
    if tidied(reference.name).startswith("//"):  # merely looking would log in to that host
        raise CheckpointError(f"{reference.name} is a network path")
    if reference.kind == "file":
        return {path: stamp(path) for path in _files(reference)}
    places = folder_paths.get_folder_paths(reference.name) if reference.kind == "models" else _guesses(reference.name)
    entries = (entry for place in map(Path, places) if stamp(place) for entry in _walk(place))
    stamps = {entry: stamp(entry) for entry in itertools.islice(entries, MOST_FILES + 1)}
    if len(stamps) > MOST_FILES:
        raise CheckpointError(f"the folder {reference.name} has more than {MOST_FILES} entries")
    return stamps


def _files(reference: Reference) -> list[Path]:
    """The one that ComfyUI's own node opens. For another pack's, every file that the name could mean."""
    name, node_class = reference.name, nodes.NODE_CLASS_MAPPINGS.get(reference.node_type)
    models = {}
    with suppress(ValueError):  # on Windows, for a path on another drive
        kinds = list(folder_paths.folder_names_and_paths)
        models = {kind: Path(path) for kind in kinds if (path := folder_paths.get_full_path(kind, name))}
    is_core = node_class is not None and environment.is_core(node_class)
    paths = [*models.values(), *([_annotated(name)] if is_core else _guesses(name))]
    paths = list(filter(is_file, dict.fromkeys(paths)))
    if is_core and len(paths) > 1:  # the widget's list tells which folder it is from
        offered = options_of(declared_inputs(node_class.INPUT_TYPES()).get(reference.widget, [None]))
        listed = {kind: set(folder_paths.get_filename_list(kind)) for kind in models}
        return [models[kind] for kind in models if name in listed[kind] and listed[kind] <= offered] or paths
    return paths


def _annotated(name: str, default_root: str | None = None) -> Path:
    name, root = folder_paths.annotated_filepath(name)
    return Path(os.path.normpath(Path(root or default_root or folder_paths.get_input_directory(), name)))


def _guesses(name: str) -> list[Path]:
    """A widget does not say which folder its node looks in, or whether it tidies the name first."""
    models = [folder for folders, _ in folder_paths.folder_names_and_paths.values() for folder in folders]
    roots = [folder_paths.get_input_directory(), folder_paths.get_output_directory(), folder_paths.base_path, *models]
    spellings = dict.fromkeys((name, tidied(name)))
    return list(dict.fromkeys(_annotated(spelling, root) for spelling in spellings for root in roots))


def _walk(place: Path) -> Iterator[Path]:
    yield place
    with suppress(OSError, ValueError):
        for path in sorted(place.iterdir()):
            yield from _walk(path)


def _file_identity(path: Path) -> Any:
    with openable(path).open("rb") as file:
        size = file.seek(0, 2)
        # Samples too, because Windows lets a copy of another file of the same size keep all its times.
        parts = [(0, size)] if size <= HASHED_WHOLE else [((size - SAMPLE) * i // 3, SAMPLE) for i in range(4)]
        digest = hashlib.sha256()
        for start, length in parts:
            file.seek(start)
            digest.update(file.read(length))
    return digest.hexdigest(), stamp(path) if size > HASHED_WHOLE else None
