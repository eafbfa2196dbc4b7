"""ComfyUI's own VAE loading, for checkpoints of any size. Stock knows the released sizes only."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch


@contextmanager
def sized_for(tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Meanwhile, ComfyUI's constructors take the sizes of this checkpoint."""
    from comfy.ldm.minimax import audio_vae, vae

    def fixed(kind: type, **sizes: Any) -> Any:
        original = kind.__init__
        return mock.patch.object(kind, "__init__", lambda self, **given: original(self, **{**given, **sizes}))

    def rows(pattern: str) -> list[int]:
        return [len(tensors[name]) for name in sorted(tensors) if re.fullmatch(pattern, name)]

    if "dec_in_proj.weight" in tensors:
        layers = {"encoder_dim": "encoder.block.0", "latent_dim": "dec_in_proj", "decoder_dim": "decoder.conv_pre"}
        sizes = {size: len(tensors[f"{layer}.weight"]) for size, layer in layers.items()}
        with fixed(audio_vae.MiniMaxH3AudioVAE, **sizes):
            yield
        return
    widths, blocks = rows(r"encoder.down.\d.block.0.conv1.weight"), rows(r"encoder.down.0.block.\d.conv1.weight")
    scales = rows(r"decoder.transformer_blocks.\d+.scale1")
    with (
        fixed(vae.MiniMaxH3VideoVAE, ch=1, ch_mult=widths, num_res_blocks=len(blocks)),
        fixed(vae.ViT3DDecoder, num_layers=len(scales), heads=scales[0] // 64),
    ):
        yield


@torch.inference_mode()  # as in the server
def load_vae(stored: Mapping[str, torch.Tensor], **options: Any) -> Any:
    """A `comfy.sd.VAE` from `synthetic.as_stored(...)`. The options are its own: `dtype`, `device`."""
    import comfy.sd

    with sized_for(stored):
        return comfy.sd.VAE(sd=dict(stored), **options)


class ProbeVAELoader:
    """The stock loader, on a file in `models/vae`. With `out_of_memory`, every video decode fails."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("VAE",), "run", "probe"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"vae_name": ("STRING",)}, "optional": {"out_of_memory": ("BOOLEAN",)}}

    def run(self, vae_name: str, out_of_memory: bool = False) -> tuple[Any, ...]:
        import comfy.utils
        import folder_paths
        import nodes

        def fail(*_: Any) -> None:
            raise torch.OutOfMemoryError("injected")

        with sized_for(comfy.utils.load_torch_file(folder_paths.get_full_path_or_raise("vae", vae_name))):
            [vae] = nodes.VAELoader().load_vae(vae_name)
        if out_of_memory:
            vae.first_stage_model.post_quant_conv.register_forward_pre_hook(fail)
        return (vae,)
