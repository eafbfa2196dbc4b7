"""The real schedule's allocations at full width, on meta tensors, against the costs that its backend declares."""

import functools
import importlib
import pkgutil
from unittest import mock

import comfy_kitchen
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor, TensorWiseINT8Layout

from h3lean import Sparse, kernels, plan
from h3lean.backends import select
from h3lean.bench.measure import Allocations
from h3lean.cli.plan import Setup
from h3lean.geometry import Clip, Layout, Widths
from h3lean.kernels.operands import Gate, Norm, Rotary, TokenRows
from h3lean.sampling.job import Job, Request
from h3lean.sampling.modulation import Modulation
from h3lean.sampling.schedule import Schedule
from h3lean.settings import Settings
from h3lean.weights.adapters import Adapter
from h3lean.weights.layers import AttentionLayers, Layer, Linear, MlpLayers

pytest.importorskip("triton")

META, WIDTHS = torch.device("meta"), Widths()
CLIP = Clip(1056, 608, 107)
LAYOUT = Layout.of_clip(CLIP, 256)
PRECISIONS = {"bf16": (torch.bfloat16, "auto"), "float32": (torch.float32, "auto"), "fp16": (torch.float32, "fp16")}

# The card, whether comfy-kitchen's compiled kernels are on, and the `kernels` setting.
BACKENDS = {
    "hopper": ((9, 0), True, "auto"),
    "library": ((8, 9), True, "auto"),
    "library before cu130": ((8, 9), False, "auto"),
    "eager": ((7, 5), True, "auto"),
    "eager before cu130": ((8, 9), False, "no_triton"),
}


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device=META)


def layer(outputs, inputs, weights, dtype, rank):
    weight = empty(outputs, inputs, dtype=dtype)
    if weights == "int8":
        params = TensorWiseINT8Layout.Params(
            empty(outputs, 1, dtype=torch.float32), dtype, (outputs, inputs), convrot=True
        )
        weight = QuantizedTensor(weight.to(torch.int8), "TensorWiseINT8Layout", params)

    def borrow():
        adapter = Adapter(empty(rank, inputs, dtype=dtype), empty(outputs, rank, dtype=dtype)) if rank else None
        return mock.MagicMock(__enter__=lambda _: Linear(weight, adapter=adapter), __exit__=lambda *_: None)

    return Layer.of(weight, borrow, 0, rank)


def compiled_int8_linear(x, weight, out_dtype, **_):
    rounded = empty(len(x), weight.shape[1], dtype=torch.int8), empty(len(x), dtype=torch.float32)
    return rounded and empty(len(x), len(weight), dtype=out_dtype)


def compiled_rope(q, *args, **kwargs):
    if q.dtype == torch.float32:
        comfy_kitchen.backends.eager.rms_rope_split_half(q, *args, **kwargs)


# What its CUDA wrappers allocate around their kernels. `tests/gpu` measures the real ones.
COMPILED_KITCHEN = {
    "int8_linear": compiled_int8_linear,
    "quantize_int8_convrot_weight": lambda x, *_, **__: (x.to(torch.int8), empty(len(x), 1, dtype=torch.float32)),
    "rms_rope_split_half_": compiled_rope,
}


@pytest.fixture
def on_card(monkeypatch):
    """Everything is chosen as on that card, and no kernel is launched."""

    def pretend(capability, compiled):
        monkeypatch.setattr(select, "_capability", lambda _: capability)
        monkeypatch.setattr(select, "failure", lambda *_: None)
        monkeypatch.setattr(select, "run_together", lambda *_: None)
        monkeypatch.setattr(select.Platform, "sm_count", 132)
        monkeypatch.setattr(select.Platform, "has_compiled_kitchen", compiled)
        modules = [each.name for each in pkgutil.walk_packages(kernels.__path__, "h3lean.kernels.")]
        for module in map(importlib.import_module, [*modules, "comfy_kitchen.backends.triton.quantization"]):
            for kernel in vars(module).values():
                if type(kernel).__module__.startswith("triton.") and hasattr(kernel, "run"):
                    monkeypatch.setattr(kernel, "run", lambda *_, **__: None)
            if hasattr(module, "sm_count"):
                monkeypatch.setattr(module, "sm_count", lambda _: 132)
        eager = comfy_kitchen.backends.eager
        stand_ins = COMPILED_KITCHEN if compiled else {"rms_rope_split_half_": eager.rms_rope_split_half}
        monkeypatch.setattr(
            comfy_kitchen.registry, "get_implementation", lambda name, **_: (vars(eager) | stand_ins)[name]
        )
        # These are registered operators, whose insides meta tensors would skip.
        monkeypatch.setattr(comfy_kitchen, "rms_rope_split_half_", stand_ins["rms_rope_split_half_"])
        if not compiled:
            monkeypatch.setattr(
                torch.ops.comfy_kitchen,
                "dequantize_int8_convrot_weight_dtype",
                eager.dequantize_int8_convrot_weight_dtype,
            )
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, k, v: torch.empty_like(q))
        monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda x, *_, **__: torch.empty_like(x))

    return pretend


