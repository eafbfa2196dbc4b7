"""The plan command's cards and formats against what the engine chooses for such layers on such a card."""

import comfy_kitchen.tensor as kitchen
import pytest
import torch
from test_costs import CLIP, LAYOUT, META, WIDTHS, empty, layer, on_card  # noqa: F401

from h3lean import Sparse, plan
from h3lean.backends import select
from h3lean.cli.cards import KINDS
from h3lean.cli.plan import Setup
from h3lean.sampling.job import Job, Request
from h3lean.settings import Settings
from h3lean.weights.layers import AttentionLayers, Layer, MlpLayers


def described(outputs, inputs, weights, dtype):
    """As the ComfyUI host describes a layer. One that the card cannot multiply by is converted for each use."""
    float_bytes, floats = outputs * inputs * dtype.itemsize, empty(outputs, inputs, dtype=dtype)
    if weights == "int8":
        return layer(outputs, inputs, weights, dtype, 0)
    if weights == "opaque":
        return Layer.opaque(None, floats, float_bytes)
    if weights == "converted":
        return Layer.of(floats, None, float_bytes, 0, as_floats=True)
    params = kitchen.TensorCoreFP8Layout.Params(empty(dtype=torch.float32), dtype, (outputs, inputs))
    return Layer.of(kitchen.QuantizedTensor(floats.to(torch.float8_e4m3fn), "TensorCoreFP8Layout", params), None, 0, 0)


@pytest.mark.parametrize("extras", [False, True], ids=["dense", "vsa and step cache"])
@pytest.mark.parametrize(
    ("card", "weights", "precision", "layers"),
    [
        ("rtx20", "int8", "auto", "int8"),
        ("rtx20", "int8", "fp16", "int8"),
        ("rtx20", "bf16", "auto", "converted"),
        ("rtx20", "fp8", "fp16", "converted"),
        ("rtx30", "int8", "auto", "int8"),
        ("rtx30", "fp8", "auto", "converted"),
        ("rtx30", "w4a8", "auto", "quantised"),
        ("rtx", "fp8", "auto", "quantised"),
        ("rtx", "nvfp4", "auto", "converted"),
        ("rtx", "gguf-q4", "auto", "opaque"),
        ("rtx50", "nvfp4", "auto", "quantised"),
        ("hopper", "fp8", "auto", "quantised"),
        ("hopper", "int8", "fp16", "int8"),
    ],
)
def test_the_least_memory_is_the_engines(on_card, monkeypatch, card, weights, precision, layers, extras):  # noqa: F811
    on_card(KINDS[card], True)
    monkeypatch.setattr(select.Platform, "has_kitchen_sol_attn", True)
    settings = Settings(precision=precision, sparse=Sparse("vsa") if extras else None, step_cache=0.1 * extras)
    residual = torch.float32 if card == "rtx20" or precision == "fp16" else torch.bfloat16
    hidden, inner, ffn = WIDTHS.hidden, WIDTHS.inner, WIDTHS.ffn
    qkv, out, gate, expand, contract = (
        described(*shape, layers, torch.float16 if precision == "fp16" else residual)
        for shape in ((3 * inner, hidden), (hidden, inner), (inner, hidden), (2 * ffn, hidden), (hidden, ffn))
    )
    block = AttentionLayers((qkv,), out, WIDTHS.heads, 128, gate if extras else None), MlpLayers(expand, contract, True)
    work = Job(Request(LAYOUT, WIDTHS, META, residual, (block,), frozenset([None])), settings).workload
    setup = Setup(2**35, card, weights, "auto", "auto", False, 256, "vsa" if extras else None, 0.15, extras, precision)
    assert setup.least_bytes(CLIP) == pytest.approx(plan.least_bytes(work, settings), rel=0.002)
