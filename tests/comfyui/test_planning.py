"""The plan is about this prompt: its own patches, masks and windows."""

import pytest
import torch
from sampling import blocks, conditioning, lean, needs, record, sample, with_own_attention
from support import CLIP, DEVICE, miniature

import h3lean
from h3lean.bench import synthetic
from h3lean.bench.measure import StepMeter
from h3lean.geometry import Clip
from h3lean.plan import HOLES_IN_PEAK


@pytest.fixture
def reserved(monkeypatch):
    """What the host is told to leave free, for each load."""
    import comfy.model_management as management

    asked, load = [], management.load_models_gpu
    monkeypatch.setattr(
        management, "load_models_gpu", lambda *a, **k: asked.append(k["memory_required"]) or load(*a, **k)
    )
    return asked


def with_bypass_lora(patcher):
    import comfy.sd

    return comfy.sd.load_bypass_lora_for_models(patcher, None, synthetic.lora(miniature(), synthetic.LINEARS), 1, 0)[0]


def with_weight_function(patcher):
    (patcher := patcher.clone()).add_weight_wrapper("diffusion_model.blocks.0.attn.qkv_proj.weight", torch.clone)
    return patcher


@pytest.mark.parametrize("patch", [with_own_attention, with_bypass_lora, with_weight_function])
def test_the_previous_prompts_patches_do_not_count(model, reserved, patch):
    plain, patched = lean(model), lean(patch(model))
    for patcher in (plain, patched, patched, plain):
        sample(patcher)
    assert reserved[0] == reserved[3] < reserved[1] == reserved[2]


def test_a_refused_job_leaves_no_lora_behind(model):
    with pytest.raises(h3lean.DoesNotFitError):
        sample(lean(with_bypass_lora(model), budget_gib=0.001))
    assert blocks(model)[0].mlp.fc1.forward.__self__ is blocks(model)[0].mlp.fc1


def test_another_packs_attention_is_counted_and_named(model):
    from comfy.ldm.modules.attention import attention_pytorch

    clip, meter, patched = Clip(640, 512, 56), StepMeter(DEVICE), lean(with_own_attention(model))
    patched.set_model_optimized_attention(attention_pytorch)  # which holds no scores, like a GPU's kernel
    patched.add_wrapper("apply_model", meter)
    sample(patched, clip)
    assert meter.peak_bytes <= record(patched).plan.peak_bytes
    assert "removing the attention patch of another node would save" in patched.get_attachment("h3lean").report.text
    with pytest.raises(h3lean.DoesNotFitError, match="Without the attention patch of another node, it would need"):
        sample(lean(patched, budget_gib=0.11), clip)
    sample(lean(model, budget_gib=0.11), Clip(640, 512, 56))


def sample_latent(patcher, clip, mask=None):
    import comfy.sample
    from comfy.nested_tensor import NestedTensor

    latent, text = NestedTensor([torch.zeros(clip.video_shape), torch.zeros(clip.audio_shape)]), conditioning()
    noise = comfy.sample.prepare_noise(latent, 0)
    comfy.sample.sample(patcher, noise, 1, 1.0, "euler", "simple", text, text, latent, noise_mask=mask, seed=0)


def test_a_soft_masks_tables_are_counted(model, reserved):
    needs("comfy.ldm.minimax.model", "mask_row_values")
    clip, patched, meter = Clip(512, 384, 22), lean(model), StepMeter(DEVICE)
    patched.add_wrapper("apply_model", meter)
    sample_latent(patched, clip)
    plain = record(patched).plan.peak_bytes, meter.peak_bytes
    sample_latent(patched, clip, torch.linspace(0, 1, 7 * 24 * 32).view(1, 1, 7, 24, 32))
    assert reserved[1] >= record(patched).plan.peak_bytes
    assert record(patched).plan.peak_bytes - plain[0] == pytest.approx(meter.peak_bytes - plain[1], rel=0.05)


def test_context_windows_are_sized_by_the_window(model, reserved):
    from comfy import context_windows as windows

    needs("comfy.model_base", "BaseModel.context_window_modality_dims")
    windowed, long = lean(model), Clip(CLIP.width, CLIP.height, 124)
    schedule, fuse = windows.get_matching_context_schedule("standard_static"), windows.get_matching_fuse_method("flat")
    windowed.model_options["context_handler"] = windows.IndexListContextHandler(schedule, fuse, 12, 2, dim=2)
    sample_latent(windowed, long)
    sample_latent(lean(model), long)
    assert record(windowed).plan.peak_bytes <= reserved[0] < reserved[1]
    assert reserved[0] == pytest.approx(record(windowed).plan.peak_bytes * (1 + HOLES_IN_PEAK), rel=0.01)
