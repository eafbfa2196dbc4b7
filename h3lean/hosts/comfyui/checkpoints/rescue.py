"""Keeping a finished sample when its decode or its save fails."""

from __future__ import annotations

import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy.model_management import is_oom
from torch import Tensor

from ....errors import CheckpointError, H3LeanError
from ....store import latent as store
from ....store import names
from . import latents

FOLDER, OTHER_FOLDER = "latents/rescued", "rescued"


@contextmanager
def rescued(video: Tensor, audio: Tensor | None = None) -> Iterator[None]:
    """An error that leaves the body saves the latent first, and says how to load it. A cancel does not.

    `video` may be either stream alone, as a stock decode node hands it to a VAE.
    """
    try:
        yield
    except Exception as error:
        if hasattr(error, "h3lean_rescued"):
            raise
        kind = type(error) if isinstance(error, H3LeanError) else H3LeanError
        cause = str(error) if isinstance(error, H3LeanError) else f"{type(error).__name__}: {error}"
        outcomes = [_save(each, cause) for each in _latents_with([video] if audio is None else [video, audio])]
        explained: Any = (torch.OutOfMemoryError if is_oom(error) else kind)("\n\n".join([cause, *outcomes]))
        explained.h3lean_rescued = True
        raise explained from error


def _latents_with(given: list[Tensor]) -> list[dict[str, Any]]:
    """The LATENTs that hold these very tensors, for their other stream and their masks: one for each such stream.

    ComfyUI keeps a node's inputs alive while it runs, but gives a VAE no way to ask for them.
    """
    found: dict[tuple[int, ...], dict[str, Any]] = {}
    for value in sorted((each for each in gc.get_objects() if type(each) is dict and "samples" in each), key=len):
        with suppress(CheckpointError):
            pair = tuple(map(id, latents.streams(value["samples"])))
            if set(map(id, given)) <= set(pair):
                found.setdefault(pair, value)
    whole = [value for pair, value in found.items() if id(None) not in pair]
    return whole or list(found.values()) or [{"samples": given}]


def _save(samples: dict[str, Any], cause: str) -> str:
    try:
        latent = _sound_part(latents.from_host(samples))
        # Named by content, so that trying again and again leaves one file.
        name = f"{latent.clip if latent.has_picture else 'sound'}_{latent.digest()}"
        path, advice = _save_somewhere(latents.with_origin(latent, rescued_from=cause[:500]), name)
    except Exception as error:
        return f"The latent could not be saved either: {error}"
    if not latent.has_picture:
        return f"The audio latent, without its video, is saved in {path}\n{advice}"
    return (
        f"The {'latent' if latent.audio is not None else 'video latent, without its audio,'} is saved in {path}\n"
        f"{advice} The command `h3lean decode` finishes it without ComfyUI."
    )


def _sound_part(latent: store.Latent) -> store.Latent:
    """As much of it as a file may hold."""
    bare = replace(latent, video_mask=None, audio_mask=None, extras={})
    parts = [latent, bare, replace(bare, audio=None)]
    if latent.audio is not None:
        parts.append(store.Latent.of_sound(latent.audio))
    for part in parts:
        with suppress(CheckpointError):
            store.check(part)
            return part
    return latent  # whose save says what is wrong


def _save_somewhere(latent: store.Latent, name: str) -> tuple[Path, str]:
    """The folder that is tried first may be the very one that failed."""
    load = "H3 Lean Load Latent: filename_prefix {}, segment_index 1, expected_frames 0."
    output, inputs = latents.output_folder(), Path(folder_paths.get_input_directory())
    for root, folder, label in ((output, FOLDER, ""), (output, OTHER_FOLDER, ""), (inputs, OTHER_FOLDER, " [input]")):
        with suppress(CheckpointError):
            path = store.save(names.path_of(root, f"{folder}/{name}", 1), latent)
            return path, "Load it with " + load.format(f"{folder}/{name}{label}")
    store.check(latent)
    # Not ComfyUI's temporary folder, which a restart empties.
    path = store.save(names.path_of(Path(tempfile.mkdtemp(prefix="h3lean-rescued-")), name, 1), latent)
    return path, "That is a temporary folder. Move the file into the output folder, for " + load.format(name)
