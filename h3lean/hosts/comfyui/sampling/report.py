"""What a run did: on the nearest h3lean node after each step, and in the console at its end."""

from __future__ import annotations

import collections
import logging
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from comfy.ldm.minimax import model as h3

from ....progress import shown_by
from ....sampling.attention import AttentionChoice
from ....sampling.engine import Engine, Job
from ....units import GIB
from ...modules import has_own_forward
from ..display import show_on_model_node
from ..environment import pack_of


class RunReport:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._seconds: dict[float, float] = {}  # by step, of which each may have several forwards
        self._attention_steps: dict[str, set[float]] = {}
        self._running = False
        self.text = ""

    @contextmanager
    def run(self) -> Iterator[None]:
        """A run that fails or is cancelled reports the steps that it finished."""
        self.engine.start_run()
        self._seconds, self._attention_steps, self._running, self.text = {}, {}, True, ""
        try:
            with shown_by(show_on_model_node):
                yield
        finally:
            self._running = False
            if self.text:
                logging.getLogger("h3lean").info("h3lean: run report\n  %s", self.text.replace("\n", "\n  "))

    @contextmanager
    def forward(
        self, step: float, patcher: Any, job: Job, choice: AttentionChoice, options: dict[str, Any]
    ) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if not self._running:
            return
        self._seconds[step] = self._seconds.get(step, 0) + time.perf_counter() - start
        for name in choice.picked or ["another patch's"]:
            self._attention_steps.setdefault(name, set()).add(step)
        self.text = "\n".join(self._lines(patcher, job, options))
        show_on_model_node(self.text)

    def _lines(self, patcher: Any, job: Job, options: dict[str, Any]) -> Iterator[str]:
        assert self.engine.plan
        facts = job.facts(self.engine.plan)
        seconds, attention = statistics.median(self._seconds.values()), self._attention_steps.items()
        yield f"{job.tokens:,} tokens, {job.clip}: {_count(self._seconds, 'step')}, {seconds:.2f} s a step"
        yield f"Activations: {self.engine.plan.peak_bytes / GIB:.2f} GiB planned"
        lora = f"; {len(patcher.patches)} have a LoRA or patch" if patcher.patches else ""
        yield (
            f"Weights: {patcher.loaded_size() / GIB:.2f} of {patcher.model_size() / GIB:.2f} GiB cached on "
            f"{patcher.load_device}, as spare memory allows{lora}"
        )
        yield "Plan: " + "; ".join(facts[name] for name in ("heads", "chunks", "rounding") if name in facts)
        yield "Attention: " + "; ".join(f"{name} in {_count(steps, 'step')}" for name, steps in attention)
        yield f"Linear layers: {facts['linears']}"
        for patch in _other_patches(patcher, options, "from another node" in self._attention_steps):
            yield f"Other patch: {patch}"
        if self.engine.repeats:
            yield f"Note: memory ran out, and {_count(range(self.engine.repeats), 'forward')} had to be repeated"
        yield from (f"Note: {note}" for note in self.engine.notes)


def _count(things: Any, noun: str) -> str:
    return f"{len(things)} {noun}{'' if len(things) == 1 else 's'}"


def _other_patches(patcher: Any, options: dict[str, Any], override_ran: bool) -> Iterator[str]:
    if override := options.get("optimized_attention_override"):
        effect = "replaces ours" if override_ran else "never ran"
        yield f"{_pack_name(override)} sets an attention kernel, which {effect}"
    found = collections.defaultdict(list)
    for slot, patch in options.get("patches_replace", {}).get("dit", {}).items():
        found[f"{_pack_name(patch)} wraps"].append(slot)
    for block in patcher.model.diffusion_model.blocks:
        parts = {"forward": (block, h3.DiTBlock), "attention": (block.attn, h3.Attention), "MLP": (block.mlp, h3.MLP)}
        for name, (module, stock) in parts.items():
            if has_own_forward(module) or type(module).forward is not stock.forward:
                found[f"{_pack_name(module.forward)} replaces the {name} of"].append(block)
    yield from (f"{action} {_count(blocks, 'block')}" for action, blocks in found.items())


def _pack_name(function: Any) -> str:
    pack = pack_of(getattr(function, "func", function))
    return pack.name if pack else "another node"
