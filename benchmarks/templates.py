"""ComfyUI's official templates as prompts, with our nodes and with random models."""

from __future__ import annotations

import copy
import json
import re
from importlib import resources
from typing import Any

from .comfy_server import Graph, Server, lean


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


def with_our_nodes(stock: Graph, **widgets: Any) -> Graph:
    prompt, [(kind, widgets)] = copy.deepcopy(stock), lean(**widgets)
    for node_id, guider in inputs_of(prompt, "BasicGuider").items():
        guider["model"] = prompt.add(kind, f"{kind} {node_id}", model=guider["model"], **widgets)
    for node_id in inputs_of(prompt, "VAELoader"):
        insert_after(prompt, [node_id, 0], "H3LeanVAE", "vae", device="default")
    return prompt


def as_the_readme_says(stock: Graph) -> Graph:
    prompt = with_our_nodes(stock, resume=True)
    for node_id in inputs_of(prompt, "CLIPLoader"):
        insert_after(prompt, [node_id, 0], "H3LeanTextEncoder", "clip")
    [video], [audio] = (inputs_of(prompt, kind).values() for kind in ("VAEDecode", "VAEDecodeAudio"))
    for node_id in inputs_of(prompt, "CreateVideo"):
        prompt.add("H3LeanDecodeVideo", node_id, **video, audio_vae=audio["vae"])
    return prompt


def use_random_models(prompt: Graph) -> None:
    """The LoRA's file only has to exist, since the Turbo switch is off."""
    set_everywhere(prompt, unet_name="full.safetensors", lora_name="full.safetensors", clip_name="nvfp4.safetensors")
    for loader in inputs_of(prompt, "VAELoader").values():
        loader["vae_name"] = "audio.safetensors" if "audio" in loader["vae_name"] else "int8.safetensors"


def add_clocks(prompt: Graph) -> None:
    [(node_id, sampler)] = inputs_of(prompt, "SamplerCustomAdvanced").items()
    for latent in (sampler["latent_image"], [node_id, 0]):
        insert_after(prompt, latent, "ProbeClock", "samples")


def reports(server: Server) -> list[str]:
    return re.findall(r"h3lean: run report\n((?:  .*\n)+)", server.log.read_text(encoding="utf-8"))
