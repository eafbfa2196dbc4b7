"""`h3lean bench`: whole steps of a full-width model with random weights, stock and lean in one run."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..bench import synthetic
from ..bench.measure import StepMeter, native_dtype, print_table
from ..bench.modes import Mode, chosen
from ..bench.subjects import find_host, measure_mode
from ..compare import relative_error
from ..errors import H3LeanError, UnsupportedError
from ..geometry import Clip
from ..parallel import cards
from ..settings import Settings
from ..units import GIB
from .installing import installed_versions


def run(
    comfyui: Path | None,
    clips: Sequence[Clip],
    modes: Sequence[str],
    blocks: int,
    steps: int,
    weights: str,
    error: bool,
    json: Path | None,
    devices: str,
) -> None:
    if not torch.cuda.is_available():
        raise UnsupportedError("bench needs a GPU, and torch sees none. `h3lean demo` runs anywhere.")
    if json and not json.parent.is_dir():
        raise UnsupportedError(f"Cannot write {json}: the folder {json.parent} does not exist.")
    subject_class, host = find_host(comfyui)
    device, devices = torch.device("cuda", torch.cuda.current_device()), Settings(devices=devices).devices
    cards.require(devices, device)
    ways = chosen(modes, devices)
    versions = {name: version for name, version in installed_versions().items() if version}
    setup = {"card": torch.cuda.get_device_name(), "host": host, **versions, "weights": weights, "blocks": blocks}
    print(", ".join(f"{name} {value}" for name, value in setup.items()), flush=True)

    tensors = synthetic.checkpoint(synthetic.Recipe(blocks=blocks, weights=weights), device)
    reference = subject_class(synthetic.in_float32(tensors), torch.float32) if error else None
    subject = subject_class(tensors, native_dtype(device))
    del tensors
    results: list[dict[str, Any]] = []
    for clip in clips:
        expected = reference and reference.sample(clip, steps, None, "default", StepMeter(device))
        rows: dict[str, dict[str, Any]] = {}
        latents = {}
        for name, mode in ways.items():
            rows[name], latents[name] = measure_mode(subject, device, clip, mode, blocks, steps, expected)
            if name.endswith("-multi") and latents[name] and latents[mode.baseline]:
                rows[name]["difference"] = max(map(relative_error, latents[name], latents[mode.baseline]))
        _show(clip, ways, rows)
        results.append({"clip": str(clip), "tokens": _tokens(clip), "modes": rows})
    if json:
        _write(json, {**setup, "steps": steps, "results": results})
    if weights == "int8" and any(row.get("difference") for each in results for row in each["modes"].values()):
        raise H3LeanError("Several cards gave another result than one. Only cards of different kinds may do that.")


def _tokens(clip: Clip) -> int:
    return clip.tokens + synthetic.TEXT_TOKENS


def _show(clip: Clip, modes: dict[str, Mode], rows: dict[str, dict[str, Any]]) -> None:
    errors = [key for key in ("video_error", "audio_error") if any(key in row for row in rows.values())]
    table = [["mode", "s a step", "speed", "peak GiB", "KiB a token", *(key.replace("_", " ") for key in errors)]]
    for name, row in rows.items():
        if "failed" not in row:
            baseline = next((each for each in (modes[name].baseline, "stock") if "seconds" in rows.get(each, {})), name)
            table.append(
                [
                    name,
                    f"{row['seconds']:.4f}",
                    "" if baseline == name else f"{rows[baseline]['seconds'] / row['seconds']:.2f}x {baseline}",
                    f"{row['peak_bytes'] / GIB:.2f}",
                    f"{row['peak_bytes'] / 1024 / _tokens(clip):.1f}",
                    *(f"{row[key]:.3%}" for key in errors),
                ]
            )
    print(f"\n{clip}, {_tokens(clip):,} tokens")
    print_table(table)
    for name, row in rows.items():
        if "failed" in row:
            print(f"{name}: {row['failed']}")
        elif "difference" in row:
            verdict = f"{row['difference']:.1e} away from" if row["difference"] else "bit-identical to"
            print(f"{name}: {verdict} one card; {row['plan']}")


def _write(path: Path, results: dict[str, Any]) -> None:
    path.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
