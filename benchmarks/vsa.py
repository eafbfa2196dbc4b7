"""VSA's error against float32 beside ComfyUI's node, and the Hopper kernel's rate.

    python -m benchmarks.vsa COMFYUI_FOLDER RESULTS.json

The rate counts the tiles that are attended, and includes all but the projections. On independent random tiles,
neighbouring queries share few keys, which is the kernel's worst case.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from triton.testing import do_bench

from h3lean import Sparse
from h3lean.backends import select
from h3lean.bench import in_comfyui, synthetic
from h3lean.compare import relative_error
from h3lean.geometry import KEY_BLOCK, Clip, Layout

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


def rates(results: dict[str, Any], clip: Clip, density: float, heads: int = 28) -> None:
    layout = Layout.of_clip(clip, synthetic.TEXT_TOKENS)
    prefix, cubes = layout.tiles
    pairs = prefix * (prefix + cubes) + cubes * (prefix + density * cubes)
    parts = torch.randn(layout.tokens, 4, heads, 128, device="cuda", dtype=torch.bfloat16).unbind(1)
    for kernels in ("auto", "kitchen"):
        run = select.vsa_attention(density, select.Platform(parts[0].device, torch.bfloat16, kernels), layout, True).run
        milliseconds = do_bench(lambda run=run: run(*parts), return_mode="median")
        results[f"TOPS at {density:.0%}, {clip}, {kernels}"] = round(
            heads * pairs * KEY_BLOCK**2 * 512 / milliseconds / 1e9
        )


if __name__ == "__main__":
    in_comfyui.import_comfyui(Path(sys.argv[1]))
    figures = Results(Path(sys.argv[2]))
    with torch.inference_mode():
        for share in (0.1, 0.2):
            errors(figures, share)
            for size in (CLIP, Clip(1344, 768, 362)):
                rates(figures, size, share)
