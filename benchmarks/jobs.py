"""Whole jobs in the real server on a 12 GiB card, from a new prompt to a saved MP4, stock and lean, split by stage.

The models are the templates' INT8 files and nvfp4 text encoder, and have been loaded by an earlier prompt.
"""

from __future__ import annotations

import copy
import re
import time
from typing import Any

from h3lean.geometry import Clip

from . import templates
from .comfy_server import INT8_BACKEND, RUNS, Graph, Patch, Server, lean, lora
from .record import Card
from .workflows import to_prompt

KERNELS = {"stock": None, "lean": "auto", "kitchen": "kitchen"}
CLIP, SMALL = Clip(864, 480, 124), Clip(320, 256, 22)
PROMPT = " A red fox runs through deep snow at dawn." * 25


def job(
    clip: Clip, steps: int, path: str, patches: list[Patch], references: bool = False, model: str = "full"
) -> Graph:
    """The references are three pictures and a video, all of the clip's size. With no steps, it only reads them."""
    graph, kernels = Graph(), KERNELS[path]
    add = graph.add
    vae, audio_vae = (add("ProbeVAELoader", vae_name=f"{name}.safetensors") for name in ("int8", "audio"))
    encoder = add("CLIPLoader", clip_name="nvfp4.safetensors", type="minimax")
    if kernels:
        vae = add("H3LeanVAE", vae=vae, device="default", kernels=kernels)
        encoder, patches = add("H3LeanTextEncoder", clip=encoder), patches + lean(kernels=kernels, resume=True)
    size = {"width": clip.width, "height": clip.height}
    inputs = {"clip": encoder, "vae": vae, "prompt": f"Take {next(RUNS):03}.{PROMPT}", **size, "length": clip.frames}
    if references:
        for index in range(3):
            inputs[f"ref_images.ref_image_{index}"] = add("EmptyImage", **size, batch_size=1, color=index)
        inputs["ref_videos.ref_video_0"] = add("EmptyImage", **size, batch_size=clip.frames, color=3)
        prompted = add("MiniMaxH3ReferenceToVideo", **inputs, audio_vae=audio_vae, ref_image_size="match")
    else:
        prompted = add("MiniMaxH3ImageToVideo", **inputs)
    latent = add("ProbeClock", samples=[prompted[0], 1])
    if not steps:  # but leaves the card as a job would
        add("ProbeSink", value=latent)
        latent = graph.empty(SMALL)
    samples = add("ProbeClock", samples=graph.sample(model, patches, latent, steps or 1, conditioning=prompted))
    if kernels:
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


def measure(server: Server, card: Card, results: dict[str, Any]) -> None:
    card.leave(12, server.unload)
    turbo = lora("full") + INT8_BACKEND
    for path in KERNELS:
        results[f"warm-up, {path}"] = stages(server, job(SMALL, 1, path, turbo))
        results[f"new references, {path}"] = stages(server, job(CLIP, 0, path, turbo, references=True))
        results[f"Turbo with references, {path}"] = stages(server, job(CLIP, 4, path, turbo, references=True))

    saved = templates.as_switched(to_prompt(templates.template("video_minimax_h3_t2v"), server.request("/object_info")))
    templates.use_random_models(saved)
    templates.add_clocks(saved)
    for path, prompt in (("stock", saved), ("lean", templates.as_the_readme_says(saved))):
        warm_up = copy.deepcopy(prompt)
        templates.set_everywhere(warm_up, width=SMALL.width, height=SMALL.height, length=SMALL.frames, steps=1)
        results[f"template's warm-up, {path}"] = stages(server, warm_up)
        results[f"template, {path}"] = stages(server, prompt)
