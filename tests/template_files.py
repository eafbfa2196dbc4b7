"""Miniature models and inputs under whatever names a template asks for."""

from dataclasses import replace

import av
import torch
from PIL import Image
from safetensors.torch import save_file
from support import miniature

from h3lean.bench import synthetic, synthetic_vae

CONTROL_COLUMNS = 49 * 4  # channels of a 2x2 patch


def write_files(base, prompt):
    for node in prompt.values():
        if node["class_type"] in LOADERS:
            widget, folder, write = LOADERS[node["class_type"]]
            path = base / folder / node["inputs"][widget]
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write(path)


def save(path, tensors, metadata=None):
    save_file({name: each.cpu().contiguous() for name, each in synthetic.as_stored(tensors).items()}, path, metadata)


def model(path):
    save(path, synthetic.checkpoint(replace(synthetic.MINIATURE, gated="fasth3" in path.name)))


def lora(path):
    save(path, synthetic.lora(miniature(), synthetic.LINEARS))


def video_vae(path):
    weights = "int8" if "int8" in path.name else "fp16"
    save(path, synthetic_vae.video_vae(replace(synthetic_vae.MINIATURE, weights=weights)))


def controlnet(path):
    """One block, which is the model's first."""
    tensors = {f"control_{name}": each for name, each in miniature("int8").items() if name.startswith("blocks.0.")}
    hidden, generator = synthetic.MINIATURE.widths.hidden, torch.Generator().manual_seed(0)
    layers = {f"control_blocks.0.{side}_proj": hidden for side in ("before", "after")}
    for layer, inputs in {**layers, "control_proj_in": CONTROL_COLUMNS}.items():
        tensors[f"{layer}.weight"] = torch.randn(hidden, inputs, generator=generator) * inputs**-0.5
        tensors[f"{layer}.bias"] = torch.zeros(hidden)
    save(path, tensors, {"minimax_h3_fun_controlnet": "adaln_basis"})


def picture(angle=0):
    return Image.linear_gradient("L").resize((64, 64)).rotate(angle).convert("RGB")


def video(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate=24, width=64, height=64)
        for index in range(22):
            container.mux(stream.encode(av.VideoFrame.from_image(picture(8 * index))))
        container.mux(stream.encode())


# The text encoder and the audio VAE have one name in all templates, and come with `installed`.
LOADERS = {
    "UNETLoader": ("unet_name", "models/diffusion_models", model),
    "LoraLoaderModelOnly": ("lora_name", "models/loras", lora),
    "VAELoader": ("vae_name", "models/vae", video_vae),
    "ModelPatchLoader": ("name", "models/model_patches", controlnet),
    "LoadImage": ("image", "input", lambda path: picture().save(path)),
    "LoadVideo": ("file", "input", video),
}
