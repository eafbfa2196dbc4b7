"""Stock against the default settings in the real server, on sizes, weights and features that nobody tuned to.

Stock has the same attention as we do: cuDNN's, unless a cell names one of ComfyUI's attention nodes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from h3lean.geometry import Clip
from h3lean.units import GIB

from .comfy_server import BYPASS, CUDNN, INT8_BACKEND, Graph, Patch, Server, lean, lora, sparse_node
from .record import Card

DEFAULT, TEMPLATE = Clip(960, 544, 90), Clip(864, 480, 124)


@dataclass(frozen=True)
class Cell:
    clip: Clip = DEFAULT
    model: str = "few"  # 3 blocks; `full` has 50
    scene: str = "text"
    loras: list[Patch] = field(default_factory=list)
    attention: list[Patch] = field(default_factory=list)
    ours: list[Patch] = field(default_factory=list)  # before H3 Lean Model
    resume: bool = False
    card_gib: int | None = None
    steps: int = 3  # the first is not counted

    def paths(self) -> dict[str, list[Patch]]:
        stock = {"stock": self.loras + (self.attention or CUDNN)}
        ours = self.loras + self.attention + self.ours
        return stock | {
            name: ours + lean(kernels=kernels, resume=self.resume)
            for name, kernels in (("lean", "auto"), ("kitchen", "kitchen"))
        }


def streamed(loras: list[Patch], clip: Clip = TEMPLATE) -> Cell:
    return Cell(clip, "full", loras=loras, attention=INT8_BACKEND, card_gib=12)


CELLS = {
    "streamed": streamed([]),
    "streamed, merged LoRA": streamed(lora("full")),
    "streamed, merged LoRA, 5 frames": streamed(lora("full"), Clip(512, 320, 5)),
    "still image": Cell(Clip(1344, 768, 1), "full", steps=6),
    "5 frames": Cell(Clip(512, 320, 5), "full", steps=6),
    "default": Cell(),
    "portrait": Cell(Clip(608, 1056, 141)),
    "odd token count": Cell(Clip(672, 416, 73)),
    "1080p": Cell(Clip(1920, 1088, 56), steps=2),
    "64 text segments": Cell(scene="segments"),
    "nine reference images": Cell(scene="images"),
    "reference video with audio": Cell(scene="video"),
    "resuming on": Cell(resume=True),
    "step cache that skips nothing": Cell(ours=[("H3LeanStepCache", {"threshold": 1e-6})]),
    "INT8 backend": Cell(Clip(1024, 576, 107), attention=INT8_BACKEND),
    "SLA at 20%": Cell(Clip(1152, 640, 107), attention=sparse_node("sla", 20)),
    "Sol-Attn": Cell(Clip(1152, 640, 107), attention=sparse_node("sol-attn")),
    "merged LoRA": Cell(loras=lora("few")),
    "bypass LoRA": Cell(loras=lora("few", BYPASS)),
    "VSA at 20%, portrait": Cell(Clip(704, 1248, 158), "four gated", attention=sparse_node("vsa", 20)),
    "VSA at 10%, short": Cell(model="four gated", attention=sparse_node("vsa", 10)),
    "bf16": Cell(model="bf16"),
    "bf16, bypass LoRA": Cell(model="bf16", loras=lora("few", BYPASS)),
    "fp8": Cell(model="fp8"),
    "fp8, merged LoRA": Cell(model="fp8", loras=lora("few")),
}


def steps(server: Server, cell: Cell, patches: list[Patch]) -> dict[str, Any]:
    graph = Graph()
    latent = graph.empty(cell.clip) if cell.clip.frames > 1 else graph.add("ProbeStill", samples=graph.empty(cell.clip))
    graph.add("ProbeResult", samples=graph.sample(cell.model, patches, latent, cell.steps, scene=cell.scene))
    result = server.wait(server.queue(graph))
    if "failed" in result:
        return result
    first, *later = result["steps"]
    return {
        "seconds": min(step["seconds"] for step in later),
        "first_step_seconds": first["seconds"],
        "peak_gib": round(max(step["peak_bytes"] for step in later) / GIB, 3),
    }


def measure(server: Server, card: Card, results: dict[str, Any]) -> None:
    for name, cell in CELLS.items():
        card.leave(cell.card_gib, server.unload)
        results[name] = {path: steps(server, cell, patches) for path, patches in cell.paths().items()}
