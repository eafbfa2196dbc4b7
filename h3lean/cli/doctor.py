"""`h3lean doctor`: what this machine has and how to cure what it lacks, in a form that is safe to paste."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
import sys
from collections.abc import Iterator
from json import dumps
from pathlib import Path
from typing import Any

from ..units import GIB
from . import cards
from .installing import installed_versions, pip_command, standalone_command

SHARED_MEMORY = (
    "When the card is full, Windows lends it system RAM, which is many times slower and raises no error that h3lean "
    "could recover from. This setting cannot be read from here. In NVIDIA Control Panel, under Manage 3D settings, "
    "set CUDA - Sysmem Fallback Policy to Prefer No Sysmem Fallback."
)


def run(json: bool, comfyui: Path | None) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # hosts print as they load
        findings = _anonymous(_findings(comfyui))
    print(dumps(findings, indent=1) if json else "\n".join(_lines(findings)))


def _findings(comfyui: Path | None) -> dict[str, Any]:
    findings: dict[str, Any] = {
        "system": platform.platform(),
        "ram_gib": _ram_gib(),
        "driver": next((card.driver for card in cards.local()), None),
        "versions": {"python": platform.python_version(), **installed_versions()},
        "host": None,
        "cards": [],
        "block": {"skipped": "the kernels could not be loaded"},
    }
    try:
        from . import examination
    except (ImportError, OSError) as error:  # a torch whose libraries fail to load raises the latter
        cure = f"Run this with ComfyUI's own Python. Outside ComfyUI, run: {standalone_command()}"
        return findings | {"cures": [f"{error}. {cure}"]}
    try:
        findings |= examination.examine(comfyui)
    except RuntimeError as error:  # such as a full card, or one that this torch has no code for
        cure = "Close whatever else uses the card. If it is a new one, install a newer torch."
        return findings | {"cures": [f"{examination.cause(error)}. {cure}"]}
    return findings | {"cures": list(dict.fromkeys(cures(findings)))}


def cures(findings: dict[str, Any]) -> Iterator[str]:
    gpus, windows = [card for card in findings["cards"] if card["capability"]], "Windows" in findings["system"]
    if findings["driver"] and not gpus:
        yield "There is an NVIDIA card, but torch does not see it. Install a build of torch for CUDA 13 (cu130)."
    for card in gpus:
        if card["cuda"] and (int(card["cuda"].split(".")[0]) < 13 or not card["kitchen"]["compiled kernels"]):
            yield (
                "comfy-kitchen's CUDA kernels need a build of torch for CUDA 13 (cu130) or newer, and a driver from "
                "580 on. Without them, quantised weights are several times slower. Update the driver, then install "
                "that torch, or download the current Windows portable build."
            )
        elif not card["kitchen"]["sparse attention"]:
            yield (
                "Sparse attention needs comfy-kitchen 0.2.33 or newer, and 0.2.44 on RTX 20. Update ComfyUI, which "
                f"brings it, or run: {pip_command('--upgrade', 'comfy-kitchen')}"
            )
        if card["cuda"] and card["capability"] >= [8, 0] and card["self_tests"]["Triton"] != "passed":
            package = "triton-windows" if windows else "triton"
            needs = "Python's include and libs folders (portable builds lack them)" if windows else "a C compiler"
            yield (
                f"Without Triton, h3lean is slower and needs more memory. Triton needs {needs}, and its version "
                f"must go with torch's. For the newest torch, run: {pip_command('--upgrade', package)}"
            )
        if card["cuda"] and windows:
            yield SHARED_MEMORY


def _ram_gib() -> float | None:
    with contextlib.suppress(ImportError):
        import psutil

        return round(psutil.virtual_memory().total / GIB, 1)
    return None


def _anonymous(value: Any) -> Any:
    """Commands and other people's errors hold paths, and paths hold the user's name."""
    if isinstance(value, dict):
        return {key: _anonymous(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_anonymous, value))
    if isinstance(value, str):
        names = [Path(os.path.expanduser("~")).name]  # noqa: PTH111
        with contextlib.suppress(OSError, KeyError, ImportError):  # an account may have no name
            names.append(getpass.getuser())
        for name in filter(None, names):
            value = re.sub(rf"(?<=[\\/_]){re.escape(name)}(?![^\W_])", "USER", value, flags=re.IGNORECASE)
    return value


def _lines(findings: dict[str, Any]) -> Iterator[str]:
    ram = f"{findings['ram_gib']} GiB" if findings["ram_gib"] else "unknown"
    yield f"System: {findings['system']}; RAM {ram}; NVIDIA driver {findings['driver'] or 'not found'}"
    versions = [f"{name} {version or 'not installed'}" for name, version in findings["versions"].items()]
    yield f"Versions: {', '.join(filter(None, [*versions, findings['host']]))}"
    for card in findings["cards"]:
        yield f"\n{card['device']}: {card['name']}"
        yield from (f"  {key.capitalize()}: {card[key]}" for key in ("backend", "attention"))
        yield "  comfy-kitchen: " + ", ".join(f"{key} {'on' if on else 'off'}" for key, on in card["kitchen"].items())
        yield from (f"  Self-test, {name}: {result}" for name, result in card["self_tests"].items())
    block = findings["block"]
    if "skipped" in block:
        yield f"\nNo block was timed: {block['skipped']}"
    else:
        yield f"\nA step of one full-width INT8 block at {block['tokens']:,} tokens, with its error against float32:"
        yield from (f"  {name:<8}{_measured(row)}" for name, row in block["modes"].items())
    yield "\nTo cure:" if findings["cures"] else "\nNothing to cure."
    yield from (f"- {cure}" for cure in findings["cures"])


def _measured(row: dict[str, Any]) -> str:
    if "failed" in row:
        return f"failed: {row['failed']}"
    errors = "".join(f", {name} {row[key]:.2%}" for name in ("video", "audio") if (key := f"{name}_error") in row)
    return f"{row['seconds'] * 1000:.1f} ms, {row['peak_bytes'] / GIB:.2f} GiB{errors}"
