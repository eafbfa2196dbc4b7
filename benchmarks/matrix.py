"""Stock against the default settings in a real ComfyUI server, on sizes, weights and cards that nobody tuned to.

    python -m benchmarks.matrix COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json [PART OF A CELL'S NAME ...]

Each cell changes one thing from the default clip on resident INT8 weights.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from h3lean.geometry import Clip
from h3lean.units import GIB

from .comfy_server import BYPASS, Graph, Patch, Server, lean, lora, serve
from .full_size import write_models
from .record import Card, Results

PATHS = {"stock": [], "lean": lean(), "kitchen": lean(kernels="kitchen")}
DEFAULT = Clip(864, 480, 124)


@dataclass(frozen=True)
class Cell:
    clip: Clip = DEFAULT
    model: str = "few"  # 3 blocks; `full` has 50
    scene: str = "text"
    patches: list[Patch] = field(default_factory=list)
    card_gib: int | None = None
    steps: int = 3  # the first is not counted


CELLS = {
    "default": Cell(),
    "640x640x124": Cell(Clip(640, 640, 124)),
    "portrait": Cell(Clip(768, 1344, 124), steps=2),
    "odd token count": Cell(Clip(672, 416, 73)),
    "64 text segments": Cell(scene="segments"),
    "nine reference images": Cell(scene="images"),
    "reference video with audio": Cell(scene="video"),
    "1080p": Cell(Clip(1920, 1088, 124), steps=2),
    "merged LoRA": Cell(patches=lora("few")),
    "bypass LoRA": Cell(patches=lora("few", BYPASS)),
    "bf16": Cell(model="bf16"),
    "bf16, bypass LoRA": Cell(model="bf16", patches=lora("few", BYPASS)),
    "fp8": Cell(model="fp8"),
    "fp8, merged LoRA": Cell(model="fp8", patches=lora("few")),
    "still image": Cell(Clip(1344, 768, 1), "full", steps=8),
    "5 frames": Cell(Clip(512, 320, 5), "full", steps=8),
    **{f"streamed in {gib} GiB": Cell(model="full", card_gib=gib, steps=2) for gib in (16, 12, 8)},
    "streamed in 8 GiB, merged LoRA": Cell(model="full", patches=lora("full"), card_gib=8, steps=2),
    "streamed in 8 GiB, bypass LoRA": Cell(model="full", patches=lora("full", BYPASS), card_gib=8, steps=2),
    **{f"streamed in 8 GiB, {kind}": Cell(model=f"long {kind}", card_gib=8, steps=2) for kind in ("bf16", "fp8")},
}


def measure(server: Server, cell: Cell, path: list[Patch]) -> dict[str, Any]:
    graph = Graph()
    latent = graph.empty(cell.clip) if cell.clip.frames > 1 else graph.add("ProbeStill", samples=graph.empty(cell.clip))
    graph.add(
        "ProbeResult", samples=graph.sample(cell.model, cell.patches + path, latent, cell.steps, scene=cell.scene)
    )
    result = server.wait(server.queue(graph))
    if "failed" in result:
        return result
    first, *steps = result["steps"]
    return {
        "seconds": min(step["seconds"] for step in steps),
        "first_step_seconds": first["seconds"],
        "peak_gib": round(max(step["peak_bytes"] for step in steps) / GIB, 3),
    }


def main(comfyui: Path, base: Path, output: Path, wanted: list[str]) -> None:
    cells = {name: cell for name, cell in CELLS.items() if any(part in name for part in wanted or [""])}
    write_models(base, "loras", *(f"diffusion_models/{cell.model}" for cell in cells.values()))
    results, card = Results(output), Card()
    with serve(comfyui, base) as server:
        for name, cell in cells.items():
            if cell.card_gib:
                server.unload()
                card.leave(cell.card_gib)
            results[name] = {path: measure(server, cell, patches) for path, patches in PATHS.items()}


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:4]), sys.argv[4:])
