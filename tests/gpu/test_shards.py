"""What only real streams and devices can show: races, tensors on the wrong card, and memory."""

import pytest
import torch
from shards import devices, float_model, int8_model, lean, run, with_delays, with_speeds
from support import DEVICE, error, identical

from h3lean import Sparse
from h3lean.bench import synthetic
from h3lean.bench.in_diffusers import inputs, load
from h3lean.bench.measure import StepMeter
from h3lean.cli import bench
from h3lean.geometry import Clip
from h3lean.parallel import local, placement

pytestmark = pytest.mark.gpu

SPLITS = ["heads", "blocks"]
KERNELS = [{}, {"attention": "int8"}, {"sparse": Sparse(steps="all", min_tokens=0)}]


@pytest.fixture(scope="module")
def full_width():
    return load(synthetic.checkpoint(synthetic.Recipe(blocks=2), DEVICE), torch.bfloat16)


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("speeds", [(1, 1), (1, 3, 1), (2, 1, 1, 1)], ids=str)
def test_delays_change_no_bit(monkeypatch, speeds, split, direct):
    model = int8_model()
    with_speeds(monkeypatch, *speeds)
    monkeypatch.setattr(placement, "is_direct", lambda *_: direct)
    monkeypatch.setattr(local, "STAGING_BYTES", 300_000)
    sharded = lean(model, devices=devices(len(speeds)), split=split, heads_per_group=2)
    for seed in range(3):
        timestep = torch.tensor([0.1, 0.2], device=DEVICE) * seed  # so that stale buffers hold wrong numbers
        with monkeypatch.context() as delays:
            with_delays(delays, seed)
            result = run(sharded, timestep=timestep)
        assert identical(result, run(lean(model), timestep=timestep))


@pytest.mark.parametrize("stream", ["work", "outgoing"])
def test_those_delays_expose_a_missing_wait(monkeypatch, stream):
    model, create = int8_model(), local.Card.__init__
    with_speeds(monkeypatch)
    sharded = lean(model, devices=devices(3), split="heads", heads_per_group=2)
    expected = run(sharded)

    def impatient(card, *args):
        create(card, *args)
        getattr(card, stream).wait = lambda _: None

    monkeypatch.setattr(local.Card, "__init__", impatient)
    monkeypatch.setattr("h3lean.hosts.diffusers.forward.require_finite", lambda *_: None)

    def is_wrong(seed):
        with monkeypatch.context() as delays:
            with_delays(delays, seed)
            run(sharded, timestep=torch.ones(2, device=DEVICE))
            return not identical(run(sharded), expected)

    assert any(map(is_wrong, range(5)))


@pytest.mark.parametrize("kernels", ["auto", "kitchen"])
@pytest.mark.parametrize("settings", KERNELS, ids=["exact", "int8", "sol"])
def test_full_width_blocks_change_no_bit(full_width, monkeypatch, settings, kernels):
    clip = Clip(640, 384, 56)
    expected = run(lean(full_width, kernels=kernels, **settings), clip)
    for speeds, split in (((1, 1), "blocks"), ((3, 2, 1), "heads"), ((1, 2, 1, 3), "blocks")):
        with monkeypatch.context() as patch:
            with_speeds(patch, *speeds)
            with_delays(patch, 0)
            sharded = lean(full_width, devices=devices(len(speeds)), split=split, kernels=kernels, **settings)
            assert identical(run(sharded, clip), expected)


@pytest.mark.parametrize("kernels", ["auto", "kitchen"])
@pytest.mark.parametrize("split", SPLITS)
def test_the_shards_plans_cover_their_peak_and_nothing_stays(full_width, split, kernels):
    arguments, meter = inputs(full_width, Clip(1056, 608, 107)), StepMeter(DEVICE)
    sharded = lean(full_width, devices=devices(3), split=split, kernels=kernels)
    sharded(**arguments)
    before = torch.cuda.memory_allocated()
    meter(sharded, **arguments)
    assert 0.4 < meter.peak_bytes / sum(shard.plan.peak_bytes for shard in sharded.h3lean.run.record.plan.shards) <= 1
    assert torch.cuda.memory_allocated() <= before  # a collection may free an earlier test's


@pytest.mark.parametrize("split", SPLITS)
def test_the_cpu_as_a_second_device(monkeypatch, split):
    """Its products round differently, so this is to rounding."""
    model = float_model()
    with_speeds(monkeypatch)
    sharded = lean(model, devices=[DEVICE, "cpu", DEVICE], split=split, kernels="no_triton", heads_per_group=2)
    assert error(run(sharded), run(model)) < 5e-5
    assert all(shard.heads for shard in sharded.h3lean.run.record.plan.shards)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("settings", KERNELS, ids=["exact", "int8", "sol"])
def test_two_physical_cards_change_no_bit(full_width, monkeypatch, settings, split, direct):
    if not direct:
        monkeypatch.setattr(placement, "is_direct", lambda *_: False)
    clip = Clip(864, 480, 124)
    assert identical(
        run(lean(full_width, devices=2, split=split, **settings), clip), run(lean(full_width, **settings), clip)
    )


def test_bench_measures_and_verifies_several_cards(capsys):
    bench.run(None, [Clip(640, 384, 56)], ["lean"], 2, 1, "int8", False, None, f"{DEVICE},{DEVICE}")
    assert "lean-multi: bit-identical to one card" in capsys.readouterr().out
