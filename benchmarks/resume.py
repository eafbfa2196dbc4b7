"""Resuming in real servers: the bits after a kill, the cost of keeping steps, and the time of a replay.

    python -m benchmarks.resume COMFYUI_FOLDER SCRATCH_FOLDER RESULTS.json

It also names the first module in which the first prompt after a start, a load or a LoRA differs from the next,
with and without h3lean. Without a GPU it runs on miniature models, which only shows that it works.
"""

from __future__ import annotations

import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from h3lean.bench import synthetic
from h3lean.geometry import Clip

from .comfy_server import RUNS, Graph, Patch, Server, lean, lora, serve, write_model
from .record import Results

ON_GPU = torch.cuda.is_available()
SMALL, USUAL, LONGEST = (
    (Clip(448, 256, 39), Clip(864, 480, 124), Clip(1344, 768, 362)) if ON_GPU else [Clip(64, 32, 5)] * 3
)
BLOCKS = 3
RESUMING = tuple(lean(resume=True))


@dataclass(frozen=True)
class Job:
    patches: Sequence[Patch] = RESUMING
    model: str = "few"
    clip: Clip = SMALL
    steps: int = 8
    seed: int = 0
    sampler: str = "res_multistep"
    negative: int = 0  # the seed of a negative prompt, for CFG
    masked: bool = False

    @property
    def undisturbed(self) -> Job:
        off = [(kind, {**inputs, "resume": False} if "resume" in inputs else inputs) for kind, inputs in self.patches]
        return replace(self, patches=off)

    def graph(self, mishap: str = "", after: int = 0) -> Graph:
        graph = Graph()
        add = graph.add
        model = add("UNETLoader", unet_name=f"{self.model}.safetensors", weight_dtype="default")
        for kind, inputs in self.patches:
            model = add(kind, model=model, **inputs)
        text = add("ResumeText", seed=0)
        if self.negative:
            guider = add("CFGGuider", model=model, positive=text, negative=add("ResumeText", seed=self.negative), cfg=3)
        else:
            guider = add("BasicGuider", model=model, conditioning=text)
        watch = {"mishap": mishap, "after": after, "masked": self.masked, "run": next(RUNS)}
        samples = add(
            "SamplerCustomAdvanced",
            "sampler",
            noise=add("RandomNoise", noise_seed=self.seed),
            guider=guider,
            sampler=add("KSamplerSelect", sampler_name=self.sampler),
            sigmas=add("BasicScheduler", model=model, scheduler="simple", steps=self.steps, denoise=1.0),
            latent_image=add("ResumeWatch", samples=graph.empty(self.clip), **watch),
        )
        add("ResumeOutcome", "end", samples=samples)
        return graph

    def run(self, server: Server) -> dict[str, Any]:
        outputs = server.run(self.graph())
        if "failed" in outputs:
            raise RuntimeError(outputs["failed"])
        return outputs["end"]["result"][0]

    def cut_short(self, server: Server, after: int, mishap: str = "cancel") -> None:
        try:
            outcome = server.run(self.graph(mishap, after)).get("failed", "it finished")
        except OSError:
            outcome = "killed"
        if outcome.strip() != {"cancel": "execution_interrupted", "error": "a mishap"}.get(mishap, "killed"):
            raise RuntimeError(outcome)


@contextmanager
def serving(comfyui: Path, base: Path, *flags: str) -> Iterator[Server]:
    (base / "custom_nodes").mkdir(parents=True, exist_ok=True)
    shutil.copy2(Path(__file__).with_name("resume_nodes.py"), base / "custom_nodes")
    with serve(comfyui, base, *flags) as server:
        yield server


def write_models(base: Path) -> None:
    """The LoRA reaches the float layers of the modulation too."""
    recipe, device = (synthetic.Recipe(), "cuda") if ON_GPU else (synthetic.MINIATURE, "cpu")
    few, one = (synthetic.checkpoint(replace(recipe, blocks=blocks), device) for blocks in (BLOCKS, 1))
    files = {
        "diffusion_models/few": few,
        "diffusion_models/one": one,
        "loras/few": synthetic.lora(few, (*synthetic.LINEARS, "adaln_proj.linear"), 16),
    }
    with ThreadPoolExecutor() as writers:
        list(writers.map(lambda name: write_model(base, *name.split("/"), files[name]), files))


