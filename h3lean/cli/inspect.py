"""`h3lean inspect`: check a saved latent and say what it holds."""

from __future__ import annotations

from json import dumps
from pathlib import Path
from typing import Any

from ..geometry import FPS
from ..store import container, latent


def run(file: Path, json: bool) -> None:
    saved = latent.load(file)
    facts: dict[str, Any] = {
        "file": str(file),
        "version": container.VERSION,
        "checksum": "matches" if saved.verified else "none",
        "segment": saved.segment,
        **vars(saved.clip),
        "label": saved.label,
        "seconds": round(saved.clip.frames / FPS, 2),
        "tensors": {
            name: {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}
            for name, tensor in saved.tensors.items()
        },
        "origin": saved.origin,
    }
    if json:
        print(dumps(facts, indent=1))
        return
    facts.update({name: f"{each['dtype']} {each['shape']}" for name, each in facts.pop("tensors").items()})
    facts.update({f"origin {name}": value for name, value in facts.pop("origin").items()})
    if "origin graph" in facts:
        facts["origin graph"] = "shown with --json"
    for name, value in facts.items():
        line = f"{name:<20} {value}"
        print("".join(each if each.isprintable() else " " for each in line))  # a file must not steer the terminal
