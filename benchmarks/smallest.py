"""The least GPU memory that the whole server samples in, and a 15-second clip from prompt to MP4 in 4 GiB.

The server runs with `--reserve-vram 0`, and its CUDA context comes out of the memory named.
"""

from __future__ import annotations

from typing import Any

from h3lean.geometry import Clip

from . import jobs
from .comfy_server import Server, lean
from .record import Card

FLAGS = "--reserve-vram", "0"
RTX = {"kernels": "kitchen", "attention": "int8"}

# The sizes of H3-Optimizations' published peaks, and the MiB to try: the first two, and more until one fits.
LADDERS = {Clip(1344, 768, 124): (2150, 2300, 2549), Clip(1344, 768, 243): (3000, 3100, 3733)}
LONGEST = Clip(1344, 768, 362)


def measure(server: Server, card: Card, results: dict[str, Any], model: str = "full") -> None:
    def step(clip: Clip, memory: str) -> dict[str, Any]:
        with server.logging() as log:
            result = server.sample(model, lean(**RTX, memory=memory), clip, 1)
        if "failed" in result:
            return result
        row = {"seconds": result["steps"][0]["seconds"], "sha256": result["sha256"]}
        return row | {"out_of_memory": log.count("out of memory"), "plan": log.found("Plan: (.*)")}

    for clip, ladder in LADDERS.items():
        for mib in ladder:
            card.leave(mib / 1024)
            if not results.keys() - {"card"}:
                results["loading"] = step(Clip(256, 256, 22), "lowest")
            results[f"{clip}, {mib} MiB"] = row = step(clip, "lowest")
            if not (row.get("failed") or row["out_of_memory"]) and mib >= ladder[1]:
                break
    card.leave(4)
    with server.logging() as log:
        row = jobs.stages(server, jobs.job(LONGEST, 1, "lean", [], model=model))
    results[f"{LONGEST}, 4 GiB, prompt to MP4"] = row | {"out_of_memory": log.count("out of memory")}
    card.leave(None)
    step(Clip(256, 256, 22), "auto")  # which brings the weights onto the card
    for clip in LADDERS:
        results[f"{clip}, memory to spare"] = step(clip, "auto")
