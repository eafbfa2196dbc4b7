"""A pack of its own for `resume.py` and the tests. It cuts runs short from beside the model, not as a patch on it."""

from __future__ import annotations

import hashlib
import os
import re
import signal
import time
from pathlib import Path
from typing import Any, ClassVar

import comfy.model_management
import folder_paths
import torch

WATCH: dict[str, Any] = {}
TRACE: list[list[str]] = []


def _digest(value: Any) -> str:
    tensors = [each for each in (value if isinstance(value, list | tuple) else [value]) if torch.is_tensor(each)]
    return hashlib.sha256(b"".join(each.float().cpu().numpy().tobytes() for each in tensors)).hexdigest()[:16]


def _before_any_module(module: Any, _: Any) -> None:
    name = type(module).__name__
    WATCH["computed"] += name == "FinalLayer"
    if name != "MiniMaxH3Model":
        return
    WATCH["began"].append(time.perf_counter() - WATCH["start"])
    if len(WATCH["began"]) != WATCH["after"] + 1:
        return
    if WATCH["mishap"] == "kill":
        time.sleep(0.5)  # as if into the next step
        os.kill(os.getpid(), signal.SIGKILL)
    if WATCH["mishap"] == "cancel":
        raise comfy.model_management.InterruptProcessingException
    if WATCH["mishap"] == "error":
        raise RuntimeError("a mishap")


class Node:
    FUNCTION, CATEGORY = "run", "probe"
    INPUTS: ClassVar[dict[str, str]]

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {name: (kind,) for name, kind in cls.INPUTS.items()}}


class ResumeText(Node):
    INPUTS, RETURN_TYPES = {"seed": "INT"}, ("CONDITIONING",)

    def run(self, seed: int) -> tuple[Any, ...]:
        return ([[torch.randn(1, 256 - seed, 64, generator=torch.Generator().manual_seed(seed)), {}]],)


class ResumeWatch(Node):
    """Starts the clock, and brings on a `mishap` once the model has been evaluated `after` times."""

    INPUTS: ClassVar = {"samples": "LATENT", "mishap": "STRING", "after": "INT", "masked": "BOOLEAN", "run": "INT"}
    RETURN_TYPES = ("LATENT",)

    def run(self, samples: dict[str, Any], masked: bool, **plan: Any) -> tuple[Any, ...]:
        if not WATCH:
            torch.nn.modules.module.register_module_forward_pre_hook(_before_any_module)
        if masked:
            video = samples["samples"].unbind()[0]
            samples = {**samples, "noise_mask": torch.linspace(0, 1, video.shape[-1]).expand_as(video[:, :1])}
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        TRACE.clear()
        WATCH.update(plan, began=[], computed=0, start=time.perf_counter())
        return (samples,)


class ResumeOutcome(Node):
    INPUTS, RETURN_TYPES, OUTPUT_NODE = {"samples": "LATENT"}, (), True

    def run(self, samples: dict[str, Any]) -> dict[str, Any]:
        seconds = time.perf_counter() - WATCH["start"]
        if WATCH["mishap"] == "kill in the decode":
            os.kill(os.getpid(), signal.SIGKILL)
        result = {
            "digest": _digest(list(samples["samples"].unbind())),
            "seconds": seconds,
            "peak_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0,
            "computed": WATCH["computed"],
            "began": list(WATCH["began"]),
            "trace": list(TRACE),
        }
        return {"ui": {"result": [result]}}


class ResumeTrace(Node):
    """Digests what goes into and comes out of each module whose name fits `pattern`."""

    INPUTS, RETURN_TYPES = {"model": "MODEL", "pattern": "STRING"}, ("MODEL",)

    def run(self, model: Any, pattern: str) -> tuple[Any, ...]:
        def traced(executor: Any, *args: Any, **kwargs: Any) -> Any:
            hooks = []
            for name, module in model.model.diffusion_model.named_modules():
                if name and re.fullmatch(pattern, name):
                    hooks.append(module.register_forward_pre_hook(_tracer(f"the input of {name}")))
                    hooks.append(module.register_forward_hook(_tracer(f"the output of {name}")))
            try:
                return executor(*args, **kwargs)
            finally:
                for hook in hooks:
                    hook.remove()

        model = model.clone()
        model.add_wrapper("outer_sample", traced)
        return (model,)


def _tracer(label: str) -> Any:
    return lambda _, *values: TRACE.append([label, _digest(values[-1])])


class ResumePatch(Node):
    """Scales a block's result by the number in `input/gain.txt`, which no widget names, and perhaps by a count."""

    INPUTS, RETURN_TYPES = {"model": "MODEL", "counts": "BOOLEAN"}, ("MODEL",)

    def run(self, model: Any, counts: bool) -> tuple[Any, ...]:
        state = {"calls": 0}

        def anew(executor: Any, *args: Any, **kwargs: Any) -> Any:
            state.update(calls=0, gain=float(Path(folder_paths.get_input_directory(), "gain.txt").read_text()))
            return executor(*args, **kwargs)

        def patch(args: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
            state["calls"] += counts
            return {"img": extra["original_block"](args)["img"] * (state["gain"] + state["calls"])}

        model = model.clone()
        model.add_wrapper("outer_sample", anew)
        model.set_model_patch_replace(patch, "dit", "double_block", 0)
        return (model,)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in Node.__subclasses__()}
