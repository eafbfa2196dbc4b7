"""ComfyUI's LATENT, saved under its output folder."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import folder_paths
from comfy.nested_tensor import NestedTensor
from comfyui_version import __version__

from ....errors import CheckpointError
from ....store import latent as store
from ....store import names, tree


def output_folder() -> Path:
    return Path(folder_paths.get_output_directory())


def from_host(samples: dict[str, Any]) -> store.Latent:
    extras = {}
    for name in samples.keys() - {"samples", "noise_mask"}:
        try:
            tree.pack(samples[name], {})
            extras[name] = samples[name]
        except CheckpointError as error:
            logging.getLogger("h3lean").warning("h3lean: the latent's `%s` is not saved: %s.", name, error)
    streams = *_pair(samples["samples"]), *_pair(samples.get("noise_mask"))
    return store.Latent(*streams, extras=extras, origin={"comfyui": __version__})


def to_host(latent: store.Latent) -> dict[str, Any]:
    samples = {**latent.extras, "samples": _nested(latent.video, latent.audio)}
    if latent.video_mask is not None:
        samples["noise_mask"] = _nested(latent.video_mask, latent.audio_mask)
    return samples


def save(path: Path, latent: store.Latent, **origin: Any) -> None:
    store.save(path, replace(latent, origin={**latent.origin, **origin}))


def load(prefix: str, segment: int, expected_frames: int) -> dict[str, Any]:
    return to_host(store.load(names.find(output_folder(), prefix, segment), segment, expected_frames, NestedTensor))


def _pair(value: Any) -> tuple[Any, Any]:
    streams = value.unbind() if isinstance(value, NestedTensor) else value
    if not isinstance(streams, list | tuple):
        return value, None
    if len(streams) not in (1, 2):
        raise CheckpointError(f"This latent has {len(streams)} streams, where H3 has video and audio.")
    return streams[0], streams[1] if len(streams) == 2 else None


def _nested(video: Any, audio: Any) -> Any:
    return video if audio is None else NestedTensor([video, audio])
