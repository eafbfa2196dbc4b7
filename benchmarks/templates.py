"""ComfyUI's text-to-video template as it is saved, in a real server on a 12 GiB card, stock and with our two nodes.

    python -m benchmarks.templates COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json [--template FILE] [--gib 12]

The models have the released sizes, and those already in SCRATCH_FOLDER/models are used. Eight random tokens stand in
for the text encoder's output.
"""

from __future__ import annotations

import argparse
import copy
import json
import re
from importlib import resources
from pathlib import Path
from typing import Any

from .comfy_server import Graph, Server, lean, serve, write_model
from .full_size import write_models
from .jobs import stages
from .record import Card, Results
from .workflows import to_prompt

WARM_UP = {"width": 256, "height": 256, "length": 22, "steps": 1}


def template(name: str) -> dict[str, Any]:
    file = resources.files("comfyui_workflow_templates_json") / "templates" / f"{name}.json"
    return json.loads(file.read_text(encoding="utf-8"))


def inputs_of(prompt: Graph, kind: str) -> dict[str, dict[str, Any]]:
    """By the ids of the nodes of that type."""
    return {node_id: node["inputs"] for node_id, node in prompt.items() if node["class_type"] == kind}


def set_everywhere(prompt: Graph, **values: Any) -> None:
    for node in prompt.values():
        node["inputs"].update({name: value for name, value in values.items() if name in node["inputs"]})


def insert_after(prompt: Graph, output: list[Any], kind: str, socket: str, **widgets: Any) -> None:
    """All that read `output` now read the new node."""
    readers = [(node["inputs"], name) for node in prompt.values() for name in node["inputs"]]
    inserted = prompt.add(kind, f"{kind} {output[0]}", **{socket: output}, **widgets)
    for inputs, name in readers:
        if inputs[name] == output:
            inputs[name] = inserted


def with_our_nodes(stock: Graph) -> Graph:
    prompt, [(kind, widgets)] = copy.deepcopy(stock), lean()
    for node_id, guider in inputs_of(prompt, "BasicGuider").items():
        guider["model"] = prompt.add(kind, f"{kind} {node_id}", model=guider["model"], **widgets)
    for node_id in inputs_of(prompt, "VAELoader"):
        insert_after(prompt, [node_id, 0], "H3LeanVAE", "vae", device="default")
    return prompt


def use_random_models(prompt: Graph) -> None:
    """The LoRA's file only has to exist, since the Turbo switch is off."""
    set_everywhere(prompt, unet_name="full.safetensors", lora_name="empty.safetensors")
    for loader in inputs_of(prompt, "VAELoader").values():
        loader["vae_name"] = "audio.safetensors" if "audio" in loader["vae_name"] else "int8.safetensors"
    for node_id in inputs_of(prompt, "CLIPLoader"):
        prompt.add("ProbeCLIP", node_id)


def add_clocks(prompt: Graph) -> None:
    [(node_id, sampler)] = inputs_of(prompt, "SamplerCustomAdvanced").items()
    for latent in (sampler["latent_image"], [node_id, 0]):
        insert_after(prompt, latent, "ProbeClock", "samples")


def reports(server: Server) -> list[str]:
    return re.findall(r"h3lean: run report\n((?:  .*\n)+)", server.log.read_text(encoding="utf-8"))


def main(comfyui: Path, base: Path, output: Path, workflow: dict[str, Any], gib: float) -> None:
    write_models(base, "diffusion_models/full", "vae/int8", "vae/audio")
    write_model(base, "loras", "empty", {})
    results = Results(output)
    if gib:
        card = Card()
        card.leave(gib)
        results["card_gib"] = gib
    with serve(comfyui, base) as server:
        saved = to_prompt(workflow, server.request("/object_info"))
        use_random_models(saved)
        add_clocks(saved)
        small = copy.deepcopy(saved)
        set_everywhere(small, **WARM_UP)
        # The warm-up loads the models and compiles the kernels.
        for name, prompt in (("warm-up", small), ("template", saved)):
            results[f"{name}, stock"] = stages(server, prompt)
            results[f"{name}, lean"] = stages(server, with_our_nodes(prompt))
        results["last report"] = reports(server)[-1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs=3, type=lambda text: Path(text).resolve())
    parser.add_argument("--template", type=Path, help="the template's file, where its package is not installed")
    parser.add_argument("--gib", type=float, default=12, help="0 leaves the whole card")
    given = parser.parse_args()
    saved = json.loads(given.template.read_bytes()) if given.template else template("video_minimax_h3_t2v")
    main(*given.paths, saved, given.gib)
