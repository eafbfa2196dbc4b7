"""The lean forward against stock ComfyUI's."""

import inspect

import comfy_kitchen
import pytest
import torch
from sampling import ROUNDING, blocks, cancel_in_attention, conditioning, lean, record, references, sample, watch_rows
from support import CLIP, CUT, DEVICE, error, identical, miniature, randn

import h3lean
from h3lean import Sparse
from h3lean.bench import in_comfyui, synthetic
from h3lean.geometry import Clip
from h3lean.plan import EDGE_CHUNK, HOLES_IN_PEAK
from h3lean.sampling.schedule import Schedule


@pytest.mark.parametrize("settings", [{}, CUT, {"memory": "lowest"}])
def test_float_weights_match_stock_to_rounding(model, settings):
    patched = lean(model, **settings)
    assert error(sample(patched, steps=2, **references()), sample(model, steps=2, **references())) < 5 * ROUNDING
    assert record(patched).summary.startswith("384 tokens")


def test_a_single_frame(model):
    clip = Clip(32, 32, 5)
    assert error(sample(lean(model, **CUT), clip), sample(model, clip)) < ROUNDING


def test_embedding_and_final_layer_never_see_the_whole_clip(model, monkeypatch):
    clip, network = Clip(512, 384, 39), model.model.diffusion_model
    expected = sample(model, clip)
    embedded = watch_rows(monkeypatch, type(network.video_patch_proj), "forward_comfy_cast_weights")
    network.video_patch_proj.comfy_cast_weights = network.final_layer.video_out.comfy_cast_weights = True
    assert error(sample(lean(model, **CUT), clip), expected) < ROUNDING
    assert max(embedded) == EDGE_CHUNK < clip.video_tokens
    assert embedded.count(EDGE_CHUNK) == 2


def test_the_stock_model_is_untouched_afterwards(int8_model):
    before = sample(int8_model)
    sample(lean(int8_model, **CUT))
    assert identical(sample(int8_model), before)
    assert not any("forward" in vars(module) for module in int8_model.model.modules())


@pytest.mark.parametrize("kernels", ["auto", "kitchen", "no_triton"])
def test_on_int8_weights_the_cuts_change_no_bit(int8_model, kernels):
    whole = sample(lean(int8_model, kernels=kernels, heads_per_group=4))
    assert identical(sample(lean(int8_model, kernels=kernels, **CUT)), whole)
    assert error(whole, sample(int8_model)) < 0.04


def test_the_compact_form_is_reported_and_independent_of_the_cuts(int8_model):
    lowest = lean(int8_model, kernels="kitchen", memory="lowest")
    assert identical(sample(lowest), sample(lean(lowest, **CUT)))
    assert "held as INT8" in record(lowest).summary


def test_the_host_is_told_the_planned_working_set(model, monkeypatch):
    import comfy.model_management as management

    requests, load = [], management.load_models_gpu
    monkeypatch.setattr(management, "load_models_gpu", lambda *a, **k: requests.append(k) or load(*a, **k))
    patched = lean(model)
    sample(patched, **references())
    assert requests[0]["memory_required"] == requests[0]["minimum_memory_required"]
    peak = record(patched).plan.peak_bytes
    assert requests[0]["memory_required"] == peak + int(HOLES_IN_PEAK * peak)


def test_a_job_that_cannot_fit_is_refused_before_anything_loads(model, monkeypatch):
    monkeypatch.setattr("comfy.model_management.load_models_gpu", lambda *_, **__: pytest.fail("weights were loaded"))
    with pytest.raises(h3lean.DoesNotFitError, match=r"\d+ frames at 1344x768.* needs at least .* only 0\.10 GiB"):
        sample(lean(model, budget_gib=0.1), Clip(1344, 768, 362))


@pytest.mark.parametrize("failing_call", [1, 4])
def test_running_out_of_memory_mid_block_gives_the_undisturbed_result(int8_model, monkeypatch, failing_call):
    expected, plans, add_mlp = sample(lean(int8_model), steps=2), [], Schedule.add_mlp_

    def fail_once(schedule, *args):
        add_mlp(schedule, *args)
        plans.append(schedule.plan)
        if len(plans) == failing_call:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Schedule, "add_mlp_", fail_once)
    assert identical(sample(lean(int8_model), steps=2), expected)
    assert plans[-1].peak_bytes < plans[0].peak_bytes


