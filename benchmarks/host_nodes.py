"""Steps of four blocks in the real server, with ComfyUI's own attention nodes alone and with H3 Lean Model.

    python -m benchmarks.host_nodes COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json [PATTERN]

The first step warms up, the next three are timed, and during the fifth the driver's count of memory is watched.
"""

from __future__ import annotations

import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from h3lean.geometry import Clip
from h3lean.units import GIB

from .comfy_server import Patch, Server, lean, serve
from .full_size import write_models
from .record import Results

SHORT, LONG = Clip(1344, 768, 124), Clip(1344, 768, 362)
BACKEND: list[Patch] = [("ModelAttentionBackend", {"attention": "comfy kitchen attention"})]
OURS = {
    "lean": {},
    "lowest": {"memory": "lowest"},
    "kitchen": {"kernels": "kitchen"},
    "kitchen lowest": {"kernels": "kitchen", "memory": "lowest"},
}


def sparse_node(method: str, percent: int = 0) -> list[Patch]:
    amount = {"selection.keep_percent": percent} if percent else {"selection.tau": 1.3}
    window = {"start_percent": 0.0, "end_percent": 1.0, "dense_blocks": "", "min_tokens": 12288}
    usual = {"extra_tokens": 256, "sink_conditioning": "exact_kv_and_rows", "verbose": False}
    return [*BACKEND, ("BlockSparseAttention", {"selection": method, **amount, **window, **usual})]


def cases() -> Iterator[tuple[str, str, list[Patch], Clip]]:
    hosts = {
        "default": ("four", []),
        "backend": ("four", BACKEND),
        "vsa 10%": ("four gated", sparse_node("vsa", 10)),
        "vsa 20%": ("four gated", sparse_node("vsa", 20)),
        "sla 15%": ("four", sparse_node("sla", 15)),
        "sol-attn": ("four", sparse_node("sol-attn")),
    }
    for name, (model, patches) in hosts.items():
        for clip in (SHORT, LONG):
            yield f"{name}, {clip}, stock", model, patches, clip
            for mode, widgets in OURS.items():
                yield f"{name}, {clip}, {mode}", model, patches + lean(**widgets), clip


def measure(server: Server, model: str, patches: list[Patch], clip: Clip, others_bytes: int) -> dict[str, Any]:
    start = server.log.stat().st_size
    result = server.sample(model, [*patches, ("ProbeDriver", {})], clip, 5)
    if "failed" in result:
        return result
    log = server.log.read_bytes()[start:].decode()
    row = {"seconds": statistics.median(step["seconds"] for step in result["steps"][1:-1])}
    for whole, step in re.findall(r"probe: driver (\d+) (\d+)", log):
        row |= {"process_gib": round((int(whole) - others_bytes) / GIB, 3), "driver_gib": round(int(step) / GIB, 3)}
    for planned in re.findall(r"Activations: (\S+) GiB", log):
        row |= {"planned_gib": float(planned), "torch_gib": round(result["steps"][-2]["peak_bytes"] / GIB, 3)}
        row["plan"] = re.findall("Plan: ([^;]*; [^;\n]*)", log)[0]
    return row


if __name__ == "__main__":
    comfyui, scratch, output = (Path(argument).resolve() for argument in sys.argv[1:4])
    write_models(scratch, "diffusion_models/four")
    results, (free, total) = Results(output), torch.cuda.mem_get_info()
    with serve(comfyui, scratch) as running:
        for name, *case in cases():
            if re.search("".join(sys.argv[4:]), name):
                results[name] = measure(running, *case, total - free)
