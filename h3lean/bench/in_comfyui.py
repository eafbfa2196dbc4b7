"""ComfyUI without its server, sampling a synthetic model: the stock side of benchmarks and tests."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..backends.select import Platform, exact_attention, sparse_attention
from ..errors import UnsupportedError
from ..geometry import Clip, Layout
from ..settings import Settings, Sparse
from . import synthetic


def import_comfyui(folder: Path) -> str:
    """Make the install in `folder` importable, and return its version."""
    if not (folder / "comfy" / "ldm" / "minimax").is_dir():
        raise UnsupportedError(f"{folder} is not a ComfyUI folder with H3 support (0.33 or newer).")
    sys.path.append(str(folder))
    from comfy.cli_args import args
    from comfyui_version import __version__

    args.cpu = not torch.cuda.is_available()
    return __version__


@torch.inference_mode()  # as in the server
def load(stored: dict[str, Tensor], dtype: torch.dtype) -> Any:
    import comfy.model_management
    import comfy.sd

    options = {"dtype": dtype, "offload_device": comfy.model_management.get_torch_device()}
    patcher = comfy.sd.load_diffusion_model_state_dict(dict(stored), options)
    patcher.model.manual_cast_dtype = dtype
    return patcher


def sample(patcher: Any, clip: Clip, steps: int, conditioning: Any = None) -> list[Tensor]:
    """The video and audio latents after `steps` Euler steps from fixed noise."""
    import comfy.nested_tensor
    import comfy.sample
    import comfy.samplers

    shapes = clip.video_shape, clip.audio_shape
    latent = comfy.nested_tensor.NestedTensor([torch.zeros(shape) for shape in shapes])
    conditioning = conditioning or [[synthetic.text_states(patcher.model.diffusion_model.hidden_size), {}]]
    sigmas = comfy.samplers.calculate_sigmas(patcher.get_model_object("model_sampling"), "simple", steps)
    guider = comfy.samplers.CFGGuider(patcher)
    guider.inner_set_conds({"positive": conditioning})
    noise, sampler = comfy.sample.prepare_noise(latent, 0), comfy.samplers.sampler_object("euler")
    with torch.inference_mode():
        return guider.sample(noise, latent, sampler, sigmas, disable_pbar=True, seed=0).unbind()


class ComfySubject:
    """A synthetic model in ComfyUI, as the benchmark drives it."""

    def __init__(self, tensors: dict[str, Any], dtype: torch.dtype) -> None:
        self.patcher = load(synthetic.as_stored(tensors), dtype)
        self.blocks = self.patcher.model.diffusion_model.blocks
        self.report = ""

    def use_blocks(self, count: int) -> None:
        self.patcher.model.diffusion_model.blocks = self.blocks[:count]

    def sample(
        self, clip: Clip, steps: int, settings: Settings | None, attention: str, each_step: Callable[..., Any]
    ) -> list[Tensor]:
        """Stock if `settings` is None, with `attention` chosen in the host. `each_step` wraps every forward."""
        from comfy.patcher_extension import WrappersMP

        from ..hosts.comfyui.sampling.model import KEY, make_lean

        patcher = self.patcher.clone()
        patcher.add_wrapper(WrappersMP.APPLY_MODEL, each_step)
        if attention != "default":
            patcher.set_model_optimized_attention(_host_attention(attention, clip, patcher.load_device))
        if settings:
            patcher = make_lean(patcher, **vars(settings))
        latents = sample(patcher, clip, steps)
        self.report = patcher.get_attachment(KEY).run.record.summary if settings else ""
        return latents


def _host_attention(name: str, clip: Clip, device: torch.device) -> Any:
    """A library kernel in the stock attention slot, where a backend node would put it."""
    from comfy.ldm.modules.attention import get_attention_function

    if name == "int8":
        return get_attention_function("comfy_kitchen_int8")
    platform, layout = Platform(device, torch.bfloat16, "kitchen"), Layout.of_clip(clip, synthetic.TEXT_TOKENS)
    sparse = sparse_attention(Sparse(min_tokens=0), platform, layout) if name == "sol" else None
    run = (sparse or exact_attention(platform)).run
    return lambda q, k, v, *_, **__: run(*(each[0].transpose(0, 1) for each in (q, k, v)))[None]
