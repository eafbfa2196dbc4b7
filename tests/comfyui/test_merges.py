"""LoRAs that our kernel merges into streamed INT8 weights."""

import json
import subprocess
import sys

import pytest
import torch
from support import DEVICE, error, randn

from benchmarks.comfy_server import REPOSITORY
from h3lean.weights.adapters import Adapter

LAYER = torch.nn.Linear(32, 48, device="meta")


def patch(outputs=48, strength=0.7, kept=1.0, offset=None, function=None, alpha=2.0, dora=None, dtype=torch.float32):
    from comfy.weight_adapter import LoRAAdapter

    up, down = randn(outputs, 4, seed=outputs).to(dtype), randn(4, 32, seed=1).to(dtype)
    return strength, LoRAAdapter(set(), (up, down, alpha, None, dora, None)), kept, offset, function


def test_plain_loras_add_what_the_host_would_merge():
    import comfy.lora

    from h3lean.hosts.comfyui.loras import patched_loras

    patches = [patch(), patch(16, strength=-1.5, offset=(0, 16, 16), alpha=None), patch(dtype=torch.float16)]
    adapter = Adapter.of(patched_loras(LAYER, patches), 48, DEVICE, torch.float32)
    expected = comfy.lora.calculate_weight(patches, torch.zeros(48, 32, device=DEVICE), "weight")
    assert error(adapter.up @ adapter.down, expected) < 1e-3


@pytest.mark.parametrize(
    "unusual",
    [
        {"kept": 0.5},
        {"function": torch.neg},
        {"dora": torch.ones(48, 1)},
        {"offset": (1, 0, 48)},
        {"outputs": 64},
        {"dtype": torch.float8_e4m3fn},
    ],
    ids=lambda each: next(iter(each)),
)
def test_any_other_patch_leaves_the_layer_to_the_host(unusual):
    from h3lean.hosts.comfyui.loras import patched_loras

    assert patched_loras(LAYER, [patch(), patch(**unusual)]) is None
    assert patched_loras(LAYER, [patch(), (1.0, ("diff", (randn(48, 32),)), 1.0, None, None)]) is None


@pytest.mark.gpu
def test_a_merge_is_right_and_the_same_wherever_the_weights_are(comfyui, tmp_path):
    """Dynamic VRAM has to start before torch, and so in a process of its own.

    At full width: with a miniature's weights, chance puts our error anywhere from 0.75 to 1.5 times stock's.
    """
    command = [sys.executable, "-m", "benchmarks.merges", comfyui, tmp_path / "merges.json"]
    subprocess.run(command, check=True, cwd=REPOSITORY)
    results = json.loads((tmp_path / "merges.json").read_bytes())
    for size in ("faint", "strong"):
        for kernels in ("auto", "kitchen"):
            ours, stock = results[f"{size}, {kernels}"], results[f"{size}, stock"]
            assert ours["kept_share"] == pytest.approx(1, abs=0.05)
            assert ours["video_error"] < 1.05 * stock["video_error"]
            assert [value for name, value in ours.items() if name.startswith("same_bits")] == [True] * 4
