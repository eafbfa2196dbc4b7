"""Real failed allocations in twenty places of one server: in first and later steps, decodes and encodes.

python -m benchmarks.failures COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json [SERVER_FLAG ...]
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

from h3lean.geometry import Clip

from .comfy_server import Graph, Server, lean, serve
from .full_size import write_models
from .record import Results

CLIP, STEPS = Clip(864, 480, 39), 3
PLACES_IN_A_STEP, PLACES_IN_THE_VAE = 6, 4


def fail_everywhere(server: Server, results: dict[str, Any], clip: Clip = CLIP) -> None:
    def sampled(kernels: str, step: int = 0, allocation: int = 0) -> str:
        patches = [*lean(kernels=kernels), ("ProbeFailingModel", {"step": step, "allocation": allocation})]
        result = server.sample("few", patches, clip, STEPS)
        return result.get("sha256") or result["failed"]

    def logged(pattern: str) -> list[str]:
        return re.findall(pattern, server.log.read_text(encoding="utf-8"))

    sampled("auto")
    for kernels, step in (("auto", 1), ("kitchen", 2)):
        expected, allocations = sampled(kernels), int(logged(r"probe: (\d+) allocations")[-1])
        places = [allocations * (2 * place + 1) // (2 * PLACES_IN_A_STEP) for place in range(PLACES_IN_A_STEP)]
        results[f"step {step}, kernels={kernels}"] = [sampled(kernels, step, place) == expected for place in places]
    graph = Graph()
    vae = graph.add("H3LeanVAE", vae=graph.add("ProbeVAELoader", vae_name="int8.safetensors"), device="default")
    graph.add("ProbeFailingVAE", "vae", vae=vae, places=PLACES_IN_THE_VAE)
    results["VAE"] = (outputs := server.run(graph)).get("vae", outputs)
    results["failed in"] = logged(r"probe: failing in (\S+)")
    results["recoveries"] = len(logged("h3lean: .*out of memory"))


if __name__ == "__main__":
    comfyui, scratch, output = (Path(argument).resolve() for argument in sys.argv[1:4])
    write_models(scratch, "diffusion_models/few", "vae/int8")
    with serve(comfyui, scratch, *sys.argv[4:]) as running:
        fail_everywhere(running, Results(output))
