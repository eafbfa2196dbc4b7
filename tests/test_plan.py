import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from workloads import FLOATS, HOPPER, KITCHEN, OPAQUE, workload

from h3lean import Sparse, UnsupportedError
from h3lean.backends.costs import HOPPER_INT8, AttentionCosts, vsa_costs
from h3lean.geometry import Clip, token_chunks
from h3lean.plan import (
    LOWEST_ALLOWANCE,
    Guest,
    Room,
    Workload,
    candidates,
    choose,
    least_bytes,
    pool_bytes,
    refusal,
    shrink,
)
from h3lean.sampling.moment import Moment
from h3lean.sampling.run import Run
from h3lean.settings import Settings
from h3lean.units import GIB

ROOMY = Room(80 * GIB)


@st.composite
def workloads(draw):
    rank = draw(st.sampled_from([0, 384]))
    backends = st.sampled_from([replace(each, rank=rank) for each in (HOPPER, KITCHEN, FLOATS, OPAQUE)])
    sublayers = st.lists(backends, min_size=1, max_size=2, unique=True).map(tuple)
    return Workload(
        draw(st.integers(1, 400_000)),
        draw(sublayers),
        draw(sublayers),
        (AttentionCosts(draw(st.sampled_from([1.05, 2.05, 3.0])), gated=draw(st.booleans())),),
        keep_heads_together=draw(st.booleans()),
        spare_bytes_per_token=draw(st.sampled_from([0, 30_000])),
        step_cache=draw(st.booleans()),
    )


settings = st.builds(Settings, memory=st.sampled_from(["auto", "lowest"]), chunk_tokens=st.sampled_from([0, 0, 65536]))


@pytest.mark.parametrize(
    ("clip", "video", "audio"),
    [(Clip(864, 480, 124), 14_985, 414), (Clip(1344, 768, 362), 107_856, 1206), (Clip(1344, 768, 110), 37_296, 414)],
)
def test_token_counts(clip, video, audio):
    assert (clip.video_tokens, clip.audio_tokens) == (video, audio)


@given(st.integers(1, 50_000), st.integers(1, 64))
def test_chunks_tile_the_sequence_without_slivers(tokens, tiles):
    chunks = token_chunks(tokens, tiles * 128)
    assert [chunk.start for chunk in chunks] + [tokens] == [0] + [chunk.stop for chunk in chunks]
    assert all(min(tokens, 128) <= chunk.stop - chunk.start < (tiles + 1) * 128 for chunk in chunks)


@given(workloads(), settings, st.integers(0, 40 * GIB))
def test_a_plan_fits_and_exists_whenever_the_smallest_does(work, settings, free):
    plan = choose(work, settings, Room(free))
    assert (plan is None) == (least_bytes(work, settings) > free)
    assert plan is None or plan.peak_bytes <= free


@given(workloads(), settings)
def test_no_tensor_outgrows_32_bit_offsets(work, settings):
    plan = choose(work, settings, Room(1000 * GIB))
    assert work.tokens * work.kernels[0].parts * plan.heads_per_group * 128 < 2**31
    assert (max(plan.chunk, plan.mlp_chunk) + 127) * 2 * work.widths.ffn < 2**31


@given(workloads())
def test_shrinking_ends_at_the_smallest_plan(work):
    plans = [choose(work, Settings(), ROOMY)]
    while smaller := shrink(work, Settings(), plans[-1]):
        assert smaller.peak_bytes < plans[-1].peak_bytes
        plans.append(smaller)
    assert plans[-1].peak_bytes == least_bytes(work, Settings())
    assert len(plans) < 20


@pytest.mark.parametrize("tokens", [15_655, 37_966, 93_312, 218_000, 315_000])
@pytest.mark.parametrize(("costs", "kib"), [(HOPPER, 23), (KITCHEN, 23), (FLOATS, 30)])
def test_lowest_stays_within_the_published_bound(tokens, costs, kib):
    work = workload(tokens, costs)
    assert choose(work, Settings(memory="lowest"), ROOMY).peak_bytes <= tokens * kib * 1024 + 0.6 * GIB


