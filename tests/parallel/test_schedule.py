"""Several shards in one process against one. On a GPU each has its own streams and buffers."""

import functools
import gc
import weakref

import pytest
import torch
from diffusers import hooks
from peft import LoraConfig
from shards import CLIP, devices, float_model, int8_model, lean, run, with_delays, with_speeds
from support import CUT, DEVICE, TEXT_TOKENS, error, identical

import h3lean
from h3lean import Sparse
from h3lean.bench.in_diffusers import inputs
from h3lean.geometry import Clip
from h3lean.parallel import local, placement
from h3lean.parallel.worker import Worker

ROUNDING = 2e-5
SPLITS = ["heads", "blocks"]


@pytest.fixture(scope="module")
def model():
    return int8_model()


@pytest.fixture(scope="module")
def expected(model):
    return run(lean(model))


@pytest.fixture(autouse=True)
def equal_cards(monkeypatch):
    with_speeds(monkeypatch)


def shards(optimized):
    return optimized.h3lean.run.record.plan.shards


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("heads", [(6, 4), (4, 4, 2), (4, 2, 2, 2), (2, 8), (2, 6, 2), (0, 2, 6, 2)], ids=str)
def test_shards_change_no_bit(model, expected, monkeypatch, heads, split):
    with_speeds(monkeypatch, *(count + 0.01 for count in heads))
    sharded = lean(model, devices=devices(len(heads)), split=split, heads_per_group=2)
    assert identical(run(sharded), expected)
    assert sum(shard.tokens > 0 for shard in shards(sharded)) == (len(heads) if split == "blocks" else 1)
    assert tuple(shard.heads for shard in shards(sharded)) == heads


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "settings",
    [
        {"kernels": "kitchen"},
        {"kernels": "kitchen", "memory": "lowest", **CUT},
        {"kernels": "no_triton", "chunk_tokens": 128},
        {"sparse": Sparse(steps="all", min_tokens=0)},
        pytest.param({"sparse": Sparse(steps="all", min_tokens=0), "kernels": "kitchen"}, marks=pytest.mark.gpu),
        pytest.param({"attention": "int8"}, marks=pytest.mark.gpu),
        pytest.param({"attention": "int8", "kernels": "kitchen"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_every_kernel_set_gives_its_own_bits(model, settings, split):
    assert identical(run(lean(model, devices=devices(3), split=split, **settings)), run(lean(model, **settings)))


@pytest.mark.parametrize("split", SPLITS)
def test_copies_through_the_host_change_no_bit(model, expected, monkeypatch, split):
    monkeypatch.setattr(placement, "is_direct", lambda *_: False)
    monkeypatch.setattr(local, "STAGING_BYTES", 50_000)
    assert identical(run(lean(model, devices=devices(3), split=split)), expected)


@pytest.mark.parametrize("split", SPLITS)
def test_float_weights_match_to_rounding(split):
    model = float_model()
    assert error(run(lean(model, devices=devices(4), split=split)), run(model)) < ROUNDING


def test_per_token_timesteps_and_fewer_tiles_than_shards(model):
    for clip in (CLIP, Clip(192, 160, 22), Clip(32, 32, 5)):
        rows = torch.arange(clip.tokens + TEXT_TOKENS, device=DEVICE) % 3
        changes = {"timestep": torch.tensor([0.1, 0.5, 0.9], device=DEVICE), "timestep_indices": rows}
        sharded = lean(model, devices=devices(4), split="blocks")
        assert identical(run(sharded, clip, **changes), run(lean(model), clip, **changes))


def test_a_batch_shares_heads(model):
    arguments = inputs(model, CLIP, TEXT_TOKENS)
    changes = {name: torch.cat([arguments[name], -arguments[name]]) for name in arguments if "states" in name}
    assert identical(run(lean(model, devices=devices(2)), **changes), run(lean(model), **changes))


@pytest.mark.parametrize("how", ["hook", "wrapper"])
def test_code_between_blocks_sees_the_whole_residual(model, how):
    def first_result(optimized):
        block, seen = optimized.transformer_blocks[0], []
        if how == "hook":
            block.register_forward_hook(lambda _, __, out: seen.append(out.clone()))
        else:
            forward = block.forward
            block.forward = lambda *args: seen.append(forward(*args).clone()) or seen[-1].clone()
        run(optimized)
        return seen

    sharded = lean(model, devices=devices(2))
    assert identical(first_result(sharded), first_result(lean(model)))
    assert "only heads, as a patch or hook" in sharded.h3lean.report
    with pytest.raises(h3lean.UnsupportedError, match="split=blocks cannot run, as a patch or hook"):
        first_result(lean(model, devices=devices(2), split="blocks"))


def test_a_residual_that_is_moved_unseen_is_an_error(model):
    sharded = lean(model, devices=devices(2), split="blocks")
    block = sharded.transformer_blocks[1]
    block.forward = functools.partial(lambda forward, x, *args: forward(x.clone(), *args), block.forward)
    with pytest.raises(h3lean.UnsupportedError, match="moved the residual"):
        run(sharded)


@pytest.mark.parametrize("dora", [False, True])
def test_a_plain_lora_travels_and_others_stay_on_the_models_card(dora):
    model = float_model()
    model.add_adapter(LoraConfig(r=4, init_lora_weights=False, target_modules=["to_k", "ff.net.2"], use_dora=dora))
    sharded = lean(model, devices=devices(3))
    assert error(run(sharded), run(model)) < ROUNDING
    assert ("only heads, as some layers" in sharded.h3lean.report) == dora


def test_offloaded_blocks_are_lent_as_they_arrive():
    model = float_model()
    arguments, expected = inputs(model, CLIP, TEXT_TOKENS), run(model)
    hooks.apply_group_offloading(model, DEVICE, offload_type="block_level", num_blocks_per_group=1)
    h3lean.optimize(model, devices=devices(2), split="blocks")
    assert error(model(**arguments, return_dict=False), expected) < ROUNDING


def test_in_heads_mode_no_weight_travels(model, monkeypatch):
    widths, send = set(), local.LocalTransport.send
    sharded = lean(model, devices=devices(2), split="heads", heads_per_group=2)
    run(sharded)
    monkeypatch.setattr(local.LocalTransport, "send", lambda *args: widths.update(map(len, args[-1])) or send(*args))
    run(sharded)
    assert widths == {CLIP.tokens + TEXT_TOKENS}


def fail_on_another_card(monkeypatch, fault, times):
    """Raise from the second shard's attention. Returns weak references to every buffer that received."""
    attend, receive, failures, tensors = Worker.attend, local.LocalTransport.receive, [], []

    def attend_or_fail(worker, **kwargs):
        if worker.shard == 1 and len(failures) < times:
            failures.append(1)
            raise fault("on the second card")
        attend(worker, **kwargs)

    def watched(transport, shard, peer, buffers):
        tensors.extend(weakref.ref(each.untyped_storage()) for each in buffers)
        receive(transport, shard, peer, buffers)

    monkeypatch.setattr(Worker, "attend", attend_or_fail)
    monkeypatch.setattr(local.LocalTransport, "receive", watched)
    return tensors


@pytest.mark.parametrize("split", SPLITS)
def test_running_out_of_memory_on_another_card_is_retried(model, expected, monkeypatch, split):
    fail_on_another_card(monkeypatch, torch.OutOfMemoryError, times=1)
    sharded = lean(model, devices=devices(2), split=split)
    assert identical(run(sharded), expected)
    assert sharded.h3lean.run.record.plan.heads_per_group == 2


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("split", SPLITS)
def test_after_an_error_or_cancel_nothing_is_left(model, expected, monkeypatch, split, fault):
    sharded = lean(model, devices=devices(3), split=split)
    tensors = fail_on_another_card(monkeypatch, fault, times=100)
    streams = (
        [stream for shard in range(3) for stream in local._streams(DEVICE, shard)] if DEVICE.type == "cuda" else []
    )
    if streams:
        with_delays(monkeypatch, 0)
    gc.disable()
    try:
        with pytest.raises(fault, match="on the second card"):
            run(sharded)
        assert all(stream.query() for stream in streams)
        assert tensors and not any(tensor() is not None for tensor in tensors)
    finally:
        gc.enable()
    monkeypatch.undo()
    assert identical(run(sharded), expected)
