"""Memory as clips and references grow."""

from dataclasses import replace

import pytest
import torch
from sampling import ROUNDING, lean, record, sample
from support import CLIP, CUT, DEVICE, error, randn

from benchmarks.probe_nodes.vaes import load_vae
from h3lean.bench import synthetic, synthetic_vae
from h3lean.bench.measure import StepMeter
from h3lean.geometry import Clip
from h3lean.units import GIB


def planned_and_measured(model, **extras):
    patched, meter = lean(model, **CUT), StepMeter(DEVICE)
    patched.add_wrapper("apply_model", meter)
    sample(patched, Clip(512, 512, 22), **extras)
    return record(patched).plan.peak_bytes, meter.peak_bytes


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU's workspaces dwarf the miniature; tests/gpu has the real width")
def test_the_estimate_covers_the_peak_and_grows_with_a_reference(model):
    reference = {"kind": "image", "latent_h": 96, "latent_w": 96, "latent": randn(1, 24, 1, 96, 96)}
    plain, referring = planned_and_measured(model), planned_and_measured(model, minimax_refs=[reference])
    assert all(planned >= measured for planned, measured in (plain, referring))
    assert referring[0] - plain[0] == pytest.approx(referring[1] - plain[1], rel=0.15)


def test_one_model_takes_short_and_long_clips_in_turn_under_one_cap(model):
    patched, plans = lean(model, budget_gib=0.075), set()
    for frames in (5, 90, 22):
        clip = replace(CLIP, width=384, frames=frames)
        assert error(sample(patched, clip), sample(model, clip)) < ROUNDING
        plans.add(record(patched).plan)
    assert len(plans) == 3
    assert max(plan.peak_bytes for plan in plans) <= 0.075 * GIB


@pytest.fixture(scope="module")
def vae():
    return load_vae(synthetic.in_float32(synthetic_vae.video_vae(synthetic_vae.MINIATURE)), dtype=torch.float32)


def test_decoding_to_a_file_holds_no_more_for_four_times_the_length(vae, tmp_path, monkeypatch):
    from h3lean.hosts.comfyui.nodes.decoding import H3LeanDecodeVideo

    monkeypatch.setattr("folder_paths.temp_directory", str(tmp_path))
    short, long = StepMeter(torch.device("cpu")), StepMeter(torch.device("cpu"))
    for meter, frames in ((short, 56), (long, 226)):
        meter(H3LeanDecodeVideo.execute, {"samples": randn(*Clip(64, 64, frames).video_shape).cpu()}, vae)
    more_frames = (226 - 56) * 64 * 64 * 3  # even as bytes
    assert long.peak_bytes - short.peak_bytes < more_frames / 2


def test_the_encoder_sees_no_more_frames_of_a_longer_reference(vae):
    from h3lean.hosts.comfyui.decoding.vae import make_lean_vae

    seen = []
    with vae.first_stage_model.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel())):
        make_lean_vae(vae).encode(randn(22, 32, 32, 3).sigmoid().cpu())
        short = max(seen)
        make_lean_vae(vae).encode(randn(90, 32, 32, 3).sigmoid().cpu())
    assert max(seen) == short
