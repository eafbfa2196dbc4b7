"""One whole job in a real ComfyUI server, from a first frame to a saved MP4, stock and lean, split by stage.

    python -m benchmarks.jobs COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json WIDTHxHEIGHTxFRAMES:STEPS:ATTENTION ...

ATTENTION is `default` or `int8`, on both sides. The models are the templates' INT8 files. There is no text encoder.
"""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from h3lean.cli.main import clip as parse_clip
from h3lean.geometry import Clip

from .comfy_server import BYPASS, RUNS, Graph, Patch, Server, lean, lora, serve
from .full_size import write_models
from .record import Results


def job(clip: Clip, steps: int, attention: str, ours: bool, model: str = "full", loras: Sequence[Patch] = ()) -> Graph:
    graph = Graph()
    add = graph.add
    vae, audio_vae = (add("ProbeVAELoader", vae_name=f"{name}.safetensors") for name in ("int8", "audio"))
    vae = add("H3LeanVAE", vae=vae, device="default") if ours else vae
    size = {"width": clip.width, "height": clip.height}
    picture = add("EmptyImage", **size, batch_size=1, color=next(RUNS))
    prompted = add(
        "MiniMaxH3ImageToVideo",
        clip=add("ProbeCLIP"),
        vae=vae,
        prompt="",
        **size,
        length=clip.frames,
        first_frame=picture,
    )
    if ours:
        patches = lean(attention="int8" if attention == "int8" else "auto")
    else:
        patches = [("ModelAttentionBackend", {"attention": "comfy kitchen attention"})] if attention == "int8" else []
    latent = add("ProbeClock", samples=[prompted[0], 1])
    samples = add("ProbeClock", samples=graph.sample(model, [*loras, *patches], latent, steps, conditioning=prompted))
    if ours:
        video = add("H3LeanDecodeVideo", samples=samples, vae=vae, audio_vae=audio_vae)
    else:
        images, audio = (
            add("VAEDecode", samples=samples, vae=vae),
            add("VAEDecodeAudio", samples=samples, vae=audio_vae),
        )
        video = add("CreateVideo", images=images, fps=24, audio=audio)
    add("SaveVideo", video=video, filename_prefix="clip", format="auto", codec="auto")
    return graph


def stages(server: Server, graph: Graph) -> dict[str, Any]:
    start, outputs = time.time(), server.run(graph)
    if "failed" in outputs:
        return outputs
    encoded, sampled = map(float, re.findall(r"probe: clock ([\d.]+)", server.log.read_text(encoding="utf-8"))[-2:])
    end = time.time()
    seconds = {"encode": encoded - start, "sample": sampled - encoded, "to_mp4": end - sampled, "total": end - start}
    return {name: round(value, 2) for name, value in seconds.items()}


def main(comfyui: Path, base: Path, output: Path, jobs: list[str]) -> None:
    write_models(base, "diffusion_models/full", "loras/full", "vae/int8", "vae/audio")
    results = Results(output)
    with serve(comfyui, base) as server:
        # Stock goes first and loads the models. Lean's first job then shows what compiling costs.
        for name in ("stock, first", "stock, second", "lean, first", "lean, second"):
            results[f"warm-up, {name}"] = stages(server, job(Clip(256, 256, 22), 1, "default", "lean" in name))
        results["warm-up, lean, first with int8"] = stages(server, job(Clip(256, 256, 22), 1, "int8", True))
        for name in ("stock, first", "lean, first", "lean, second"):
            with_lora = job(Clip(256, 256, 22), 1, "default", "lean" in name, loras=lora("full", BYPASS))
            results[f"warm-up, {name} with a bypass LoRA"] = stages(server, with_lora)
        for text in jobs:
            size, steps, attention = text.split(":")
            for name in ("stock", "lean"):
                results[f"{text}, {name}"] = stages(
                    server, job(parse_clip(size), int(steps), attention, name == "lean")
                )


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:4]), sys.argv[4:])
