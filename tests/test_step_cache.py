"""The step cache's rule, and the cache in diffusers."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from shards import devices, int8_model, lean, run, with_speeds
from support import DEVICE, error, identical, randn

import h3lean
from h3lean.geometry import Clip, Layout
from h3lean.sampling.moment import Moment
from h3lean.sampling.schedule import Schedule
from h3lean.sampling.step_cache import StepCache

# Block 0's change in steps 1 to 19 of a real run, in thousandths, from MiniMax-H3-Swift's benchmark records.
ALL_ROWS = [172, 148, 132, 91, 80, 70, 65, 62, 60, 57, 60, 65, 63, 70, 81, 97, 119, 152, 221]
AUDIO = [119, 108, 96, 81, 74, 67, 57, 59, 59, 60, 65, 70, 72, 84, 99, 110, 142, 190, 243]

LAYOUT = Layout(((0, 3, "text"), (3, 5, "audio"), (5, 1000, "video")))
CLIP = Clip(256, 128, 22)


def skipped(all_rows, audio, threshold=0.1):
    """The steps that are skipped when the first block's update grows by these thousandths, and the notes."""
    sigmas, notes, steps = torch.linspace(1, 0, len(all_rows) + 2).tolist(), [], []
    cache, schedule = StepCache(threshold, notes.append), mock.Mock(agree=bool, plan=mock.Mock(keep_cache=False))
    update, later = randn(1000, 256).abs(), randn(1000, 256, seed=1)
    for step, (overall, heard) in enumerate(zip([0, *all_rows], [0, *audio], strict=True)):
        update *= 1 + overall / 1000
        update[3:5] *= (1000 + heard) / (1000 + overall)
        x = randn(1000, 256, seed=2 + step)
        if not (cached := cache.begin(None, Moment(sigmas[step], sigmas), LAYOUT, schedule)):
            continue
        cached.before_first(x)
        cached.after_first(x.add_(update))
        expected = x + later * (steps[-1][0] if cached.skips else step)
        if not cached.skips:
            cached.before_rest(x)
            x += later * step
        cached.finish_(x)
        cached.commit()
        assert error(x[3:], expected[3:]) < 1e-5
        steps.append((steps[-1][0] if cached.skips else step, cached.skips))
    return [step for step, (_, skips) in enumerate(steps) if skips], notes


def test_a_real_runs_changes_skip_the_published_steps():
    assert skipped(ALL_ROWS, AUDIO) == ([4, 5, 6, 8, 9, 10, 12, 13, 14], [])


def test_the_audio_alone_can_veto():
    assert skipped([10] * 9, [10, 10, 200, *[10] * 6])[0] == [1, 2, 4, 5, 6, 8]


def test_threshold_zero_skips_nothing():
    assert skipped([0] * 12, [0] * 12, threshold=0)[0] == []


def test_below_ten_steps_it_stays_off_and_says_so():
    steps, notes = skipped([1] * 8, [1] * 8)
    assert not steps and "fewer than 10 steps" in notes[0]


@pytest.fixture(scope="module")
def model():
    return int8_model()


def sample(model, steps=3, **settings):
    """The first few of ten steps, on the same latents."""
    scheduler = SimpleNamespace(sigmas=torch.linspace(1, 0.9, 11))
    optimized = lean(model, scheduler=scheduler, **settings)
    timesteps = (torch.stack([1 - sigma, 1 - sigma / 2]).to(DEVICE) for sigma in scheduler.sigmas[:steps])
    return [each for timestep in timesteps for each in run(optimized, CLIP, timestep=timestep)], optimized.h3lean.report


def test_skipped_steps_stay_close_and_are_reported(model):
    (cached, report), (full, _) = sample(model, 5, step_cache=0.5), sample(model, 5)
    assert "the step cache skipped steps 2-4" in report
    assert identical(cached[:2] + cached[-2:], full[:2] + full[-2:])
    assert 0 < error(cached, full) < 0.1


def test_a_repeated_forward_and_several_cards_change_no_bit(model, monkeypatch):
    expected, calls, add_mlp = sample(model, 6, step_cache=0.5)[0], [], Schedule.add_mlp_
    with monkeypatch.context() as patch:
        with_speeds(patch)
        assert identical(sample(model, 6, step_cache=0.5, devices=devices(2), split="blocks")[0], expected)

    def fail_in_a_skipped_and_a_full_step(*args):
        calls.append(add_mlp(*args))
        if len(calls) in (3, 8):
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Schedule, "add_mlp_", fail_in_a_skipped_and_a_full_step)
    assert identical(sample(model, 6, step_cache=0.5)[0], expected)


def test_it_needs_the_scheduler(model):
    with pytest.raises(h3lean.UnsupportedError, match="step_cache needs the video scheduler"):
        lean(model, step_cache=0.1)