def test_cancel_stops_within_a_block(model, monkeypatch):
    import comfy.model_management as management

    calls = cancel_in_attention(model)
    with pytest.raises(management.InterruptProcessingException):
        sample(lean(model, **CUT))
    assert len(calls) == 1  # of two head groups in each of two blocks
    assert not any("forward" in vars(module) for module in model.model.modules())


def test_nan_stops_the_run_and_names_the_step_and_stream(model):
    steps = []

    def spoil_audio_in_second_step(executor, *args, **kwargs):
        video, audio = executor(*args, **kwargs)
        steps.append(1)
        return [video, audio / (2 - len(steps))]

    model.add_wrapper("diffusion_model", spoil_audio_in_second_step)
    with pytest.raises(h3lean.NonFiniteError, match="in the audio stream at step 2 of 4"):
        sample(lean(model), steps=4)


def test_another_model_is_refused():
    import comfy.model_patcher

    with pytest.raises(h3lean.UnsupportedError, match=r"only on MiniMax H3.*Linear"):
        lean(comfy.model_patcher.ModelPatcher(torch.nn.Linear(1, 1), DEVICE, DEVICE))


needs_sol_attn = pytest.mark.skipif(
    DEVICE.type == "cuda" and not hasattr(comfy_kitchen, "sol_attn"), reason="this comfy-kitchen has no sol_attn"
)


@needs_sol_attn
def test_model_and_sparse_nodes_work_in_either_order(model):
    from h3lean.hosts.comfyui.nodes.sampling import H3LeanModel, H3LeanSparse

    def with_model(patcher):
        return H3LeanModel.execute(patcher, attention="auto", memory="auto", **CUT)[0]

    def with_sparse(patcher):
        return H3LeanSparse.execute(patcher, method="sol", density=0.15, steps="all", min_tokens=0)[0]

    clip = Clip(384, 384, 22)
    first, second = with_sparse(with_model(model)), with_model(with_sparse(model))
    assert identical(sample(first, clip), sample(second, clip))
    assert "2 x 2 heads" in record(second).summary
    assert "sol at 15%" in record(second).summary
    assert error(sample(with_sparse(model), clip), sample(model, clip)) > 0.02


@needs_sol_attn
def test_sparse_steps_follow_the_samplers_sigmas(model):
    calls = []
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda attend, *args, **kwargs: (
        calls.append(float(kwargs["transformer_options"]["sigmas"])) or attend(*args, **kwargs)
    )
    sample(lean(model, sparse=Sparse(min_tokens=0)), Clip(384, 384, 22), steps=4)
    assert sorted(set(calls)) == pytest.approx([0.8, 1.0])


@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_protected_fp16_stays_finite_with_a_residual_in_the_millions(weights):
    tensors = dict(miniature(weights))
    for name, gain in (("attn.out_proj", 30_000), ("mlp.fc2", 100_000)):
        tensors[f"blocks.0.{name}.weight"] = synthetic.store(
            tensors[f"blocks.0.{name}.weight"].dequantize() * gain, weights
        )
    exact = sample(in_comfyui.load(synthetic.in_float32(tensors), torch.float32))
    with pytest.raises(h3lean.NonFiniteError):
        sample(lean(in_comfyui.load(synthetic.as_stored(tensors), torch.float16)))
    for dtype in (torch.float32, torch.bfloat16):
        patched = lean(in_comfyui.load(synthetic.as_stored(tensors), dtype), precision="fp16", **CUT)
        assert error(sample(patched), exact) < (0.03 if weights == "int8" else 0.01)
        assert "protected fp16" in record(patched).summary


def test_a_patch_may_change_the_segments_of_one_block(model):
    def patch(args, extra):
        segments = [(start, stop, (row + 1) % 3) for start, stop, row in args["mod_segments"]]
        return extra["original_block"]({**args, "mod_segments": segments})

    model.set_model_patch_replace(patch, "dit", "double_block", 0)
    assert error(sample(lean(model, **CUT)), sample(model)) < ROUNDING


