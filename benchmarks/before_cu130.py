"""Four blocks with comfy-kitchen's CUDA backend off, as ComfyUI leaves it on any torch before cu130.

TRITON_CACHE_DIR=EMPTY_FOLDER python -m benchmarks.before_cu130 COMFYUI_FOLDER RESULTS.json
"""

from __future__ import annotations

import statistics
import sys
from pathlib import Path

import comfy_kitchen
import torch

from h3lean.bench import in_comfyui, synthetic
from h3lean.bench.measure import StepMeter
from h3lean.geometry import Clip
from h3lean.settings import Settings
from h3lean.units import GIB

from .record import Results

CLIP, OTHER_CLIP = Clip(864, 480, 124), Clip(960, 544, 73)

if __name__ == "__main__":
    in_comfyui.import_comfyui(Path(sys.argv[1]))
    results = Results(Path(sys.argv[2]))
    model = in_comfyui.ComfySubject(synthetic.checkpoint(synthetic.Recipe(blocks=4), "cuda"), torch.bfloat16)
    comfy_kitchen.registry.disable("cuda")
    ours = Settings(kernels="kitchen")
    for name, clip, settings in (("stock", CLIP, None), ("lean", CLIP, ours), ("lean", OTHER_CLIP, ours)):
        meter = StepMeter(torch.device("cuda"))
        model.sample(clip, 5, settings, "default", meter)
        results[f"{name}, {clip}"] = {
            "first_seconds": round(meter.seconds[0], 2),
            "seconds": round(statistics.median(meter.seconds[1:]), 4),
            "report": model.report,
        }
        meter = StepMeter(torch.device("cuda"))
        model.sample(clip, 1, settings, "default", meter)
        results[f"{name}, {clip}, GiB"] = round(meter.peak_bytes / GIB, 2)
