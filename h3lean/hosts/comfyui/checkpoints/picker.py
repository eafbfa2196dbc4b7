"""The list of saved latents that web/latent_picker.js offers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import folder_paths

from ....files import stamp
from ....store import glance, listing
from .latents import output_folder

MOST = 1000


def saved_latents() -> dict[str, Any]:
    """The newest first, under names that H3 Lean Load Latent takes."""
    roots = {output_folder(): "", Path(folder_paths.get_input_directory()): " [input]"}
    files = [
        (found[1], path.relative_to(root).as_posix() + label, path)
        for root, label in roots.items()
        for path in listing.latent_files(root)
        if (found := stamp(path))
    ]
    latents = [
        {"name": name, "contents": ", ".join(contents), "saved": nanoseconds // 10**6}
        for nanoseconds, name, path in sorted(files, reverse=True)[:MOST]
        if (contents := glance.contents(path))
    ]
    return {"latents": latents, "older": max(len(files) - MOST, 0)}