def job_of(settings, residual_dtype, weights, rank=0):
    dtype = torch.float16 if settings.precision == "fp16" else residual_dtype
    hidden, inner, ffn = WIDTHS.hidden, WIDTHS.inner, WIDTHS.ffn
    linear = functools.partial(layer, weights=weights, dtype=dtype, rank=rank)
    gate = linear(inner, hidden) if settings.sparse and settings.sparse.method == "vsa" else None
    attention = AttentionLayers((linear(3 * inner, hidden),), linear(hidden, inner), WIDTHS.heads, 128, gate)
    block = attention, MlpLayers(linear(2 * ffn, hidden), linear(hidden, ffn), gate_first=True)
    return Job(Request(LAYOUT, WIDTHS, META, residual_dtype, (block,), frozenset([None])), settings)


def ratios(settings, residual_dtype, weights, rank=0):
    """Allocated over declared bytes, for the fastest plan and for ones that each other stage dominates."""
    job = job_of(settings, residual_dtype, weights, rank)
    work, [block], tokens, hidden = job.workload, job.request.blocks, LAYOUT.tokens, WIDTHS.hidden
    x, table = empty(tokens, hidden, dtype=residual_dtype), empty(12, hidden, dtype=residual_dtype)
    soft_mask = empty(tokens, dtype=torch.int32)
    rows = TokenRows(((0, tokens, soft_mask),), soft_mask)
    modulations = [Modulation(Norm(table, table, 1e-5, rows), Gate(table, rows))] * 2
    rotary = Rotary(empty(2, 128, dtype=residual_dtype), 1e-5, empty(tokens, 48, 2, 2, dtype=residual_dtype))
    plans = [each for each in plan.candidates(work, settings) if each.heads_per_group > 6 and each.chunk > 2816]
    chosen = {plan.choose(work, settings, plan.Room(2**40)), min(plans, key=lambda each: each.peak_bytes)}
    chosen |= {max(plans, key=lambda each: (each.keep_input == keep, each.compact, -each.mlp_chunk)) for keep in (0, 1)}
    chosen |= {max(plans, key=lambda each: (each.mlp_chunk, -each.peak_bytes))}
    chosen |= {max(plans, key=lambda each: (each.chunk, each.compact, -each.peak_bytes))}

    def ratio(each):
        with Allocations() as allocations:
            Schedule(each, job.backends, lambda: None).add_block_(x, block, modulations, rotary, job.attentions[-1])
        declared = each.peak_bytes - plan.residual_bytes(work) - plan.OVERHEAD_BYTES
        return allocations.peak / declared

    return sorted(map(ratio, chosen))


@pytest.mark.parametrize("weights", ["int8", "floats"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_block_stays_within_its_declared_costs(on_card, backend, precision, weights):
    *card, choice = BACKENDS[backend]
    on_card(*card)
    dtype, protection = PRECISIONS[precision]
    least, *_, most = ratios(Settings(kernels=choice, precision=protection), dtype, weights)
    assert 0.6 < least <= most <= 1


@pytest.mark.parametrize("backend", ["hopper", "library"])
def test_so_does_one_with_an_unmerged_lora(on_card, backend):
    on_card(*BACKENDS[backend][:2])
    assert all(0.6 < ratio <= 1 for ratio in ratios(Settings(), torch.bfloat16, "int8", rank=128))


@pytest.mark.parametrize("method", ["int8", "sol", "sla", "vsa"])
def test_and_each_of_hoppers_attentions(on_card, method):
    on_card(*BACKENDS["hopper"][:2])
    settings = Settings(attention="int8") if method == "int8" else Settings(sparse=Sparse(method, steps="all"))
    assert all(0.8 < ratio <= 1 for ratio in ratios(settings, torch.bfloat16, "int8"))


@pytest.mark.parametrize("sparse", [None, "sol", "vsa"])
@pytest.mark.parametrize("weights", ["int8", "bf16"])
@pytest.mark.parametrize(("card", "backend"), [("hopper", "hopper"), ("rtx", "library")])
def test_the_plan_command_counts_what_the_engine_would(on_card, monkeypatch, card, backend, weights, sparse):
    on_card(*BACKENDS[backend][:2])
    monkeypatch.setattr(select.Platform, "has_kitchen_sol_attn", True)
    settings = Settings(sparse=sparse and Sparse(sparse))
    engines = plan.least_bytes(job_of(settings, torch.bfloat16, weights).workload, settings)
    setup = Setup(2**35, card, weights, "exact", "auto", lora=False, extra_tokens=256, sparse=sparse)
    assert setup.least_bytes(CLIP) == pytest.approx(engines, rel=0.002)


@pytest.mark.parametrize(("weights", "rank", "steady"), [("int8", 0, True), ("floats", 0, False), ("int8", 16, False)])
def test_only_int8_products_round_alike_under_every_plan(on_card, weights, rank, steady):
    on_card(*BACKENDS["library"][:2])
    assert job_of(Settings(), torch.bfloat16, weights, rank).is_steady == steady
