"""The engine against diffusers' own forward."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
from diffusers import hooks
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3AttnProcessor
from peft import LoraConfig
from support import CLIP, CUT, DEVICE, TEXT_TOKENS, error, identical, miniature

import h3lean
from benchmarks.packing import scene_inputs
from h3lean import Sparse
from h3lean.bench import synthetic
from h3lean.bench.in_diffusers import inputs, load, twin
from h3lean.geometry import Clip
from h3lean.sampling.schedule import Schedule
from h3lean.weights.formats import is_quantized

ROUNDING = 2e-5


@pytest.fixture
def model():
    return load(synthetic.in_float32(miniature()), torch.float32)


def run(model, clip=CLIP, **changes):
    with torch.no_grad():
        return model(**{**inputs(model, clip, TEXT_TOKENS), **changes}, return_dict=False)


def lean(model, **settings):
    return h3lean.optimize(twin(model), **settings)


@pytest.mark.parametrize("settings", [{}, CUT, {"memory": "lowest"}, {"kernels": "no_triton", **CUT}])
def test_float_weights_match_stock_to_rounding(model, settings):
    assert error(run(lean(model, **settings)), run(model)) < ROUNDING


def test_embedding_and_final_layer_in_several_chunks(model):
    clip = Clip(512, 384, 39)
    assert error(run(lean(model, **CUT), clip), run(model, clip)) < ROUNDING


def test_batches_and_per_token_timesteps(model):
    arguments = inputs(model, CLIP, TEXT_TOKENS)
    changes = {name: torch.cat([arguments[name], -arguments[name]]) for name in arguments if "states" in name}
    changes["timestep"] = torch.tensor([0.1, 0.5, 0.9], device=DEVICE)
    changes["timestep_indices"] = torch.arange(len(arguments["token_tags"]), device=DEVICE) % 3
    assert error(run(lean(model, **CUT), **changes), run(model, **changes)) < ROUNDING


@pytest.mark.parametrize("scene", ["segments", "images", "video"])
def test_references_as_the_pipeline_packs_them(model, scene):
    arguments = scene_inputs(model, CLIP, scene)
    assert error(run(lean(model, **CUT), **arguments), run(model, **arguments)) < ROUNDING


def test_fused_projections(model):
    model.fuse_qkv_projections()
    assert error(run(lean(model, **CUT)), run(model)) < ROUNDING


@pytest.mark.parametrize("kernels", ["auto", "kitchen"])
@pytest.mark.parametrize("clip", [CLIP, Clip(64, 64, 5)], ids=str)
def test_on_int8_weights_the_cuts_change_no_bit(kernels, clip):
    model = load(miniature("int8"), torch.bfloat16)
    whole = run(lean(model, kernels=kernels, heads_per_group=4), clip)
    assert identical(run(lean(model, kernels=kernels, **CUT), clip), whole)
    assert error(whole, run(model, clip)) < 0.04


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_error_against_float32_is_no_worse_than_stock(weights):
    clip = Clip(384, 256, 22)
    exact = run(load(synthetic.in_float32(miniature(weights)), torch.float32), clip)[0]
    model = load(miniature(weights), torch.bfloat16)
    assert error(run(lean(model, **CUT), clip)[0], exact) < 1.05 * error(run(model, clip)[0], exact)


def test_a_peft_lora_and_its_scale(model):
    base = run(model)
    model.add_adapter(LoraConfig(r=4, init_lora_weights=False, target_modules=["to_k", "to_out.0", "ff.net.2"]))
    expected = run(model, attention_kwargs={"scale": 0.5})
    assert error(expected, base) > 0.01
    optimized = lean(model, **CUT)
    assert error(run(optimized, attention_kwargs={"scale": 0.5}), expected) < ROUNDING
    assert "host's own code" not in optimized.h3lean.report


def add_lora(model, name="default", layers=("to_q", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2"), **options):
    torch.manual_seed(len(name))
    model.add_adapter(LoraConfig(init_lora_weights=False, target_modules=layers, **options), name)


@pytest.mark.parametrize("state", ["both", "first", "disabled", "fused", "fused and disabled"])
def test_peft_loras_as_they_are_switched(model, state):
    add_lora(model, r=3, lora_alpha=5)
    add_lora(model, "second", ["to_k", "to_v"], r=6)
    optimized = lean(copy.deepcopy(model), **CUT)
    run(optimized)
    for each in (model, optimized):
        each.set_adapters(*(("default", 2.0) if state == "first" else (["default", "second"], [0.5, -1.0])))
        if "fused" in state:
            each.fuse_lora()
        if "disabled" in state:
            each.disable_lora()
    assert error(run(optimized), run(model)) < ROUNDING


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_peft_variants_keep_their_own_code(model, options):
    add_lora(model, r=4, **options)
    optimized = lean(model, **CUT)
    assert error(run(optimized), run(model)) < ROUNDING
    assert "host's own code" in optimized.h3lean.report


def test_a_custom_processor_still_runs(model):
    class Halved(MiniMaxH3AttnProcessor):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs) / 2

    model.set_attn_processor(Halved())
    assert error(run(lean(model, **CUT)), run(model)) < ROUNDING
    with pytest.raises(h3lean.UnsupportedError, match="custom attention processor"):
        run(lean(model, sparse=Sparse(steps="all")))


def test_auto_keeps_the_backend_chosen_in_diffusers(model):
    for block in model.transformer_blocks:
        block.attn.set_attention_backend("_native_math")
    for attention, name in (("auto", "_native_math (diffusers)"), ("exact", "attention exact")):
        optimized = lean(model, attention=attention)
        assert error(run(optimized), run(model)) < ROUNDING
        assert name in optimized.h3lean.report


@pytest.mark.parametrize("optimize_first", [True, False])
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
def test_group_offloading_in_either_order(model, level, optimize_first):
    expected = run(model)
    if optimize_first:
        h3lean.optimize(model, **CUT)
    hooks.apply_group_offloading(model, DEVICE, offload_type=level, num_blocks_per_group=1)
    if not optimize_first:
        h3lean.optimize(model, **CUT)
    with torch.no_grad():
        arguments = {name: value.to(DEVICE) for name, value in inputs(model, CLIP, TEXT_TOKENS).items()}
        assert error(model(**arguments, return_dict=False), expected) < ROUNDING
    assert "2 x 2 heads" in model.h3lean.report


def test_weights_stored_in_fp8_are_cast_as_in_stock(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    expected = run(model)
    assert error(run(h3lean.optimize(model, **CUT)), expected) < ROUNDING
    assert model.transformer_blocks[0].attn.to_q.weight.dtype == torch.float8_e4m3fn


def test_a_hook_on_a_block_sees_its_input_unchanged(model):
    optimized, changes = lean(model), []
    optimized.transformer_blocks[0].register_forward_hook(lambda _, args, out: changes.append(error(out, args[0])))
    run(optimized)
    assert changes[0] > 0.1


def test_running_out_of_memory_repeats_the_forward_with_a_smaller_plan(monkeypatch):
    model = load(miniature("int8"), torch.bfloat16)
    clip, plans, add_mlp = Clip(384, 256, 22), [], Schedule.add_mlp_

    def fail_once(schedule, *args):
        add_mlp(schedule, *args)
        plans.append(schedule.plan)
        if len(plans) == 1:
            raise torch.OutOfMemoryError

    expected = run(lean(model), clip)
    monkeypatch.setattr(Schedule, "add_mlp_", fail_once)
    assert identical(run(lean(model), clip), expected)
    assert plans[1].peak_bytes <= plans[0].peak_bytes


def test_memory_that_never_suffices_ends_in_the_original_error(model, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("no memory")

    monkeypatch.setattr(Schedule, "add_mlp_", fail)
    with pytest.raises(torch.OutOfMemoryError, match="no memory"):
        run(lean(model))


def test_sparse_steps_follow_the_scheduler(model):
    scheduler = SimpleNamespace(sigmas=torch.tensor([1.0, 0.9, 0.7, 0.3, 0.0]))
    sparse, clip, differs = lean(model, sparse=Sparse(min_tokens=0), scheduler=scheduler), Clip(384, 384, 22), []
    for sigma in scheduler.sigmas[:-1]:
        timestep = torch.stack([1 - sigma, 1 - sigma / 2]).to(DEVICE)
        differs.append(error(run(sparse, clip, timestep=timestep), run(model, clip, timestep=timestep)) > 0.02)
    assert differs == [False, True, True, False]
    with pytest.raises(h3lean.UnsupportedError, match="scheduler"):
        lean(model, sparse=Sparse())


def test_float16_is_protected():
    tensors = dict(miniature())
    tensors["condition_proj.weight"] = tensors["condition_proj.weight"] * 40_000
    for name, gain in (("attn.out_proj", 30_000), ("mlp.fc2", 100_000)):
        tensors[f"blocks.0.{name}.weight"] = tensors[f"blocks.0.{name}.weight"] * gain
    half = load(tensors, torch.float16)
    assert not run(half)[0].isfinite().all()
    assert error(run(lean(half, **CUT)), run(load(tensors, torch.float32))) < 0.01


def test_errors_name_their_cause(model):
    with pytest.raises(h3lean.UnsupportedError, match="not a Linear"):
        h3lean.optimize(torch.nn.Linear(1, 1))
    with pytest.raises(h3lean.DoesNotFitError, match="budget_gib allows"):
        run(lean(model, budget_gib=0.01))
    with pytest.raises(h3lean.UnsupportedError, match="inference"):
        lean(model).train()(**inputs(model, CLIP))
    model.audio_proj_out.bias = torch.nn.Parameter(model.audio_proj_out.bias / 0)
    with pytest.raises(h3lean.NonFiniteError, match="in the audio stream"):
        run(lean(model))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="INT8 attention runs on this device")
def test_an_explicit_choice_that_cannot_run_is_an_error(model):
    with pytest.raises(h3lean.UnsupportedError, match="attention=int8 cannot run on cpu"):
        run(lean(model, attention="int8"))


def test_the_signature_and_the_class_are_unchanged(model):
    forward = type(model).forward
    assert inspect.signature(lean(model).forward) == inspect.signature(model.forward)
    assert type(model).forward is forward


def test_layers_loaded_from_a_comfyui_file():
    from diffusers.quantizers.comfy.utils import ComfyLinear, ComfyQuantizedTensor

    model = load(miniature("int8"), torch.bfloat16)
    expected = run(lean(model, **CUT))
    for module in model.transformer_blocks.modules():
        if is_quantized(weight := getattr(module, "weight", None)):
            module.__class__ = ComfyLinear
            loaded = ComfyQuantizedTensor(weight._qdata, weight._layout_cls, weight.params)
            module.weight = torch.nn.Parameter(loaded, requires_grad=False)
    optimized = lean(model, **CUT)
    assert identical(run(optimized), expected)
    assert "host's own code" not in optimized.h3lean.report


def test_the_report_describes_the_latest_clip(model):
    optimized, longer = lean(model, sparse=Sparse(steps="all", min_tokens=1000)), Clip(384, 384, 22)
    for clip, tokens, dense in ((CLIP, "324", True), (longer, "1,122", False), (CLIP, "324", True)):
        run(optimized, clip)
        assert optimized.h3lean.report.startswith(f"{tokens} tokens")
        assert ("stays dense" in optimized.h3lean.report) == dense