def test_per_token_modulation_rows(model):
    """Current ComfyUI sends these under a denoise mask. Here a block patch does, and stock gets one segment a token."""
    rows = torch.arange(CLIP.video_tokens, device=DEVICE) % 3

    def with_rows(patcher, per_token):
        def patch(args, extra):
            *others, (start, stop, _) = args["mod_segments"]
            video = (
                [(start, stop, rows)]
                if per_token
                else [(start + i, start + i + 1, int(row)) for i, row in enumerate(rows)]
            )
            return extra["original_block"]({**args, "mod_segments": others + video})

        patcher = patcher.clone()
        for index in range(len(blocks(patcher))):
            patcher.set_model_patch_replace(patch, "dit", "double_block", index)
        return patcher

    assert error(sample(with_rows(lean(model, **CUT), True)), sample(with_rows(model, False))) < ROUNDING


def test_compare_tells_video_from_audio():
    from comfy.nested_tensor import NestedTensor

    from h3lean.hosts.comfyui.nodes.sampling import H3LeanCompare

    video, audio = randn(*CLIP.video_shape), randn(*CLIP.audio_shape)
    reference = {"samples": NestedTensor([video, audio])}
    text = H3LeanCompare.execute(reference, {"samples": NestedTensor([video, audio / 2])})[0]
    assert text == "video differs by 0.00% (RMS ratio 1.000); audio differs by 50.00% (RMS ratio 0.500)"
    for other in (video, torch.cat([video, video]), NestedTensor([video[:, :, 1:], audio])):
        with pytest.raises(h3lean.UnsupportedError, match="same size"):
            H3LeanCompare.execute(reference, {"samples": other})


def test_a_negative_prompt_of_another_length(model):
    import comfy.sample
    from comfy.nested_tensor import NestedTensor

    def guided(patcher):
        latent = NestedTensor([torch.zeros(CLIP.video_shape), torch.zeros(CLIP.audio_shape)])
        positive, negative = ([[synthetic.text_states(256, tokens), {}]] for tokens in (40, 9))
        noise = comfy.sample.prepare_noise(latent, 0)
        return comfy.sample.sample(
            patcher, noise, 1, 3.0, "euler", "simple", positive, negative, latent, seed=0
        ).unbind()

    assert error(guided(lean(model, **CUT)), guided(model)) < 5 * ROUNDING


@pytest.mark.parametrize("keys", [["diffusion_model"], ["diffusion_model.blocks.0", "diffusion_model.blocks.1"]])
def test_before_or_after_a_torch_compile_node(model, keys):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    def compiled(patcher):
        set_torch_compile_wrapper(patcher, backend="eager", keys=keys)
        return patcher

    for patched in (compiled(lean(model, **CUT)), lean(compiled(model.clone()), **CUT)):
        assert error(sample(patched), sample(model)) < ROUNDING
        assert list(record(patched).attention_steps) == [record(patched).summary.split("attention ")[1].split(";")[0]]


def test_the_final_layer_slices_per_token_rows(model):
    from h3lean.hosts.comfyui.sampling.forward import _final_layer

    layer, x, t_emb = model.model.diffusion_model.final_layer, randn(5000, 256), randn(3, synthetic.TIME_WIDTH)
    rows = torch.arange(5000, device=DEVICE) % 3
    extra = (0.5, None, (12.0, 3.0))[: len(inspect.signature(layer.forward).parameters) - 4]
    arguments = x, t_emb, (90, 5000, rows[90:]), (40, 90, rows[40:90]), *extra
    assert error(_final_layer(layer, *arguments), layer(*arguments)) < ROUNDING


def test_a_latent_without_audio_is_refused(model):
    import comfy.sample

    latent = torch.zeros(CLIP.video_shape)
    with pytest.raises(h3lean.UnsupportedError, match="only one stream"):
        comfy.sample.sample(lean(model), latent, 1, 1.0, "euler", "simple", conditioning(), conditioning(), latent)