def after_a_kill(comfyui: Path, base: Path, job: Job) -> dict[str, Any]:
    """The killed prompt is a later one of its server, and the resumed one the first of the next."""
    with serving(comfyui, base) as server:
        expected = [job.undisturbed.run(server)["digest"] for _ in range(2)]
        job.cut_short(server, 5, "kill")
    with serving(comfyui, base) as server:
        resumed = job.run(server)
    return {
        "same bits as the first and second undisturbed run": [resumed["digest"] == each for each in expected],
        "steps": job.steps,
        "finished before the kill": 5,
        "computed after it": resumed["computed"],
    }


def first_differences(comfyui: Path, base: Path, patches: list[Patch], pattern: str) -> dict[str, str]:
    last = [*patches, ("ResumeTrace", {"pattern": pattern})]
    job = Job(last, "one", Clip(64, 64, 5), steps=1)
    jobs = {
        "a start": job,
        "another model's load": replace(job, model="few"),
        "a LoRA": replace(job, model="few", patches=lora("few") + last),
    }
    found = {}
    with serving(comfyui, base) as server:
        for event, each in jobs.items():
            first, second = ([*run["trace"], ["the result", run["digest"]]] for run in map(each.run, [server] * 2))
            differing = (one[0] for one, other in zip(first, second, strict=False) if one != other)
            found[f"after {event}"] = next(differing, "nothing differs")
    return found


def costs(comfyui: Path, base: Path, wait_for_the_card: Callable[[], Any]) -> dict[str, Any]:
    long, usual = Job(model="one", clip=LONGEST, steps=20), Job(clip=USUAL, steps=20)
    with serving(comfyui, base) as server:
        replace(usual, steps=2).run(server)
        long.cut_short(server, 19)
        wait_for_the_card()
        replayed = long.run(server)
        replace(usual, steps=2, seed=9).run(server)
        pairs = [
            [job.run(server) for job in (each.undisturbed, each)]
            for each in (replace(usual, seed=n) for n in (1, 2, 3))
        ]
    off, on = (statistics.median(run["seconds"] for run in runs) for runs in zip(*pairs, strict=True))
    return {
        "replay": {
            "clip": str(LONGEST),
            "seconds for 19 steps": replayed["began"][19],
            "computed": replayed["computed"],
        },
        "keeping": {
            "job": f"{USUAL}, 20 steps, {BLOCKS} blocks",
            "seconds without": off,
            "seconds with": on,
            "added seconds, which do not grow with the blocks": on - off,
            "peak bytes without and with": [run["peak_bytes"] for run in pairs[-1]],
        },
    }


def measure(comfyui: Path, scratch: Path, results: dict[str, Any]) -> None:
    def lane(name: str, work: Callable[..., Any], *args: Any) -> tuple[str, Any]:
        base = scratch / "resume" / name
        base.mkdir()
        (base / "models").symlink_to(scratch / "resume" / "models")
        try:
            return name, work(comfyui, base, *args)
        except Exception as error:
            return name, {"failed": repr(error), "log": (base / "server.log").read_text(encoding="utf-8")[-2000:]}

    start = time.perf_counter()
    shutil.rmtree(scratch / "resume", ignore_errors=True)
    write_models(scratch / "resume")
    with ThreadPoolExecutor(5 if ON_GPU else 1) as pool:
        others = [
            pool.submit(lane, "killed", after_a_kill, Job()),
            pool.submit(lane, "killed with a LoRA", after_a_kill, Job([*lora("few"), *RESUMING])),
            pool.submit(lane, "first difference in stock", first_differences, [], ".*"),
            # A hook on a layer of the blocks would take that layer out of our hands.
            pool.submit(lane, "first difference with h3lean", first_differences, lean(), "token_ref.*|.*adaln_proj"),
        ]
        for finished in as_completed([*others, pool.submit(lane, "costs", costs, lambda: wait(others))]):
            name, result = finished.result()
            results[name] = result
    results["seconds in all"] = round(time.perf_counter() - start)


if __name__ == "__main__":
    comfyui_folder, scratch_folder, output = (Path(argument).resolve() for argument in sys.argv[1:])
    measure(comfyui_folder, scratch_folder, Results(output))