def test_auto_changes_the_result_only_when_nothing_else_fits():
    work = workload(93_312, KITCHEN, AttentionCosts(1.0))
    plain = least_bytes(replace(work, attention=(replace(KITCHEN, can_compact=False),)), Settings())
    smallest_plain = min(
        free for free in range(2 * GIB, 4 * GIB, 2**24) if not choose(work, Settings(), Room(free + GIB // 4)).compact
    )
    assert abs(smallest_plain + GIB // 4 - plain) < GIB // 32
    assert choose(work, Settings(), Room(plain - GIB // 8)).compact


def test_a_foreign_attention_gets_all_heads_while_they_fit():
    work = workload(93_312, FLOATS, keep_heads_together=True)
    assert choose(work, Settings(), ROOMY).heads_per_group == 56
    assert choose(work, Settings(), Room(4 * GIB)).heads_per_group < 56


@pytest.mark.parametrize("tokens", [15_655, 37_966, 109_318])
def test_spare_memory_never_buys_a_plan_larger_than_stock(tokens):
    work = replace(workload(tokens, KITCHEN), kernels=(vsa_costs(False, tokens, tokens // 56, 0.1),))
    assert pool_bytes(work, choose(work, Settings(), ROOMY)) < tokens * 120 * 1024


@given(workloads(), settings, st.integers(0, 8 * GIB))
def test_weights_stream_in_smaller_pieces_only_when_memory_is_short(work, settings, free):
    least, squeezed = least_bytes(work, settings), choose(work, settings, Room(free, squeezed_bytes=GIB))
    assert squeezed == choose(work, settings, Room(free if free >= least + LOWEST_ALLOWANCE else free + GIB))
    assert (squeezed is None) == (least > free + GIB)


def test_a_short_clip_is_not_cut_into_more_groups_than_python_can_launch():
    work = workload(15_655, HOPPER, HOPPER_INT8)
    assert choose(work, Settings(), Room(10 * GIB, 20 * GIB)).heads_per_group >= 14


def test_a_tight_card_keeps_weights_resident_with_a_smaller_plan():
    work = workload(37_966, HOPPER)
    assert choose(work, Settings(), Room(20 * GIB, 20 * GIB)).peak_bytes < choose(work, Settings(), ROOMY).peak_bytes


def test_a_refusal_names_the_longest_clip_that_fits():
    clip, free = Clip(1344, 768, 362), 3 * GIB // 2
    work = workload(clip.tokens, KITCHEN)
    message = str(refusal(work, Settings(), free, clip))
    assert "109,062 tokens" in message
    assert "1.50 GiB is free" in message
    frames = int(re.match(r"Shorten the clip to (\d+) frames at 1344x768", message)[1])
    fits = [
        choose(replace(work, tokens=Clip(1344, 768, n).tokens), Settings(), Room(free)) for n in (frames, frames + 17)
    ]
    assert [bool(plan) for plan in fits] == [True, False]


def test_a_refusal_names_the_budget_that_is_enough():
    work = workload(100_000, KITCHEN)
    budget = float(
        re.match(r"Raise budget_gib to (\S+),", str(refusal(work, Settings(budget_gib=1), 8 * GIB, None)))[1]
    )
    assert [bool(choose(work, Settings(budget_gib=each), Room(8 * GIB))) for each in (budget, budget - 0.01)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Settings, "attention", "sage"),
        (Settings, "memory", None),
        (Settings, "heads_per_group", 3),
        (Settings, "chunk_tokens", -128),
        (Settings, "budget_gib", float("nan")),
        (Settings, "sparse", "sol"),
        (Sparse, "density", 0),
        (Sparse, "density", 15),
        (Sparse, "method", "spark"),
        (Settings, "step_cache", -0.1),
    ],
)
def test_a_bad_setting_is_named(kind, name, value):
    with pytest.raises(UnsupportedError, match=f"^{name} must be"):
        kind(**{name: value})


def test_eviction_is_tried_before_a_plan_that_changes_the_result(monkeypatch):
    work, settings = workload(93_312, KITCHEN, AttentionCosts(1.0)), Settings(heads_per_group=2, chunk_tokens=512)
    job, host, forms = mock.Mock(workload=work, tokens=work.tokens, notes=[]), mock.Mock(room=lambda: ROOMY), []
    monkeypatch.setattr("h3lean.sampling.run.Job", lambda *_: job)
    monkeypatch.setattr("h3lean.sampling.run.summary", lambda *_: "")

    def forward():
        forms.append(step.schedule.plan.compact)
        raise torch.OutOfMemoryError

    run = Run(settings)
    with pytest.raises(torch.OutOfMemoryError), run.step("request", host, Moment(1.0)) as step:
        step.forward(forward, blocks=2)
    assert run.record.plan is None  # a step that failed changes nothing
    assert forms == [False, False, True, True]
    wanted = [call.args[0] for call in host.make_room.call_args_list]
    assert wanted[1] == wanted[0] + GIB


def test_a_guest_counts_in_the_plan_and_is_named_in_a_refusal():
    work = workload(93_312, KITCHEN, guests=(Guest("the patch of Sage pack", attending=100_000),))
    assert least_bytes(work, Settings()) > 93_312 * 110_000
    alone = least_bytes(replace(work, guests=()), Settings())
    assert f"Without the patch of Sage pack, it would need {alone / GIB:.2f}" in str(
        refusal(work, Settings(), GIB, None)
    )


def test_the_step_cache_leaves_the_card_when_memory_is_short():
    plain = workload(37_966, KITCHEN)
    work, lowest = replace(plain, step_cache=True), Settings(memory="lowest")
    assert choose(work, Settings(), ROOMY).keep_cache
    assert not choose(work, Settings(), Room(least_bytes(work, Settings()) + GIB // 4)).keep_cache
    assert choose(work, lowest, ROOMY).peak_bytes - choose(plain, lowest, ROOMY).peak_bytes < 1024 * work.tokens


@given(st.integers(1000, 300_000), st.floats(1, 40))
def test_a_plan_leaves_room_for_the_pools_holes_unless_none_can(tokens, gib):
    work = workload(tokens, HOPPER)
    if chosen := choose(work, Settings(), Room(int(gib * GIB))):
        least = min(pool_bytes(work, each) for each in candidates(work, Settings()))
        assert chosen.peak_bytes < pool_bytes(work, chosen) <= max(least, gib * GIB)
