"""`H3LeanSaveVideo`: a decode's file in the output folder, with the workflow and with no second encode."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import folder_paths
from comfy.cli_args import args

from ....errors import UnsupportedError
from ....store import names, tokens
from ....vae.mp4 import copy_streams
from ..checkpoints.graph import running_graph
from ..checkpoints.saving import with_widgets
from .temporary import DecodedVideo


def save_video(video: Any, prefix: str, prompt: Any, extra_info: dict[str, Any] | None) -> tuple[str, str]:
    """Named as by Save Video. Returns the file's name and its subfolder."""
    if not isinstance(video, DecodedVideo):
        raise UnsupportedError(
            "H3 Lean Save Video takes its video straight from H3 Lean Decode Video or H3 Lean Decode Segments. "
            "Use Save Video for any other."
        )
    prefix = names.tidied(tokens.with_time(with_widgets(running_graph(), prefix)))
    source = video.get_stream_source()
    folder, stem, counter, subfolder, _ = folder_paths.get_save_image_path(
        prefix, folder_paths.get_output_directory(), *video.get_dimensions()
    )
    name = f"{stem}_{counter:05}_{Path(source).suffix}"
    metadata = {} if args.disable_metadata else {**(extra_info or {}), "prompt": prompt}
    copy_streams(source, Path(folder, name), {key: json.dumps(value) for key, value in metadata.items() if value})
    return name, subfolder
