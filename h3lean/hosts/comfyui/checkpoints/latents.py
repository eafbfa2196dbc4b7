"""ComfyUI's LATENT, saved under its output folder."""

from __future__ import annotations

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import folder_paths
from comfy.cli_args import args
from comfy.nested_tensor import NestedTensor
from comfy_execution.utils import get_executing_context
from comfyui_version import __version__

from ....errors import CheckpointError
from ....store import container, names, tree
from ....store import latent as store
from .graph import ancestry, running_graph


def output_folder() -> Path:
    return Path(folder_paths.get_output_directory())


def streams(samples: Any) -> tuple[Any, Any]:
    """The video, and the audio or None, of a LATENT's `samples`: nested, a list as other packs make, or one tensor."""
    parts = samples.unbind() if isinstance(samples, NestedTensor) else samples
    if not isinstance(parts, list | tuple):
        return samples, None
    if len(parts) not in (1, 2):
        raise CheckpointError(f"This latent has {len(parts)} streams, where H3 has video and audio.")
    return parts[0], parts[1] if len(parts) == 2 else None


def from_host(samples: dict[str, Any]) -> store.Latent:
    extras = {}
    for name in samples.keys() - {"samples", "noise_mask"}:
        try:
            tree.pack(samples[name], {})
            extras[name] = samples[name]
        except CheckpointError as error:
            logging.getLogger("h3lean").warning("h3lean: the latent's `%s` is not saved: %s.", name, error)
    video, audio = streams(samples["samples"])
    if audio is None and store.is_sound(video):
        latent = store.Latent.of_sound(video)
        extras.update({name: samples[name] for name in samples.keys() & {"noise_mask"}})
    else:
        latent = store.Latent(video, audio, *streams(samples.get("noise_mask")))
    return replace(latent, extras=extras, origin={"comfyui": __version__})


def to_host(latent: store.Latent) -> dict[str, Any]:
    samples = {**latent.extras, "samples": _nested(latent.video, latent.audio) if latent.has_picture else latent.audio}
    if latent.video_mask is not None:
        samples["noise_mask"] = _nested(latent.video_mask, latent.audio_mask)
    return samples


def with_origin(latent: store.Latent, **facts: Any) -> store.Latent:
    """With the graph above the running node too, unless it is too long or the user keeps graphs out of files."""
    if (running := get_executing_context()) and not args.disable_metadata:
        text = json.dumps(ancestry(running_graph(), running.node_id), default=str)
        if len(text) < container.RECORD_LIMIT // 2:
            facts["graph"] = json.loads(text)
    return replace(latent, origin={**latent.origin, **facts})


def place_of(name: str) -> tuple[Path, str]:
    """The folder that a prefix, name or path is in, and the rest. Only the output and input folders are open."""
    output, inputs = output_folder(), Path(folder_paths.get_input_directory())
    text = names.tidied(name)
    for root, label in ((output, "output"), (inputs, "input")):
        if text.endswith(f" [{label}]") or names.within(root, text):
            return root, text.removesuffix(f" [{label}]")
        if text.startswith(f"{label}/") and not (output / label).exists():  # as seen from ComfyUI's folder
            return root, text.removeprefix(f"{label}/")
    return output, name


def name_of(path: Path) -> str:
    """As H3 Lean Load Latent takes it."""
    return path.relative_to(output_folder()).as_posix() if path.is_relative_to(output_folder()) else str(path)


def read(name: str, segment: int, expected_frames: int) -> tuple[Path, store.Latent]:
    """A file that is named in full may hold any segment."""
    root, name = place_of(name)
    path = names.find(root, name, segment)
    segment = 0 if path == names.named_file(root, name) else segment
    return path, store.load(path, segment, expected_frames, NestedTensor, needs_picture=False)


def _nested(video: Any, audio: Any) -> Any:
    return video if audio is None else NestedTensor([video, audio])
