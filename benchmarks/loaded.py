"""A whole step of one file through `h3lean.load_transformer`, against our step in ComfyUI.

    python -m benchmarks.loaded COMFYUI_FOLDER MODEL_FILE RESULTS.json [WIDTHxHEIGHTxFRAMES]

Both models stay on the card, and take turns, so that the card's temperature favours neither.
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch

import h3lean
from h3lean.bench import in_comfyui, synthetic
from h3lean.bench.measure import StepMeter
from h3lean.cli.main import clip as parse_clip
from h3lean.geometry import Clip
from h3lean.units import GIB

from .packing import scene_inputs
from .record import Results

WARM_UP = Clip(256, 256, 22)


def main(comfyui: Path, file: Path, output: Path, clip: Clip) -> None:
    in_comfyui.import_comfyui(comfyui)
    import comfy.utils
    from comfy.patcher_extension import WrappersMP

    from h3lean.hosts.comfyui.sampling.model import make_lean

    results, device = Results(output), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    loading = StepMeter(device)
    model = loading(h3lean.load_transformer, file)
    sizes = {"file_gib": round(file.stat().st_size / GIB, 2), "peak_gib": round(loading.peak_bytes / GIB, 2)}
    results["loading"] = {"seconds": round(loading.seconds[0], 1), **sizes}

    meters = {"comfyui": StepMeter(device), "load_transformer": StepMeter(device)}
    patcher = in_comfyui.load(comfy.utils.load_torch_file(str(file)), torch.bfloat16)
    patcher.add_wrapper(WrappersMP.APPLY_MODEL, meters["comfyui"])
    patcher = make_lean(patcher)
    for each in (WARM_UP, clip, clip):
        meters["load_transformer"](model, **scene_inputs(model, each, "text"))
        in_comfyui.sample(patcher, each, 1)

    results["tokens"] = clip.tokens + synthetic.TEXT_TOKENS
    results["seconds"] = seconds = {name: [round(each, 4) for each in meters[name].seconds[1:]] for name in meters}
    results["plans"] = [patcher.get_attachment("h3lean").run.record.summary, model.h3lean.report]
    results["ratio"] = round(min(seconds["load_transformer"]) / min(seconds["comfyui"]), 4)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), parse_clip([*sys.argv[4:], "1344x768x124"][0]))
