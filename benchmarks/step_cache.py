"""Twenty steps of the full-size model in ComfyUI with the step cache, against the same without it and against stock.

    python -m benchmarks.step_cache COMFYUI_FOLDER RESULTS.json

Random weights do not settle as real ones do. So the cache measures as usual, but skips the steps that it would in
a published run on the real weights. A run without it is three steps, scaled to twenty.
"""

from __future__ import annotations

import statistics
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from h3lean.bench import in_comfyui, synthetic
from h3lean.bench.measure import StepMeter
from h3lean.geometry import Clip
from h3lean.sampling import step_cache
from h3lean.settings import STEP_CACHE_THRESHOLD, Settings

from .record import Results

CLIP, STEPS, SKIPPED = Clip(864, 480, 124), 20, {4, 5, 6, 8, 9, 10, 12, 13, 14}
MODES = {
    "lean": {},
    "lowest": {"memory": "lowest"},
    "kitchen int8": {"kernels": "kitchen", "attention": "int8"},
}


def sampled(subject: Any, settings: Settings | None, attention: str = "default") -> dict[str, float]:
    """The peak counts from before the run, so that it includes what the cache keeps between steps."""
    meter, peaks, start = StepMeter(torch.device("cuda")), [], torch.cuda.memory_allocated()

    def each_step(*args: Any, **kwargs: Any) -> Any:
        result = meter(*args, **kwargs)
        peaks.append(torch.cuda.max_memory_allocated() - start)
        return result

    cached = settings is not None and settings.step_cache
    with mock.patch.object(step_cache, "may_skip", lambda *args: args[-1].step in SKIPPED):
        subject.sample(CLIP, STEPS if cached else 3, settings, attention, each_step)
    seconds = sum(meter.seconds) if cached else STEPS * statistics.median(meter.seconds)
    return {
        "seconds": round(seconds, 2),
        "kib_a_token": round(max(peaks) / 1024 / (CLIP.tokens + synthetic.TEXT_TOKENS), 2),
    }


if __name__ == "__main__":
    in_comfyui.import_comfyui(Path(sys.argv[1]))
    results = Results(Path(sys.argv[2]))
    model = in_comfyui.ComfySubject(synthetic.checkpoint(synthetic.Recipe(), "cuda"), torch.bfloat16)
    results["stock int8"] = sampled(model, None, "int8")
    for name, choices in MODES.items():
        results[name] = sampled(model, Settings(**choices))
        results[f"{name}, cached"] = sampled(model, Settings(**choices, step_cache=STEP_CACHE_THRESHOLD))
