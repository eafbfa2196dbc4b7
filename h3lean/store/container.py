"""A safetensors file with a JSON record and a checksum: written whole, and read with suspicion."""

from __future__ import annotations

import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import CheckpointError
from ..files import is_file, openable, stamp, written_whole
from . import kinds

VERSION = 1
RECORD, CHECKSUM = "h3lean", "h3lean_checksum"
HEADER_LIMIT = 4 << 20
RECORD_LIMIT = HEADER_LIMIT // 4  # quoting it in the header can double it
MOST_ATTEMPTS = 20  # some network disks give a file a new number each time

Choice = Callable[[list[str]], Iterable[str]]  # from a file's tensors to those that are wanted; it may refuse the file


class Contents(NamedTuple):
    tensors: dict[str, Tensor]  # in RAM
    record: dict[str, Any] | None  # if we wrote the file
    metadata: dict[str, str]


def write(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any], keep_as: Path | None = None) -> None:
    stored = _separate(tensors)
    try:
        text = json.dumps({"version": VERSION, **record})
        if len(text) > RECORD_LIMIT:
            raise ValueError(f"its description is longer than {RECORD_LIMIT:,} characters")
        with written_whole(path, keep_as) as temporary:
            save_file(stored, temporary, {RECORD: text, CHECKSUM: _checksum(stored, text)})
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} was not saved: {error}") from error


def read(path: Path, choose: Choice = list) -> Contents:
    for attempt in itertools.count(1):
        before, last = _identity(path), attempt == MOST_ATTEMPTS
        try:
            contents = _read(openable(path), choose)
            if contents.record or last or _identity(path) == before:  # a record comes with a checksum
                break
        except (CheckpointError, SafetensorError, OSError, RuntimeError, ValueError, TypeError) as error:
            if last or _identity(path) == before:  # otherwise a writer replaced it between the header and the data
                cause = error.strerror if isinstance(error, OSError) and error.strerror else error
                kind = "" if isinstance(error, CheckpointError | OSError) else "it is truncated or damaged: "
                raise CheckpointError(f"{path} cannot be loaded: {kind}{cause}.") from error
    return contents


def _identity(path: Path) -> object:
    """Two saves within one tick of the disk's clock differ only in their file numbers.

    `stamp` leaves those out, because it goes into keys that must outlast a remount.
    """
    with suppress(OSError, ValueError):
        return stamp(path), openable(path).stat().st_ino
    return None


def _read(path: Path, choose: Choice) -> Contents:
    _check_start(path)
    with safe_open(path, "pt") as file:
        names, metadata = file.keys(), file.metadata() or {}
        text = metadata.get(RECORD)
        record = None if text is None else _parse(text)
        tensors = {name: file.get_tensor(name).clone() for name in choose(names)}  # copies release the file
    if (text is not None or CHECKSUM in metadata) and metadata.get(CHECKSUM) != _checksum(tensors, text or ""):
        raise CheckpointError("it is damaged: the checksum does not match")
    return Contents(tensors, record, metadata)


def _check_start(path: Path) -> None:
    if not is_file(path):
        raise CheckpointError("it is a folder" if path.is_dir() else "there is no such file")
    with path.open("rb") as file:
        start = file.read(kinds.START_BYTES)
    if len(start) < 9:
        raise CheckpointError("it is empty or truncated")
    if start[8:9] != b"{" or start[7]:  # no header is that long
        raise CheckpointError(kinds.by_start(start))
    if (length := int.from_bytes(start[:8], "little")) > HEADER_LIMIT:
        raise CheckpointError(f"its header claims {length:,} bytes, and the limit is {HEADER_LIMIT:,}")


def _parse(text: str) -> dict[str, Any]:
    record = json.loads(text)
    if not isinstance(record, dict):
        raise ValueError("its record is not a JSON object")
    if record.get("version") != VERSION:
        raise CheckpointError(unknown_version(record.get("version")))
    return record


def unknown_version(version: object) -> str:
    return f"it has format version {version!s:.20}, and this h3lean reads version {VERSION}. Update h3lean"


def _separate(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes contiguous tensors that share no memory."""
    result: dict[str, Tensor] = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        result[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return result


def _checksum(tensors: Mapping[str, Tensor], record: str) -> str:
    value = zlib.crc32(record.encode())
    for piece in pieces(tensors):
        value = zlib.crc32(piece, value)
    return f"crc32:{value:08x}"


def pieces(tensors: Mapping[str, Tensor]) -> Iterator[bytes | memoryview]:
    """All that the tensors are, for a hash."""
    for name, tensor in sorted(tensors.items()):
        yield f"{name} {str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}".encode()
        if tensor.numel():
            yield tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    extremes = (tensor if tensor.dtype.itemsize > 1 else tensor.float()).aminmax()  # NaN spreads to both
    return bool(torch.stack(list(extremes)).isfinite().all())
