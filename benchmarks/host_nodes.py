"""Steps of four blocks in the real server, with ComfyUI's own attention nodes alone and with H3 Lean Model.

The first step warms up, the next two are timed, and during the fourth the driver's count of memory is watched.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

from h3lean.geometry import Clip
from h3lean.units import GIB

from .comfy_server import CUDNN, INT8_BACKEND, Patch, Server, lean, sparse_node
from .record import Card

SHORT, LONG = Clip(1344, 768, 124), Clip(1344, 768, 362)
OURS = {
    "lean": {},
    "lowest": {"memory": "lowest"},
    "kitchen": {"kernels": "kitchen"},
    "kitchen lowest": {"kernels": "kitchen", "memory": "lowest"},
}
HOSTS = {
    f"exact, {SHORT}": ("four", [], SHORT),
    f"int8, {SHORT}": ("four", INT8_BACKEND, SHORT),
    f"sla 15%, {SHORT}": ("four", sparse_node("sla", 15), SHORT),
    f"vsa 10%, {SHORT}": ("four gated", sparse_node("vsa", 10), SHORT),
    f"vsa 10%, {LONG}": ("four gated", sparse_node("vsa", 10), LONG),
}


def cases() -> Iterator[tuple[str, str, list[Patch], Clip]]:
    for name, (model, patches, clip) in HOSTS.items():
        for mode, widgets in OURS.items():
            yield f"{name}, {mode}", model, patches + lean(**widgets), clip
        if not patches:
            yield f"{name}, stock with cuDNN", model, CUDNN, clip
        yield f"{name}, stock", model, patches, clip


def steps(server: Server, model: str, patches: list[Patch], clip: Clip, others_bytes: int) -> dict[str, Any]:
    with server.logging() as log:
        result = server.sample(model, [*patches, ("ProbeDriver", {})], clip, 4)
    if "failed" in result:
        return result
    whole, step = map(int, log.found(r"probe: driver (\d+) (\d+)") or (0, 0))
    row = {"seconds": statistics.mean(each["seconds"] for each in result["steps"][1:-1])}
    row |= {"process_gib": round((whole - others_bytes) / GIB, 3), "driver_gib": round(step / GIB, 3)}
    if planned := log.found(r"Activations: (\S+) GiB"):
        row |= {"planned_gib": float(planned), "torch_gib": round(result["steps"][-2]["peak_bytes"] / GIB, 3)}
        row["plan"] = log.found("Plan: ([^;]*; [^;\n]*)")
    return row


def measure(server: Server, card: Card, results: dict[str, Any]) -> None:
    card.leave(None)
    loaded = None
    for name, model, patches, clip in cases():
        if model != loaded:
            server.unload()
            server.sample(loaded := model, lean(), Clip(64, 64, 5), 1)
        results[name] = steps(server, model, patches, clip, card.others_bytes)
