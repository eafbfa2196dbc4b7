"""Our step cache in ComfyUI, and other nodes' caches beside the lean forward."""

import pytest
import torch
from sampling import lean, record, sample
from support import error, identical, miniature

import h3lean
from h3lean import Sparse
from h3lean.bench import in_comfyui, synthetic
from h3lean.geometry import Clip

CLIP = Clip(64, 64, 5)


def report(patcher):
    return patcher.get_attachment("h3lean").report.text


def with_easycache(patcher, threshold=0.2):
    from comfy_extras.nodes_easycache import EasyCacheNode

    return EasyCacheNode.execute(patcher, threshold, 0.15, 0.95, False)[0]


def fail_at(patcher, failing, block=0):
    """Returns a list that grows with each forward that reaches that block."""
    entered = []

    def patch(args, extra):
        entered.append(1)
        if len(entered) in failing:
            raise torch.OutOfMemoryError
        return extra["original_block"](args)

    patcher.set_model_patch_replace(patch, "dit", "double_block", block)
    return entered


def test_easycache_never_sees_a_repeated_forward(model):
    text = [[synthetic.text_states(256, 40, sinks=False), {}]]
    patched = lean(with_easycache(model))
    computed = fail_at(patched, ())
    expected = in_comfyui.sample(patched, CLIP, 20, text)
    assert f"another node answered {20 - len(computed)} steps" in report(patched)
    assert "another patch's" not in report(patched)
    for failing in range(4, len(computed) + 1):
        fail_at(patched, [failing])
        assert error(in_comfyui.sample(patched, CLIP, 20, text), expected) < 1e-4


def test_a_second_pass_on_recorded_outputs_keeps_the_first_in_the_report(model):
    outputs, replay = [], []

    def network(executor, *args, **kwargs):
        outputs.append(replay.pop(0) if replay else executor(*args, **kwargs))
        return [each.clone() for each in outputs[-1]]

    def twice(executor, *args, **kwargs):
        executor(*args, **kwargs)
        replay.extend(outputs)
        return executor(*args, **kwargs)

    model.add_wrapper("diffusion_model", network)
    model.add_wrapper("outer_sample", twice)
    sample(patched := lean(model), CLIP, 3)
    assert "exact" in report(patched) and "in 3 steps" in report(patched)


def test_skipped_steps_never_reach_the_later_blocks(int8_model):
    from h3lean.hosts.comfyui.nodes.sampling import H3LeanStepCache

    patched = H3LeanStepCache.execute(int8_model, threshold=1.0)[0]
    reached = fail_at(patched, (), block=1)
    cached = sample(patched, CLIP, 10)
    assert "Step cache: skipped the later blocks in 6 steps: 2-4, 6-8" in report(patched)
    assert len(reached) == 4
    assert 0 < error(cached, full := sample(lean(int8_model), CLIP, 10)) < 0.2
    assert identical(sample(H3LeanStepCache.execute(int8_model, threshold=0.0)[0], CLIP, 10), full)
    fail_at(patched, [2], block=1)
    assert identical(sample(patched, CLIP, 10), cached)
    assert "blocks" not in vars(int8_model.model.diffusion_model)


def test_each_conditioning_has_its_own_cache(model):
    import comfy.sample
    from comfy.nested_tensor import NestedTensor

    def guided(negative, cfg):
        latent = NestedTensor([torch.zeros(CLIP.video_shape), torch.zeros(CLIP.audio_shape)])
        positive, noise = [[synthetic.text_states(256, 40, sinks=False), {}]], comfy.sample.prepare_noise(latent, 0)
        negative = [[positive[0][0] * negative, {}]]
        return comfy.sample.sample(
            patched, noise, 10, cfg, "euler", "simple", positive, negative, latent, seed=0
        ).unbind()

    patched = lean(model, step_cache=1.0)
    patched.model.memory_required = lambda *_, **__: 2**60  # so that the host does not batch the two
    assert error(guided(-1, 1.0001), guided(1, 1.0)) < 1e-3
    assert record(patched).skipped == {2, 3, 4, 6, 7, 8}


def test_it_works_with_sparse_steps():
    model = in_comfyui.load(synthetic.as_stored(miniature("int8")), torch.bfloat16)
    sample(patched := lean(model, step_cache=1.0, sparse=Sparse(density=0.01, min_tokens=0)), Clip(192, 160, 90), 10)
    assert "sol at 1%" in report(patched) and "skipped the later blocks in 6 steps" in report(patched)


def test_two_caches_are_a_named_clash(model):
    for patcher in (with_easycache(lean(model, step_cache=0.1)), lean(with_easycache(model), step_cache=0.1)):
        with pytest.raises(h3lean.UnsupportedError, match="H3 Lean Step Cache and easycache both skip steps"):
            sample(patcher, CLIP, 10)
