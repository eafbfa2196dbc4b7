"""A pack that lets ComfyUI's own loaders take miniature files, so that the examples run as they are saved."""

import sys

import comfy.utils
import folder_paths
import nodes

NODE_CLASS_MAPPINGS = {}
stock_load_vae = nodes.VAELoader.load_vae


def probe(name):
    return sys.modules[nodes.NODE_CLASS_MAPPINGS[name].__module__]


def load_vae(self, vae_name):
    with probe("ProbeVAELoader").sized_for(comfy.utils.load_torch_file(folder_paths.get_full_path("vae", vae_name))):
        return stock_load_vae(self, vae_name)


nodes.VAELoader.load_vae = load_vae
nodes.CLIPLoader.load_clip = lambda self, **_: probe("ProbeCLIP").ProbeCLIP().run()
