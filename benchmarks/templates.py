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


def as_switched(saved: Graph) -> Graph:
    """Only what the outputs need while the switches stand as they do. The other branches may need a later ComfyUI."""
    prompt = Graph()

    def kept(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, inputs = (saved[value[0]][part] for part in ("class_type", "inputs"))
        if kind == "ComfySwitchNode" and isinstance(is_on := _boolean(saved, inputs["switch"]), bool):
            return kept(inputs["on_true" if is_on else "on_false"])
        if value[0] not in prompt:
            prompt.add(kind, value[0], **{name: kept(each) for name, each in inputs.items()})
        return value

    for node_id, node in saved.items():
        if node["class_type"].startswith("Save"):
            kept([node_id, 0])
    return prompt


def _boolean(prompt: Graph, value: Any) -> Any:
    is_primitive = isinstance(value, list) and prompt[value[0]]["class_type"] == "PrimitiveBoolean"
    return _boolean(prompt, prompt[value[0]]["inputs"]["value"]) if is_primitive else value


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
    set_everywhere(prompt, unet_name="full.safetensors", clip_name="nvfp4.safetensors")
    for loader in inputs_of(prompt, "VAELoader").values():
        loader["vae_name"] = "audio.safetensors" if "audio" in loader["vae_name"] else "int8.safetensors"


def add_clocks(prompt: Graph) -> None:
    [(node_id, sampler)] = inputs_of(prompt, "SamplerCustomAdvanced").items()
    for latent in (sampler["latent_image"], [node_id, 0]):
        insert_after(prompt, latent, "ProbeClock", "samples")


def reports(server: Server) -> list[str]:
    return re.findall(r"h3lean: run report\n((?:  .*\n)+)", server.log.read_text(encoding="utf-8"))
