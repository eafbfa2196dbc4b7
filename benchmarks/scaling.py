"""A 50-block step at 93,312 tokens on several cards, modelled from one; and what sharing costs, measured.

    python -m benchmarks.scaling RESULTS.json

Each shard of the real schedule is timed with the card to itself. Its copies, with their real sizes and
order, are then replayed on each kind of link. The middle blocks of four stand for the other 46.
"""

from __future__ import annotations

import collections
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import h3lean
from h3lean.bench import synthetic
from h3lean.bench.in_diffusers import inputs, load, twin
from h3lean.bench.measure import StepMeter
from h3lean.bench.modes import MODES
from h3lean.geometry import Clip
from h3lean.parallel import cards, placement, probe
from h3lean.parallel.schedule import ShardedSchedule
from h3lean.sampling.schedule import Schedule
from h3lean.settings import Settings
from h3lean.units import GIB

from . import published
from .timeline import LINKS, MAIN, Link, Recorder, Timeline, replay

CLIP, TEXT_TOKENS, BLOCKS = Clip(1280, 800, 311), 276, 4
DEVICE = torch.device("cuda", 0)
MODELLED = [
    *(("lean", count, split, list(LINKS)) for split in ("auto", "heads") for count in (2, 3, 4)),
    *((mode, count, "auto", ["PCIe 5"]) for mode in ("kitchen-int8", "sol") for count in (2, 4)),
]
MEASURED = ["lean", "lowest", "kitchen-int8", "sol"]


class Case:
    """The model with one choice of settings, planned as if its shards were cards on `link`."""

    def __init__(self, model: Any, settings: Settings, link: Link = LINKS["PCIe 5"]) -> None:
        self.model, self.link = h3lean.optimize(twin(model), **vars(settings)), link
        self.arguments, self.blocks = inputs(model, CLIP, TEXT_TOKENS), self.model.transformer_blocks
        with mock.patch.object(cards, "link_between", lambda *_: link.gigabytes):
            self.step(blocks=1)
        self.plan = self.model.h3lean.run.record.plan
        self.kind = ShardedSchedule if settings.devices != "disabled" else Schedule

    def step(self, blocks: int = BLOCKS) -> tuple[Any, float]:
        self.model.transformer_blocks, meter = self.blocks[:blocks], StepMeter(DEVICE)
        with mock.patch.object(placement, "is_direct", lambda *_: not self.link.staged):
            return meter(self.model, **self.arguments, return_dict=False), meter.seconds[0]

    @contextmanager
    def around_blocks(self, call: Any) -> Iterator[None]:
        add_block = self.kind.add_block_
        with mock.patch.object(self.kind, "add_block_", lambda *args: (call(), add_block(*args), call())):
            yield

    def queueing_ms(self) -> float:
        """The host's time for a block. No number of cards can be faster."""
        times: list[float] = []
        with self.around_blocks(lambda: times.append(time.perf_counter())):
            self.step(blocks=1)
        return 1000 * (times[1] - times[0])

    def timeline(self) -> Timeline:
        recorder, edges = Recorder(), iter(range(2 * BLOCKS))
        with (
            mock.patch.object(placement, "LocalTransport", lambda devices, _: recorder.transport(devices)),
            self.around_blocks(lambda: recorder.note("event", MAIN, f"edge {next(edges)}")),
        ):
            self.step()
        recorder.note("event", MAIN, "end")
        return recorder.timeline()

    def peaks(self) -> list[float]:
        """GiB that each shard allocates at most. Each has a stream of its own."""
        torch.cuda.memory._record_memory_history(context=None, stacks="python")
        self.step(blocks=1)
        events = torch.cuda.memory._snapshot()["device_traces"][0]
        torch.cuda.memory._record_memory_history(None)
        held, peaks = collections.Counter(), collections.Counter()
        for event in events:
            held[event["stream"]] += {"alloc": 1, "free_completed": -1}.get(event["action"], 0) * event["size"]
            peaks[event["stream"]] = max(peaks[event["stream"]], held[event["stream"]])
        return [round(peak / GIB, 3) for peak in peaks.values()]


def step_seconds(timeline: Timeline, link: Link, queueing_ms: float = 0) -> float:
    marks = replay(timeline, link)
    block = (marks[f"edge {2 * BLOCKS - 2}"] - marks["edge 2"]) / (BLOCKS - 2)
    return (marks["end"] - BLOCKS * block + 50 * max(block, queueing_ms)) / 1000


def one_block(timeline: Timeline) -> dict[str, list[float]]:
    first, last = (timeline.index(("event", MAIN, f"edge {edge}")) for edge in (2, 2 * BLOCKS - 2))
    work, sent = collections.Counter(), collections.Counter()
    for kind, stream, *rest in timeline[first:last]:
        if kind == "work" and stream:
            work[stream[0]] += rest[0] / (BLOCKS - 2)
        elif kind == "copy":
            sent[stream] += rest[1] / (BLOCKS - 2) / 1e6
    return {name: [round(each[shard], 1) for shard in sorted(work)] for name, each in (("ms", work), ("MB sent", sent))}


def shared(mode: str, count: int, split: str) -> Settings:
    return replace(MODES[mode].settings, devices=[DEVICE] * count, split=split)


def modelled(model: Any) -> Iterator[dict[str, Any]]:
    alone: dict[str, float] = {}
    for mode, count, split, links in MODELLED:
        if mode not in alone:
            alone[mode] = step_seconds(Case(model, MODES[mode].settings).timeline(), LINKS["PCIe 5"])
        timelines: dict[Any, Timeline] = {}
        for name in links:
            case = Case(model, shared(mode, count, split), LINKS[name])
            shards = tuple((shard.tokens, shard.groups) for shard in case.plan.shards)
            timelines[shards] = timeline = timelines.get(shards) or case.timeline()
            queueing = case.queueing_ms()
            seconds = step_seconds(timeline, case.link, queueing)
            yield {
                "mode": mode,
                "cards": count,
                "split": split,
                "link": name,
                "speedup": round(alone[mode] / seconds, 2),
                "seconds": [round(alone[mode], 2), round(seconds, 2)],
                "queueing ms": round(queueing, 1),
                **one_block(timeline),
                "tokens and heads": [[shard.tokens, shard.heads] for shard in case.plan.shards],
                "rounds": len(case.plan.shards[0].groups),
            }


def measured(model: Any) -> Iterator[dict[str, Any]]:
    """Four shards at once on the one card, after the unshared step."""
    for mode in MEASURED:
        alone = Case(model, MODES[mode].settings)
        (expected, before), (peak,) = alone.step(), alone.peaks()
        for split in ("heads", "blocks"):
            together = Case(model, shared(mode, 4, split))
            actual, seconds = together.step()
            yield {
                "mode": mode,
                "split": split,
                "identical": all(map(torch.equal, actual, expected)),
                "seconds": [round(before, 3), round(seconds, 3)],
                "peak GiB alone": peak,
                "peak GiB": together.peaks(),
                "planned GiB": [round(shard.plan.peak_bytes / GIB, 3) for shard in together.plan.shards],
            }


def main(output: Path) -> None:
    model = load(synthetic.checkpoint(synthetic.Recipe(blocks=BLOCKS), DEVICE), torch.bfloat16)
    results: dict[str, Any] = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    results["probed speed"] = round(probe.measure(DEVICE)[0], 2)
    for name, rows in (("check", published.speedups()), ("measured", measured(model)), ("modelled", modelled(model))):
        for row in rows:
            print(json.dumps(row), flush=True)
            results.setdefault(name, []).append(row)
            output.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
