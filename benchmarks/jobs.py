"""One whole job in a real ComfyUI server, from a new prompt to a saved MP4, stock and lean, split by stage.

    python -m benchmarks.jobs COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json [OPTION ...] JOB ...

A job is SIZE:STEPS:ATTENTION, where ATTENTION is `default` or `int8`, on both sides. It starts from a new first frame.
With `:references` at its end, it starts from three pictures and a video that an earlier prompt has used.
The option `lora` gives every job a bypass LoRA, `merged` a merged one, and `small` holds the card to 12 GiB.
The models are the templates' INT8 files and nvfp4 text encoder. The server starts with an empty Triton cache.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from h3lean.bench import synthetic
from h3lean.bench.synthetic import Recipe
from h3lean.cli.main import clip as parse_clip
from h3lean.geometry import Clip

from . import qwen
from .comfy_server import BYPASS, RUNS, Graph, Patch, Server, lean, lora, serve, write_model
from .full_size import write_models
from .record import Card, Results

WARM_UP = "320x256x22:1"
MODEL = "prompted"  # the full model, for the real text encoder's width
PROMPT = " A red fox runs through deep snow at dawn." * 25


def job(clip: Clip, steps: int, attention: str, ours: bool, loras: Sequence[Patch], references: bool) -> Graph:
    graph = Graph()
    add = graph.add
    vae, audio_vae = (add("ProbeVAELoader", vae_name=f"{name}.safetensors") for name in ("int8", "audio"))
    encoder = add("CLIPLoader", clip_name="nvfp4.safetensors", type="minimax")
    if ours:
        vae, encoder = add("H3LeanVAE", vae=vae, device="default"), add("H3LeanTextEncoder", clip=encoder)
    size = {"width": clip.width, "height": clip.height}
    inputs = {"clip": encoder, "vae": vae, "prompt": f"Take {next(RUNS):03}.{PROMPT}", **size, "length": clip.frames}
    if references:
        for index in range(3):
            inputs[f"ref_images.ref_image_{index}"] = add("EmptyImage", **size, batch_size=1, color=index)
        inputs["ref_videos.ref_video_0"] = add("EmptyImage", **size, batch_size=clip.frames, color=3)
        prompted = add("MiniMaxH3ReferenceToVideo", **inputs, audio_vae=audio_vae, ref_image_size="match")
    else:
        picture = add("EmptyImage", **size, batch_size=1, color=next(RUNS))
        prompted = add("MiniMaxH3ImageToVideo", **inputs, first_frame=picture)
    if ours:
        patches = lean(attention="int8" if attention == "int8" else "auto")
    else:
        patches = [("ModelAttentionBackend", {"attention": "comfy kitchen attention"})] if attention == "int8" else []
    latent = add("ProbeClock", samples=[prompted[0], 1])
    samples = add("ProbeClock", samples=graph.sample(MODEL, [*loras, *patches], latent, steps, conditioning=prompted))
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


def main(comfyui: Path, base: Path, output: Path, words: list[str]) -> None:
    jobs = [word for word in words if word not in ("lora", "merged", "small")]
    loras = lora("full", BYPASS) * ("lora" in words) + lora("full") * ("merged" in words)
    write_model(base, "text_encoders", "nvfp4", qwen.checkpoint(qwen.Sizes(), "nvfp4", "cuda"))
    write_model(base, "diffusion_models", MODEL, synthetic.checkpoint(Recipe(text_width=qwen.Sizes.width), "cuda"))
    write_models(base, "vae/int8", "vae/audio", *["loras/full"] * bool(loras))
    card = Card()
    card.leave(12 if "small" in words else None)
    results = Results(output)
    os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(dir=base)

    def run(text: str, ours: bool) -> dict[str, Any]:
        size, steps, attention, *references = text.split(":")
        return stages(server, job(parse_clip(size), int(steps), attention, ours, loras, bool(references)))

    with serve(comfyui, base) as server:
        # Stock goes first and loads the models. Lean's first job then shows what compiling costs.
        for name in ("stock, first", "stock, second", "lean, first", "lean, second"):
            results[f"warm-up, {name}"] = run(f"{WARM_UP}:default", "lean" in name)
        results["warm-up, lean, first with int8"] = run(f"{WARM_UP}:int8", True)
        for text in jobs:
            for name in ("stock", "lean"):
                if name == "lean" and text.endswith("references"):  # stock encodes them again for every prompt
                    results[f"{text}, lean, new references"] = run(text, True)
                results[f"{text}, {name}"] = run(text, name == "lean")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:4]), sys.argv[4:])
