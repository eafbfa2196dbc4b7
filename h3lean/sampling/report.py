"""What a run did, in words for its user."""

from __future__ import annotations

import collections
import logging
import statistics
from collections.abc import Iterable, Iterator, Sized
from dataclasses import replace

from ..geometry import consecutive
from ..plan import Plan, peak_bytes, pool_bytes
from ..units import GIB
from .job import Job
from .moment import Moment
from .tips import tip


class Record:
    """It keeps words and numbers alone, so that it holds no tensor once the run is over."""

    FOREIGN = "another patch's"

    def __init__(self) -> None:
        self.plan: Plan | None = None  # that of the latest forward
        self.notes: list[str] = []
        self.repeats = 0
        self.attention_steps: dict[str, set[float]] = {}
        self.skipped: set[float] = set()  # by our step cache
        self.replayed: set[float] = set()  # from the journal
        self._computed: dict[float, float] = collections.defaultdict(float)  # seconds by step
        self._steps: set[float] = set()
        self._facts: dict[str, str] = {}
        self._described: tuple[int, Plan] | None = None

    def note(self, text: str) -> None:
        """Tell the user, once a run."""
        if text not in self.notes:
            self.notes.append(text)
            logging.getLogger("h3lean").warning("h3lean: %s", text)

    def add(
        self, job: Job, plan: Plan, moment: Moment, seconds: float, attentions: set[str], skipped: bool, repeats: int
    ) -> None:
        """A step may have several forwards. One with no `attentions` was answered by another node."""
        step = _number(moment)
        if self._described != (id(job), plan):
            self.plan, self._described, self._facts = plan, (id(job), plan), _facts(job, plan)
        self._steps.add(step)
        self.repeats += repeats
        if skipped:
            self.skipped.add(step)
        elif attentions:
            self._computed[step] += seconds
        for name in attentions:
            self.attention_steps.setdefault(name, set()).add(step)

    def add_replay(self, moment: Moment) -> None:
        self.replayed.add(_number(moment))

    @property
    def summary(self) -> str:
        """The latest plan, in one line."""
        skips = [f"the step cache skipped steps {_runs(self.skipped)}"] if self.skipped else []
        return "; ".join([*_in_brief(self._facts), *skips, *self.notes])

    def lines(self, card: str, weights: str, patches: Iterable[str], versions: str) -> Iterator[str]:
        """What an artist acts on comes first."""
        facts, computed = self._facts, self._computed
        time = f", {statistics.median(computed.values()):.2f} s a step" if computed else ""
        yield f"{facts['size']}: {count(self._steps, 'step')}{time}"
        if "tip" in facts:
            yield f"Tip: {facts['tip']}"
        yield from (f"Note: {note}" for note in self.notes)
        if self.repeats:
            yield f"Note: memory ran out {count(range(self.repeats), 'time')}, and the step was tried again"
        if self.replayed:
            yield f"Resumed: {count(self.replayed, 'step')} read from disk: {_runs(self.replayed)}"
        yield f"Card: {card}"
        yield f"Model: {weights}"
        yield f"Activations: {facts['activations']}"
        kernels = [f"{name} in {count(steps, 'step')}" for name, steps in self.attention_steps.items()]
        yield f"Attention: {'; '.join(kernels) or 'none ran'}"
        if self.skipped:
            yield f"Step cache: skipped the later blocks in {count(self.skipped, 'step')}: {_runs(self.skipped)}"
        if served := self._steps - self.skipped - self.replayed - computed.keys():
            yield f"Other patch: another node answered {count(served, 'step')} without running the model"
        yield from (f"Other patch: {patch}" for patch in patches)
        yield "For bug reports:"
        yield "Plan: " + "; ".join(facts[name] for name in ("heads", "chunks", "tokens", "rounding") if name in facts)
        yield f"Linear layers: {facts['linears']}"
        yield f"Versions: {versions}"


def summary(job: Job, plan: Plan) -> str:
    return "; ".join(_in_brief(_facts(job, plan)))


def count(things: Sized, noun: str) -> str:
    return f"{len(things)} {noun}{'' if len(things) == 1 else 's'}"


def _number(moment: Moment) -> float:
    return moment.step + 1 if moment.steps else moment.sigma


def _in_brief(facts: dict[str, str]) -> list[str]:
    return [text for name, text in facts.items() if name not in ("size", "tokens", "activations", "tip")]


def _facts(job: Job, plan: Plan) -> dict[str, str]:
    work, gib = job.workload, f"{pool_bytes(job.workload, plan) / GIB:.2f} GiB"
    activations = f"{gib} of working memory, besides the model"
    if work.guests:
        theirs = peak_bytes(work, plan) - peak_bytes(replace(work, guests=()), plan)
        names = " and ".join(guest.name for guest in work.guests)
        activations += f"; removing {names} would save about {theirs / GIB:.2f}"
    facts = {
        "size": str(job.request.clip),
        "tokens": f"{job.tokens:,} tokens in all",
        "activations": activations,
        "memory": f"{job.tokens:,} tokens in {gib} of activations",
        "heads": plan.describe_heads(work.widths.heads),
        "chunks": f"chunks of {plan.chunk:,} and {plan.mlp_chunk:,} tokens",
        "attention": "attention " + " and ".join(sorted({attention.name for attention in job.attentions})),
        "linears": job.backends.describe(job.layers),
    }
    if advice := tip(job.backends.platform, job.attentions, job.tokens):
        facts["tip"] = advice
    if plan.compact and len(work.compact_forms) > 1:
        facts["rounding"] = (
            "attention output held as INT8 to save memory, so results differ slightly from a roomier run"
        )
    return facts


def _runs(steps: set[float]) -> str:
    """Such as 5-7, 9."""
    runs = consecutive(sorted(steps))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
