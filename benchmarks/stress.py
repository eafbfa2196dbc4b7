"""Twenty-four prompts of mixed sizes in one server, with cancels, out-of-memory errors and model swaps between them.

    python -m benchmarks.stress COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json [SERVER_FLAG ...]

Eight prompts run three times over. Each latent and video is compared with a fresh server's, and memory is
read after each round.
"""

from __future__ import annotations

import functools
import hashlib
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import av

from h3lean.geometry import Clip

from . import comfy_server
from .comfy_server import BYPASS, Graph, Patch, Server, lora, serve
from .full_size import write_models
from .record import Results

lean = functools.partial(comfy_server.lean, resume=True)


@dataclass(frozen=True)
class Prompt:
    clip: Clip
    model: str = "few"
    scene: str = "text"
    patches: list[Patch] = field(default_factory=lean)
    steps: int = 2

    def graph(self, steps: int = 0, out_of_memory_at: int = 0) -> Graph:
        graph = Graph()
        latent = graph.empty(self.clip)
        samples = graph.sample(self.model, self.patches, latent, steps or self.steps, out_of_memory_at, self.scene)
        graph.add("ProbeResult", "latent", samples=samples)
        vae = graph.add("ProbeVAELoader", vae_name="int8.safetensors")
        video = graph.add("H3LeanDecodeVideo", samples=samples, vae=vae, crf=0)
        graph.add("SaveVideo", "video", video=video, filename_prefix="stress", format="auto", codec="auto")
        return graph


# A failed step is repeated with a smaller plan. Float weights then round differently, so theirs is fixed.
PROMPTS = [
    Prompt(Clip(448, 256, 39)),
    Prompt(Clip(640, 352, 5), scene="images", patches=lora("few", BYPASS) + lean()),
    Prompt(Clip(256, 448, 22), patches=lora("few") + lean()),
    Prompt(Clip(224, 160, 73), "bf16", patches=lean(heads_per_group=8, chunk_tokens=1024)),
    Prompt(Clip(416, 224, 22), scene="video", patches=lean(attention="int8")),
    Prompt(Clip(256, 256, 56), patches=lean(memory="lowest", kernels="kitchen")),
    Prompt(Clip(320, 192, 39), patches=[("H3LeanStepCache", {"threshold": 1.0}), *lean()], steps=12),
    Prompt(Clip(448, 320, 22), patches=[("H3LeanMultiGPU", {"devices": "0,0,0", "min_sequence_length": 0}), *lean()]),
]


def outcome(server: Server, graph: Graph) -> dict[str, Any]:
    outputs = server.run(graph)
    if "failed" in outputs:
        raise RuntimeError(outputs["failed"])
    result, frames = outputs["latent"]["result"][0], hashlib.sha256()
    with av.open(str(server.log.parent / "output" / outputs["video"]["images"][0]["filename"])) as video:
        for frame in video.decode(video=0):
            frames.update(frame.to_ndarray().tobytes())
    return {"digests": [result["sha256"], frames.hexdigest()[:16]], "memory": result["memory"]}


def stress(
    comfyui: Path, base: Path, results: dict[str, Any], prompts: list[Prompt], *flags: str, rounds: int = 3
) -> None:
    def settled(server: Server, prompt: Prompt, **options: int) -> dict[str, Any]:
        # ComfyUI 0.33 itself gives other bits in the first step after it loads a model or merges a LoRA.
        warm = Graph()
        warm.add("ProbeResult", samples=warm.sample(prompt.model, prompt.patches, warm.empty(Clip(64, 64, 5)), 1))
        server.run(warm)
        return outcome(server, prompt.graph(**options))

    flags += ("--cache-classic",)  # the default cache keeps old outputs while RAM lasts
    chance = random.Random(0)

    def in_a_fresh_server() -> list[Any]:
        (fresh := base / "fresh").mkdir(exist_ok=True)
        with serve(comfyui, fresh, "--models-directory", str(base / "models"), *flags) as server:
            return [settled(server, prompt)["digests"] for prompt in prompts]

    expected = ThreadPoolExecutor(1).submit(in_a_fresh_server)
    with serve(comfyui, base, *flags) as server:
        for number in range(rounds):
            digests = {}
            for index in chance.sample(range(len(prompts)), len(prompts)):
                if chance.random() < 0.3:
                    cancelled = server.queue(prompts[index].graph(steps=1000))
                    time.sleep(0.5)
                    server.request("/interrupt", {})
                    server.wait(cancelled)
                digests[index] = settled(server, prompts[index], out_of_memory_at=chance.choice((0, 1, 2)))["digests"]
            differing = [index for index, each in enumerate(expected.result()) if digests[index] != each]
            results[f"round {number + 1}"] = {"differing": differing, **settled(server, prompts[0])["memory"]}


if __name__ == "__main__":
    comfyui_folder, scratch, output = (Path(argument).resolve() for argument in sys.argv[1:4])
    write_models(scratch, "diffusion_models/few", "diffusion_models/bf16", "loras/few", "vae/int8")
    stress(comfyui_folder, scratch, Results(output), PROMPTS, *sys.argv[4:])
