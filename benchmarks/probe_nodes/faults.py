"""Real failed allocations at chosen places, and memory as the driver counts it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .witnesses import Witness, digest


class Failing(TorchDispatchMode):
    """Counts the operations that allocate on the card. In one of them, an allocation really fails."""

    def __init__(self, at: int = 0) -> None:
        super().__init__()
        self.at, self.count = at, 0

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        on_card = type(result) is torch.Tensor and result.is_cuda == torch.cuda.is_available()
        if on_card and not any(each.alias_info for each in operation._schema.returns):
            self.count += 1
            if self.count == self.at:
                logging.info("probe: failing in %s", operation)
                if not result.is_cuda:
                    raise torch.OutOfMemoryError
                result.new_empty(2**38)
        return result


class ProbeFailingModel(Witness):
    """Fails the allocation with this number in that step's forward, counting both from 1."""

    INPUTS, RETURN_TYPES = (("model", "MODEL"), ("step", "INT"), ("allocation", "INT")), ("MODEL",)

    def run(self, model: Any, step: int, allocation: int) -> tuple[Any, ...]:
        modes: list[Failing] = []

        def forward(executor: Any, *args: Any, **kwargs: Any) -> Any:
            modes.append(Failing(allocation if len(modes) + 1 == step else 0))
            with modes[-1]:
                result = executor(*args, **kwargs)
            logging.info("probe: %d allocations", modes[-1].count)
            return result

        model = model.clone()
        model.add_wrapper("diffusion_model", forward)
        return (model,)


class ProbeFailingVAE(Witness):
    """Decodes and encodes undisturbed, and then with a failure at each of `places` spread over the work."""

    INPUTS, RETURN_TYPES, OUTPUT_NODE = (("vae", "VAE"), ("places", "INT")), (), True

    def run(self, vae: Any, places: int) -> dict[str, Any]:
        latent = torch.randn(1, 24, 12, 16, 28, generator=torch.Generator().manual_seed(0))
        frames = vae.decode(latent)[0, :22]
        work = {"decode": lambda: vae.decode(latent), "encode": lambda: vae.encode(frames)}
        return {"ui": {name: _same_bits(each, places) for name, each in work.items()}}


def _same_bits(work: Callable[[], Any], places: int) -> list[bool]:
    def under(mode: Failing) -> str:
        with mode:
            return digest(work())

    work()
    expected = under(whole := Failing())
    return [under(Failing(whole.count * (2 * place + 1) // (2 * places))) == expected for place in range(places)]


class ProbeDriver(Witness):
    """Logs the most that the card holds during the last forward: in all, and above what it held before."""

    INPUTS, RETURN_TYPES = (("model", "MODEL"),), ("MODEL",)

    def run(self, model: Any) -> tuple[Any, ...]:
        def step(executor: Any, x: torch.Tensor, sigma: Any, *args: Any, **kwargs: Any) -> Any:
            if sigma[0] > args[3]["sample_sigmas"][-2] or not x.is_cuda:
                return executor(x, sigma, *args, **kwargs)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            (before, total), done = torch.cuda.mem_get_info(), threading.Event()
            free = [before]

            def watch() -> None:
                while not done.wait(0.002):
                    free.append(torch.cuda.mem_get_info(x.device)[0])

            threading.Thread(target=watch).start()
            try:
                result = executor(x, sigma, *args, **kwargs)
                torch.cuda.synchronize()
            finally:
                done.set()
            logging.info("probe: driver %d %d", total - min(free), before - min(free))
            return result

        model = model.clone()
        model.add_wrapper("apply_model", step)
        return (model,)


FAULTS = ProbeFailingModel, ProbeFailingVAE, ProbeDriver
