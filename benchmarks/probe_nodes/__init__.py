"""Nodes that stand in for the text encoder and the decoder, so that a server can be measured with no real weights."""

from __future__ import annotations

import gc
import hashlib
import time
from typing import Any, ClassVar

import psutil
import torch

from .faults import FAULTS
from .scenes import ProbeClock, ProbeCudnn, ProbeStill, conditioning
from .vaes import ProbeVAELoader
from .witnesses import WITNESSES

STEPS: list[dict[str, float]] = []


def _reset_peak(x: torch.Tensor) -> int:
    if not x.is_cuda:
        return 0
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


class ProbeInputs:
    """Seeded conditioning, and the model with a stopwatch. `out_of_memory_at` fails that block call, once."""

    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL", "CONDITIONING"), "run", "probe"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL",), "out_of_memory_at": ("INT",), "run": ("INT",), "scene": ("STRING",)}}

    def run(self, model: Any, out_of_memory_at: int, run: int, scene: str) -> tuple[Any, ...]:
        calls = 0

        def timed(executor: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            before = _reset_peak(x)
            start = time.perf_counter()
            result = executor(x, *args, **kwargs)
            result.sum().item()
            seconds = round(time.perf_counter() - start, 4)
            peak = torch.cuda.max_memory_allocated() - before if x.is_cuda else 0
            STEPS.append({"seconds": seconds, "peak_bytes": peak, "resident_weights": model.loaded_size()})
            return result

        def exhaust(args: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
            nonlocal calls
            result, calls = extra["original_block"](args), calls + 1
            if calls == out_of_memory_at:
                if not args["img"].is_cuda:
                    raise torch.OutOfMemoryError
                args["img"].new_empty(2**40)
            return result

        STEPS.clear()
        model = model.clone()
        model.add_wrapper("predict_noise", timed)
        if out_of_memory_at:
            model.set_model_patch_replace(exhaust, "dit", "double_block", 1)
        return model, conditioning(scene, model.model.diffusion_model.condition_proj.in_features)


class ProbeResult:
    RETURN_TYPES: ClassVar = ()
    FUNCTION, CATEGORY, OUTPUT_NODE = "run", "probe", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"samples": ("LATENT",)}}

    def run(self, samples: dict[str, Any]) -> dict[str, Any]:
        values = torch.cat([stream.float().flatten().cpu() for stream in samples["samples"].unbind()])
        digest = hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16]
        sample = values[:: len(values) // 2000 + 1].tolist()
        gc.collect()  # ComfyUI does so every ten seconds, and until then dropped models linger
        memory = {"ram_mib": psutil.Process().memory_info().rss >> 20, "torch_mib": torch.cuda.memory_allocated() >> 20}
        return {"ui": {"result": [{"sha256": digest, "sample": sample, "steps": list(STEPS), "memory": memory}]}}


NODES = ProbeInputs, ProbeResult, ProbeVAELoader, ProbeStill, ProbeClock, ProbeCudnn, *WITNESSES, *FAULTS
NODE_CLASS_MAPPINGS = {node.__name__: node for node in NODES}
