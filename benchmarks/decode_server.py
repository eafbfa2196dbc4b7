"""Decoding in a real ComfyUI server, after a sample has filled a small card with streamed weights.

    python -m benchmarks.decode_server COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json [PART ...]

The flags are those of Comfy-Org/ComfyUI#15453. It writes 28 GB of random weights to SCRATCH_FOLDER.
"""

from __future__ import annotations

import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from h3lean.geometry import Clip
from h3lean.units import MIB

from .comfy_server import Graph, Server, lean, serve
from .full_size import write_models
from .record import Card, Results


def graph(clip: Clip, ending: str, model: str | None = "full", vae: str = "fp16", stock_sampler: bool = False) -> Graph:
    """One lean step, two stock ones or none, and an `ending`: stock, barrier, lean or file."""
    nodes = Graph()
    add = nodes.add
    samples = nodes.empty(clip)
    if model:
        samples = nodes.sample(model, [], samples, 2) if stock_sampler else nodes.sample(model, lean(), samples, 1)
    vaes = [add("ProbeVAELoader", vae_name=f"{name}.safetensors") for name in (vae, "audio")]
    if ending == "file":
        video = add("H3LeanDecodeVideo", samples=samples, vae=vaes[0], audio_vae=vaes[1])
        add("SaveVideo", video=video, filename_prefix="clip", format="auto", codec="auto")
        return nodes
    if ending == "barrier":
        samples = add("H3LeanBarrier", av_latent=samples)
    for decoder, loaded in zip(("VAEDecode", "VAEDecodeAudio"), vaes, strict=True):
        chosen = add("H3LeanVAE", vae=loaded, device="default") if ending == "lean" else loaded
        add("PreviewAny", source=add(decoder, samples=samples, vae=chosen))
    return nodes


# Each part runs in a fresh server. It is the first decode after a stock sampler that fails without us.
PARTS = {
    "session": {
        **{f"to file, 1344x768x{n}": graph(Clip(1344, 768, n), "file", None, "int8") for n in (22, 124, 362)},
        **{
            f"15.5 GiB, {frames} frames, lean, run {run + 1}": graph(Clip(864, 480, frames), "lean")
            for run, frames in enumerate(5 * (243, 362))
        },
        "15.5 GiB, 22 frames, barrier": graph(Clip(864, 480, 22), "barrier"),
    },
    **{
        ending: {f"15.5 GiB, first decode, {ending}": graph(Clip(864, 480, 243), ending, stock_sampler=True)}
        for ending in ("stock", "lean")
    },
    "small": {
        "4 GiB, 243 frames, lean": graph(Clip(864, 480, 243), "lean"),
        "4 GiB, 362 frames, to file": graph(Clip(864, 480, 362), "file", None),
    },
}


def watch(server: Server, nodes: Graph) -> dict[str, Any]:
    process = psutil.Process().children()[-1]
    peak, start = 0, time.perf_counter()
    with server.logging() as log, ThreadPoolExecutor(1) as thread:
        outputs = thread.submit(server.run, nodes)
        while not outputs.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    lines = log.text.splitlines()
    return {
        "failed": outputs.result().get("failed"),
        "out_of_memory": sum("out of memory" in line.lower() for line in lines),
        "seconds": round(time.perf_counter() - start, 1),
        "peak_ram_mib": peak // MIB,
        "log": [found[1] for line in lines if (found := re.search("h3lean: ((decod|rel|.*out of memory).*)", line))],
    }


def main(comfyui: Path, base: Path, output: Path, parts: list[str]) -> None:
    write_models(base, "diffusion_models/full", "vae")
    results, card = Results(output), Card()
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    for part in parts or PARTS:
        card.leave(4 if part == "small" else 15.5)
        with serve(comfyui, base, "--fast", "--reserve-vram", "1.5") as server:
            for name, nodes in PARTS[part].items():
                results[name] = watch(server, nodes)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:4]), sys.argv[4:])
