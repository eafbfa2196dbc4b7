import logging
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from sampling import blocks, lean, sample, with_own_attention
from support import CLIP

from h3lean import Sparse
from h3lean.geometry import Clip


@pytest.fixture
def reports(caplog):
    caplog.set_level(logging.INFO, "h3lean")
    return lambda: [message for message in caplog.messages if "run report" in message]


def test_one_report_a_run_with_activations_apart_from_weights(model, reports):
    patched = lean(model)
    sample(patched, steps=3)
    sample(patched, steps=1)
    first, second = reports()
    assert re.search(rf"{CLIP}: 3 steps, \d+\.\d\d s a step", first)
    assert re.search(r"Card: \w.*\n  Model: \S+ of \S+ GiB is on the card.*\n  Activations: 0\.\d\d GiB", first)
    assert re.search(r"Attention: exact .* in 3 steps", first)
    assert re.search(r"Plan: 1 x 4 heads.*324 tokens in all\n  Linear layers: library kernels", first)
    assert re.search(rf"Versions: h3lean \d.*, ComfyUI \d.*, torch {re.escape(torch.__version__)}, comfy-k", first)
    assert "1 step," in second
    assert "Other patch" not in first


def test_a_tip_follows_the_first_line(model, reports, monkeypatch):
    monkeypatch.setattr("h3lean.sampling.report.tip", lambda *_: "set this")
    sample(lean(model))
    assert reports()[0].splitlines()[2] == "  Tip: set this"


def test_only_kernels_that_ran_are_named(model, reports):
    patched = lean(model, sparse=Sparse(density=0.01, min_tokens=0))
    for steps in (4, 2):
        sample(patched, Clip(192, 160, 90), steps)
    with_middle, without = reports()
    assert re.search(r"Attention: exact .* in 2 steps; sol at 1% .* in 2 steps", with_middle)
    assert "sol" not in without


@pytest.mark.parametrize(("attention", "outcome"), [("auto", "replaces ours"), ("exact", "never ran")])
def test_an_attention_override_is_named_with_its_pack(model, reports, attention, outcome, monkeypatch, tmp_path):
    import folder_paths

    def override(attend, *args, **kwargs):
        return attend(*args, **kwargs)

    override.__module__ = "sage_pack"
    monkeypatch.setitem(sys.modules, "sage_pack", SimpleNamespace(__file__=str(tmp_path / "Sage pack" / "nodes.py")))
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "custom_nodes", ([str(tmp_path)], set()))
    patched = lean(model, attention=attention)
    patched.model_options["transformer_options"]["optimized_attention_override"] = override
    sample(patched)
    assert f"Other patch: Sage pack sets an attention kernel, which {outcome}" in reports()[0]


def test_patches_on_the_blocks_are_named(model, reports):
    patched = lean(model)
    patched.set_model_patch_replace(lambda args, extra: extra["original_block"](args), "dit", "double_block", 0)
    for index in range(len(blocks(model))):
        patched.add_object_patch(f"diffusion_model.blocks.{index}.attn.forward", lambda x, **_: x)
    sample(patched)
    [report] = reports()
    assert "Attention: another patch's in 1 step" in report
    assert "another node wraps 1 block\n" in report
    assert "another node replaces the attention of 2 blocks" in report


def test_a_repeat_is_reported_and_so_is_a_run_that_fails(model, reports):
    errors = [None, torch.OutOfMemoryError(), None, ValueError()]

    def patch(args, extra):
        if error := errors.pop(0):
            raise error
        return extra["original_block"](args)

    patched = lean(model)
    patched.set_model_patch_replace(patch, "dit", "double_block", 0)
    with pytest.raises(ValueError):
        sample(patched, steps=4)
    assert re.search("2 steps.*memory ran out 1 time, and the step was tried again", reports()[0], re.S)


def test_an_override_is_not_called_idle_where_another_patch_may_have_run_it(model, reports):
    patched = lean(with_own_attention(model))
    patched.model_options["transformer_options"]["optimized_attention_override"] = lambda run, *a, **k: run(*a, **k)
    sample(patched)
    assert "sets an attention kernel, which only the other patch may have called" in reports()[0]
