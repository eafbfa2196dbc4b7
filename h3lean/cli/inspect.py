"""`h3lean inspect`: check saved latents and say what they hold."""

from __future__ import annotations

from collections.abc import Sequence
from json import dumps
from pathlib import Path
from typing import Any

from ..errors import CheckpointError
from ..geometry import FPS
from ..store import latent, listing, origin


def run(file: Path | Sequence[Path], json: bool) -> None:
    """Of files and folders. One that fails does not stop the others."""
    given = [file] if isinstance(file, Path) else list(file)
    reports, failures = [], []
    for place in given:
        paths = list(listing.latent_files(place)) if place.is_dir() else [place]
        if not paths:
            failures.append(f"{place} is a folder with no saved latent in it.")
        for path in paths:
            try:
                reports.append(_facts(path))
            except CheckpointError as error:
                failures.append(_printable(str(error)))
    if reports and json:
        print(dumps(reports if given[1:] or given[0].is_dir() else reports[0], indent=1))
    elif reports:
        print("\n\n".join(map(_as_text, reports)))
    if failures:
        raise CheckpointError("\n".join(failures))


def _facts(path: Path) -> dict[str, Any]:
    saved = latent.load(path, needs_picture=False)
    picture = {**vars(saved.clip), "label": saved.label, "seconds": round(saved.clip.frames / FPS, 2)}
    return {
        "file": str(path),
        "format": saved.format,
        **({"version": latent.VERSION, "segment": saved.segment} if saved.format in latent.NUMBERED else {}),
        "checksum": "matches" if saved.verified else "none",
        **(picture if saved.has_picture else {}),
        "prompts": origin.prompts(saved.origin),
        "seeds": origin.seeds(saved.origin),
        "tensors": {
            name: {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
            for name, tensor in saved.tensors.items()
        },
        "origin": saved.origin,
    }


def _as_text(facts: dict[str, Any]) -> str:
    rows = [(name, value) for name, value in facts.items() if not isinstance(value, list | dict)]
    rows += [(name, each) for name in ("prompt", "seed") for each in facts[f"{name}s"]]
    rows += [(name, f"{each['dtype']} {each['shape']}") for name, each in facts["tensors"].items()]
    rows += [
        (f"origin {name}", "shown with --json" if name == "graph" else value)
        for name, value in facts["origin"].items()
        if name not in ("prompt", "seed")
    ]
    return "\n".join(_printable(f"{name:<20} {value}") for name, value in rows)


def _printable(line: str) -> str:
    """A file must not steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in line)
