"""Saving under a name that may be taken: the new sample gets the name, and the old one is kept."""

from __future__ import annotations

import glob
import secrets
import time
from pathlib import Path

from ..errors import CheckpointError
from ..files import is_file, openable
from . import latent as store
from .names import LONGEST_PART

FOLDER = "earlier"


def save(path: Path, latent: store.Latent) -> Path | None:
    """Returns where the sample that was displaced now is. None is ever kept twice."""
    if not is_file(path):
        store.save(path, latent)
        return None
    try:
        old = store.load(path, needs_picture=False)
    except CheckpointError:  # it may still be worth something to its owner
        digest = secrets.token_hex(6)
    else:
        if (digest := old.digest()) == latent.digest():
            if (old.segment, old.label) != (latent.segment, latent.written_label):
                store.save(path, latent)
            return None  # untouched, so that nothing which read it has to run again
    folder, stem = path.parent / FOLDER, path.stem.encode()[:LONGEST_PART].decode(errors="ignore")
    twin = next(openable(folder).glob(f"{glob.escape(stem)}_*_{digest}{path.suffix}"), None)
    saved = time.strftime("%Y%m%d-%H%M%S", time.localtime(openable(path).stat().st_mtime))
    kept = folder / (twin.name if twin else f"{stem}_{saved}_{digest}{path.suffix}")
    store.save(path, latent, keep_as=None if twin else kept)
    return kept
