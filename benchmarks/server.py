"""The full-size model in a real ComfyUI server, on a card that this process partly fills.

    python -m benchmarks.server COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json

It writes 22 GB of random weights to SCRATCH_FOLDER, unless they are there already.
"""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import Any

from h3lean.geometry import Clip

from .comfy_server import Server, lean, lora, serve
from .full_size import write_models
from .record import Card, Results

LEAN, INT8, LORA = lean(), lean(attention="int8"), lora("full")
SPARSE = [*INT8, ("H3LeanSparse", {"method": "sol", "density": 0.15, "steps": "middle", "min_tokens": 12288})]
DEFAULT = Clip(864, 480, 124)


def cancel(server: Server) -> dict[str, Any]:
    prompt = server.submit("full", LEAN, Clip(1344, 768, 124), 20)
    time.sleep(2.5)
    start = time.perf_counter()
    server.request("/interrupt", {})
    return {**server.wait(prompt), "seconds_to_stop": round(time.perf_counter() - start, 2)}


def main(comfyui: Path, base: Path, output: Path) -> None:
    write_models(base, "diffusion_models/full", "diffusion_models/few", "loras/full")
    results, card = Results(output), Card()

    def record(name: str, result: dict[str, Any]) -> None:
        result.pop("sample", None)
        plans = [line for line in server.log.read_text(encoding="utf-8").splitlines() if "h3lean: " in line]
        results[name] = {**result, "log": [line.partition("h3lean: ")[2] for line in plans[len(logged) :]]}
        logged[:] = plans

    card.leave(6)
    logged: list[str] = []
    with serve(comfyui, base) as server:
        # Even stock ComfyUI gives slightly different bits in the first prompt after loading a model.
        start = time.perf_counter()
        first = server.sample("full", LEAN, Clip(256, 256, 22), 1)
        record("6 GiB, first prompt", {**first, "seconds_with_loading": round(time.perf_counter() - start, 1)})
        record("6 GiB, default clip", server.sample("full", LEAN, DEFAULT, 2))
        record("6 GiB, default clip, out of memory once", server.sample("full", LEAN, DEFAULT, 2, out_of_memory_at=2))
        record("6 GiB, 1344x768x362", server.sample("full", LEAN, Clip(1344, 768, 362), 1))
        record("6 GiB, 1920x1088x362", server.sample("full", LEAN, Clip(1920, 1088, 362), 1))
        record("6 GiB, default clip, LoRA", server.sample("full", LORA + LEAN, DEFAULT, 2))
        card.leave(8)
        record("8 GiB, 1920x1088x362, 3 blocks", server.sample("few", LEAN, Clip(1920, 1088, 362), 1))
        card.leave(None)
        record("80 GB, default clip, LoRA", server.sample("full", LEAN + LORA, DEFAULT, 2))
        record("80 GB, default clip, stock", server.sample("full", [], DEFAULT, 2))
        record("80 GB, cancelled", cancel(server))
        record("80 GB, default clip", server.sample("full", LEAN, DEFAULT, 2))
        record("80 GB, default clip, int8 and sparse", server.sample("full", SPARSE, DEFAULT, 4))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
