"""Nodes that say in the server's log when they work, to show what a checkpoint skipped."""

from __future__ import annotations

import hashlib
import logging
from pathlib import Path
from typing import Any

import torch


def digest(value: Any) -> str:
    """Of every bit, type and shape in a latent or conditioning."""
    if isinstance(value, torch.Tensor):
        value = value.dtype, value.shape, value.cpu().double().numpy().tobytes()
    elif isinstance(value, dict):
        value = sorted((name, digest(item)) for name, item in value.items())
    elif isinstance(value, list | tuple) or hasattr(value, "unbind"):
        value = type(value).__name__, [digest(item) for item in getattr(value, "tensors", value)]
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def input_file(name: str) -> Path:
    import folder_paths

    return Path(folder_paths.get_annotated_filepath(name))


class Witness:
    FUNCTION, CATEGORY = "run", "probe"
    INPUTS: Any

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {name: (kind,) for name, kind in cls.INPUTS}}


class Fingerprinted(Witness):
    @classmethod
    def IS_CHANGED(cls, **_: Any) -> str:
        return "steady"


class ProbeCLIP(Fingerprinted):
    """A text encoder whose output is noise, seeded by all that it is given."""

    INPUTS, RETURN_TYPES = (), ("CLIP",)

    def run(self) -> tuple[Any, ...]:
        logging.info("probe: encoder loaded")
        return (self,)

    def tokenize(self, text: str, **media: Any) -> int:
        return int(digest([text, media]), 16)

    def encode_from_tokens_scheduled(self, seed: int) -> list[Any]:
        logging.info("probe: encoded")
        states = torch.randn(1, 8, 64, generator=torch.Generator().manual_seed(seed))
        return [[states, {"pooled_output": None, "minimax_token_tags": torch.ones(8, dtype=torch.long)}]]


class ProbeSteps(Fingerprinted):
    INPUTS, RETURN_TYPES = (("model", "MODEL"),), ("MODEL",)

    def run(self, model: Any) -> tuple[Any, ...]:
        def step(executor: Any, *args: Any, **kwargs: Any) -> Any:
            logging.info("probe: sampled")
            return executor(*args, **kwargs)

        model = model.clone()
        model.add_wrapper("apply_model", step)
        return (model,)


class ProbeScale(Witness):
    """Scales a latent by the number in `input/scale.txt`, which no widget names."""

    INPUTS, RETURN_TYPES = (("samples", "LATENT"),), ("LATENT",)

    def run(self, samples: dict[str, Any]) -> tuple[Any, ...]:
        return ({"samples": samples["samples"] * float(input_file("scale.txt").read_text())},)


class ProbeAlways(ProbeScale):
    @classmethod
    def IS_CHANGED(cls, **_: Any) -> float:
        return float("nan")


class ProbeNotIdempotent(ProbeScale):
    NOT_IDEMPOTENT = True


class ProbeMeddle(Fingerprinted):
    """Changes an input image, as a user might in the middle of a run."""

    INPUTS, RETURN_TYPES = (("samples", "LATENT"), ("name", "STRING")), ("LATENT",)

    def run(self, samples: dict[str, Any], name: str) -> tuple[Any, ...]:
        with input_file(f"{name}.png").open("ab") as file:
            file.write(b"more")
        return (samples,)


class ProbeExpand(Witness):
    """Unfolds into a checkpoint at run time, as loop nodes do."""

    INPUTS, RETURN_TYPES = (("width", "INT"),), ("LATENT",)

    def run(self, width: int) -> dict[str, Any]:
        from comfy_execution.graph_utils import GraphBuilder

        graph = GraphBuilder()
        empty = graph.node("EmptyMiniMaxH3LatentAV", width=width, height=32, length=5)
        return {"result": (graph.node("H3LeanCheckpoint", value=empty.out(0)).out(0),), "expand": graph.finalize()}


class ProbeDigest(Witness):
    INPUTS, RETURN_TYPES, OUTPUT_NODE = (("value", "*"),), (), True

    def run(self, value: Any) -> dict[str, Any]:
        logging.info("probe: digested")
        return {"ui": {"digest": [digest(value)]}}


class ProbeSink(ProbeDigest):
    def run(self, value: Any) -> dict[str, Any]:
        return {"ui": {}}


WITNESSES = (
    ProbeDigest,
    ProbeSink,
    ProbeCLIP,
    ProbeSteps,
    ProbeScale,
    ProbeAlways,
    ProbeNotIdempotent,
    ProbeMeddle,
    ProbeExpand,
)
