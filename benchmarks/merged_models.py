"""What `benchmarks.merges` measures, once it has started ComfyUI."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import comfy.sd
import torch
from torch import Tensor

from h3lean.bench import in_comfyui, synthetic
from h3lean.compare import relative_error
from h3lean.geometry import Clip
from h3lean.hosts.comfyui.sampling import merging, streaming
from h3lean.hosts.comfyui.sampling.model import make_lean
from h3lean.plan import Room
from h3lean.weights.formats import in_floats

from .full_size import LORA_RANK
from .in_process import as_after_a_node
from .record import Results

# The synthetic LoRA is 0.6 times the weight, whose largest entry, at about four deviations, is 127 steps.
STRENGTHS = {"faint": 0.002 * 4 / 127 / 0.6, "strong": 0.2}


def sampled(patcher: Any, clip: Clip, place: str = "resident") -> list[Tensor]:
    """The weights are `resident`, `streamed` or streamed `halved`; or they load anew, with one merge `failing`."""
    merge_, failures = merging.merge_, [torch.OutOfMemoryError] * (place == "failing")

    def merge_or_fail_(*args: Any) -> Tensor:
        if failures:
            raise failures.pop()
        return merge_(*args)

    with ExitStack() as stack:
        stack.callback(as_after_a_node)
        stack.enter_context(mock.patch.object(merging, "merge_", merge_or_fail_))
        if place in ("streamed", "halved"):
            stack.enter_context(mock.patch("comfy_aimdo.model_vbar.vbar_fault", lambda _: None))  # as on a full card
        if place == "halved":
            stack.enter_context(mock.patch.object(streaming.SamplingHost, "room", lambda _: Room(0, 0, 2**40)))
        if place == "failing":
            patcher.partially_unload(patcher.offload_device, 2**40)
        return in_comfyui.sample(patcher, clip, 1)


def kept_share(patcher: Any, tensors: dict[str, Any], lora: dict[str, Tensor], strength: float) -> float:
    """Of the LoRA's change, in the weights as they lie on the card. Rounding blurs it in any one small layer."""
    found = wanted = 0.0
    for name, layer in patcher.model.diffusion_model.named_modules():
        if f"diffusion_model.{name}.lora_A.weight" in lora:
            down, up = (lora[f"diffusion_model.{name}.lora_{side}.weight"].cuda() for side in "AB")
            before, after = (in_floats(each, torch.float32) for each in (tensors[f"{name}.weight"], layer._v_weight))
            change = strength * up @ down
            found += ((after - before) * change).sum().item()
            wanted += change.square().sum().item()
    return found / wanted


@torch.inference_mode()
def main(output: Path, miniature: bool) -> None:
    recipe = replace(synthetic.MINIATURE if miniature else synthetic.Recipe(), blocks=2, weights="int8")
    tensors, clip = synthetic.checkpoint(recipe, "cuda"), Clip(256, 256, 22) if miniature else Clip(640, 352, 39)
    lora, results = synthetic.lora(tensors, synthetic.LINEARS, LORA_RANK), Results(output)
    model = comfy.sd.load_diffusion_model_state_dict({k: v.cpu() for k, v in synthetic.as_stored(tensors).items()})

    def exact(strength: float) -> list[Tensor]:
        floats = synthetic.in_float32(tensors)
        for name in floats:
            if (down := lora.get(f"diffusion_model.{name[:-6]}lora_A.weight")) is not None:
                floats[name] += strength * lora[f"diffusion_model.{name[:-6]}lora_B.weight"].cuda() @ down.cuda()
        return in_comfyui.sample(in_comfyui.load(floats, torch.float32), clip, 1)

    for name, strength in STRENGTHS.items():
        stock, expected = comfy.sd.load_lora_for_models(model, None, lora, strength, 0)[0], exact(strength)
        paths = {"stock": stock} | {each: make_lean(stock, kernels=each) for each in ("auto", "kitchen")}
        for path, patcher in paths.items():
            latents = sampled(patcher, clip)
            errors = (round(relative_error(*pair), 5) for pair in zip(latents, expected, strict=True))
            row: dict[str, Any] = dict(zip(("video_error", "audio_error"), errors, strict=True))
            row["kept_share"] = round(kept_share(patcher, tensors, lora, strength), 3)
            for place in ("resident", "streamed", "halved", "failing") * (path != "stock"):
                row[f"same_bits_{place}"] = all(map(torch.equal, sampled(patcher, clip, place), latents))
            results[f"{name}, {path}"] = row
