"""VSA's error against float32, beside that of ComfyUI's node.

python -m benchmarks.vsa COMFYUI_FOLDER RESULTS.json
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from h3lean import Sparse
from h3lean.backends import select
from h3lean.bench import in_comfyui, synthetic
from h3lean.compare import relative_error
from h3lean.geometry import Clip

from .record import Results

CLIP = Clip(1344, 768, 124)


def errors(results: dict[str, Any], density: float) -> None:
    from comfy_extras.nodes_sparse_attention import BlockSparseAttention

    from h3lean.hosts.comfyui.sampling.model import make_lean

    tensors = synthetic.checkpoint(synthetic.Recipe(blocks=2, gated=True), "cuda")
    reference = make_lean(
        in_comfyui.load(synthetic.in_float32(tensors), torch.float32), sparse=Sparse("vsa", density, "all")
    )
    with mock.patch.object(select, "_sparse_kernel", lambda *_: "torch"):
        exact = in_comfyui.sample(reference, CLIP, 1)
    model, selection = (
        in_comfyui.load(synthetic.as_stored(tensors), torch.bfloat16),
        {"selection": "vsa", "keep_percent": 100 * density},
    )
    [hosts] = BlockSparseAttention.execute(model, selection, 0.0, 1.0).args
    ours = {"lean": {}, "kitchen": {"kernels": "kitchen"}, "kitchen lowest": {"kernels": "kitchen", "memory": "lowest"}}
    for name, patcher in {"stock": hosts, **{name: make_lean(hosts, **each) for name, each in ours.items()}}.items():
        video, audio = map(relative_error, in_comfyui.sample(patcher, CLIP, 1), exact)
        results[f"error at {density:.0%}, {name}"] = {"video": round(video, 5), "audio": round(audio, 5)}


if __name__ == "__main__":
    in_comfyui.import_comfyui(Path(sys.argv[1]))
    figures = Results(Path(sys.argv[2]))
    with torch.inference_mode():
        for share in (0.1, 0.2):
            errors(figures, share)
