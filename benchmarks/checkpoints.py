"""What saving, loading and a checkpoint's hit cost. Needs no GPU.

    python -m benchmarks.checkpoints COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json

It writes a model file of 20 GB to SCRATCH_FOLDER and removes it afterwards.
"""

from __future__ import annotations

import json
import os
import platform
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import h3lean
from h3lean.bench import synthetic, synthetic_vae
from h3lean.geometry import Clip

from .comfy_server import Graph, Server, serve, write_model

CLIP = Clip(1344, 768, 362)
ROUNDS = 21
MODEL_BYTES = 20 * 10**9
CHAINS = 10, 40


def summary(milliseconds: list[float]) -> dict[str, float]:
    measures: dict[str, Any] = {"median_ms": statistics.median, "min_ms": min, "max_ms": max}
    return {name: round(measure(milliseconds), 1) for name, measure in measures.items()}


def take_turns(**jobs: Callable[[], Any]) -> dict[str, Any]:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    order = random.Random(0)
    for _ in range(ROUNDS):
        for name, job in order.sample(list(jobs.items()), len(jobs)):  # what ran last affects the allocator
            start = time.perf_counter()
            job()
            times[name].append(1000 * (time.perf_counter() - start))
    ratio = statistics.median(times["h3lean"]) / statistics.median(times["bare"])
    return {**{name: summary(each) for name, each in times.items()}, "ratio": round(ratio, 2)}


def files(folder: Path) -> dict[str, Any]:
    streams = {"video": torch.randn(CLIP.video_shape), "audio": torch.randn(CLIP.audio_shape)}
    bare, ours = folder / "bare.safetensors", folder / "ours.h3latent"

    def save_bare() -> None:
        save_file(streams, bare)
        with bare.open("rb+") as file:
            os.fsync(file.fileno())

    def load_bare() -> Any:
        return [tensor.clone() for tensor in load_file(bare).values()]  # until then, the file is only mapped

    return {
        "save": take_turns(bare=save_bare, h3lean=lambda: h3lean.save_latent(ours, **streams)),
        "load": take_turns(
            bare=load_bare, h3lean=lambda: h3lean.load_latent(ours), only_mapped=lambda: load_file(bare)
        ),
        "bytes": ours.stat().st_size,
    }


def write_models(base: Path) -> None:
    tensors = synthetic.checkpoint(synthetic.MINIATURE)
    write_model(base, "diffusion_models", "mini", tensors)
    write_model(base, "loras", "lora", synthetic.lora(tensors, synthetic.LINEARS))
    write_model(base, "vae", "video", synthetic_vae.video_vae(synthetic_vae.MINIATURE))
    (base / "input").mkdir()
    Image.effect_noise((CLIP.width, CLIP.height), 64).convert("RGB").save(base / "input" / "first.png")
    block = os.urandom(10**7)
    with (base / "models" / "diffusion_models" / "large.safetensors").open("wb") as file:
        for _ in range(MODEL_BYTES // len(block)):
            file.write(block)
        os.fsync(file.fileno())


def workflow(clip: Clip) -> Graph:
    """Image to video. The large model is on the idle side of a switch: part of the key, but never loaded."""
    graph = Graph()
    add = graph.add
    mini, large = (
        add("UNETLoader", unet_name=f"{name}.safetensors", weight_dtype="default") for name in ("mini", "large")
    )
    model = add("ComfySwitchNode", switch=True, on_true=mini, on_false=large)
    model = add("LoraLoaderModelOnly", model=model, lora_name="lora.safetensors", strength_model=1.0)
    sources = {"clip": add("ProbeCLIP"), "vae": add("ProbeVAELoader", vae_name="video.safetensors")}
    size = {"width": 64, "height": 64, "length": 5}
    node, _ = add(
        "MiniMaxH3ImageToVideo", prompt="a cat", first_frame=add("LoadImage", image="first.png"), **sources, **size
    )
    samples = add(
        "SamplerCustomAdvanced",
        noise=add("RandomNoise", noise_seed=0),
        guider=add("BasicGuider", model=model, conditioning=[node, 0]),
        sampler=add("KSamplerSelect", sampler_name="euler"),
        sigmas=add("BasicScheduler", model=model, scheduler="simple", steps=1, denoise=1.0),
        latent_image=[node, 1],
    )
    empty = add("EmptyMiniMaxH3LatentAV", width=clip.width, height=clip.height, length=clip.frames)
    value = add("ComfySwitchNode", switch=clip == Clip(64, 64, 5), on_true=samples, on_false=empty)
    add("ProbeSink", value=add("H3LeanCheckpoint", "checkpoint", value=value, trust_other_packs=True))
    return graph


def chain(base: Path, length: int) -> Graph:
    """Checkpoints in a row, as in a film. Each adds an image, and each one's value is asked for."""
    graph = Graph()
    value = graph.add("EmptyLatentImage", width=64, height=64, batch_size=1)
    for shot in range(length):
        shutil.copy(base / "input" / "first.png", base / "input" / f"{shot}.png")
        image, _ = graph.add("LoadImage", image=f"{shot}.png")
        masked = graph.add("SetLatentNoiseMask", samples=value, mask=[image, 1])
        value = graph.add("H3LeanCheckpoint", "checkpoint" if shot == length - 1 else None, value=masked)
        graph.add("ProbeSink", value=value)
    return graph


def hit(server: Server, graph: Graph) -> float:
    """Milliseconds for the whole prompt, by the server's own clock."""
    assert server.run(graph)["checkpoint"]["text"] == ["Read from disk."]
    messages = dict(list(server.request("/history").values())[-1]["status"]["messages"])
    assert not messages["execution_cached"]["nodes"]
    return messages["execution_success"]["timestamp"] - messages["execution_start"]["timestamp"]


def hits(comfyui: Path, base: Path) -> dict[str, Any]:
    write_models(base)
    graphs = {str(clip): workflow(clip) for clip in (Clip(64, 64, 5), CLIP)}
    graphs.update({f"chain of {length}": chain(base, length) for length in CHAINS})
    with serve(comfyui, base) as server:
        for graph in graphs.values():
            assert server.run(graph)["checkpoint"]["text"][0].startswith("Computed and stored.")
    with serve(comfyui, base, "--cache-none") as server:
        results: dict[str, Any] = {"first_after_a_restart_ms": hit(server, graphs["64x64x5"])}
        results.update({name: summary([hit(server, graph) for _ in range(ROUNDS)]) for name, graph in graphs.items()})
    return results


def main(comfyui: Path, scratch: Path, output: Path) -> None:
    machine = {"system": platform.system(), "cores": os.cpu_count(), "threads": torch.get_num_threads()}
    results = {**machine, "torch": torch.__version__, "safetensors": safetensors.__version__, "rounds": ROUNDS}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        results.update({"files": files(Path(folder)), "hits": hits(comfyui, Path(folder))})
    output.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    print(output.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
