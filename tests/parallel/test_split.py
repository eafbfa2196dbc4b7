from dataclasses import replace

import pytest
import workloads
from hypothesis import given
from hypothesis import strategies as st

from h3lean import DoesNotFitError
from h3lean.backends.costs import HOPPER_EXACT, KITCHEN_INT8, AttentionCosts
from h3lean.geometry import TILE
from h3lean.parallel.costs import Capacity
from h3lean.parallel.split import choose_split
from h3lean.plan import MAX_ELEMENTS, Room, choose, least_bytes
from h3lean.settings import Settings
from h3lean.units import GIB

HOPPER = workloads.workload(93_312, workloads.HOPPER, HOPPER_EXACT)
KITCHEN = workloads.workload(93_312, workloads.KITCHEN)
FLOATS = workloads.workload(93_312, workloads.FLOATS)
PCIE5 = 50


def card(speed=1.0, link=PCIE5, gib=80.0, **others):
    return Capacity("", speed, 132, link, Room(int(gib * GIB)), **others)


def named(*cards):
    return [replace(each, name=f"cuda:{index}", has_model=index == 0) for index, each in enumerate(cards)]


def split(*cards, work=HOPPER, all_cards=True, **settings):
    return choose_split(work, Settings(**settings), named(*cards), all_cards)


cards = st.builds(card, st.floats(0.1, 2), st.floats(0.5, 400), st.floats(0.1, 24), takes_tokens=st.booleans())


@given(
    st.sampled_from([HOPPER, KITCHEN, FLOATS]),
    st.integers(1, 300_000),
    st.builds(card, gib=st.floats(1, 40)),
    st.lists(cards, min_size=1, max_size=3),
    st.fixed_dictionaries(
        {
            "split": st.sampled_from(["auto", "heads", "blocks"]),
            "memory": st.sampled_from(["auto", "lowest"]),
            "heads_per_group": st.sampled_from([0, 4]),
        }
    ),
)
def test_a_split_covers_the_block_and_fits_every_card(work, tokens, main, others, settings):
    work = replace(work, tokens=tokens)
    try:
        shards = split(main, *others, work=work, **settings).shards
    except DoesNotFitError as refusal:
        assert all(f"cuda:{index} has" in str(refusal) for index in range(len(others) + 1))
        # A card that could run the job alone, with room for a round in flight, is never the reason.
        enough = least_bytes(work, Settings(heads_per_group=settings["heads_per_group"])) + GIB // 2 + 6_000 * tokens
        assert min(each.room.free_bytes for each in (main, *others)) < enough
        return
    assert len({shard.card.name for shard in shards}) == len(others) + 1 and shards[0].card.has_model
    assert sum(shard.heads for shard in shards) == 56 and all(shard.heads for shard in shards[1:])
    assert sum(shard.tokens for shard in shards) == tokens
    assert len({len(shard.groups) for shard in shards}) == len({shard.plan.compact for shard in shards}) == 1
    for shard in shards:
        assert shard.plan.peak_bytes <= shard.card.room.free_bytes
        assert shard.tokens == 0 or (shard.card.takes_tokens and shard.tokens >= min(tokens, TILE))
        assert all(group % 2 == 0 and group * 3 * 128 * tokens < MAX_ELEMENTS for group in shard.groups)
        assert max(shard.groups) <= (settings["heads_per_group"] or 56)


def test_equal_cards_on_fast_links_share_whole_blocks_equally():
    shards = split(*[card()] * 4, all_cards=False).shards
    assert [shard.heads for shard in shards] == [14] * 4
    assert all(abs(shard.tokens - 93_312 / 4) < TILE for shard in shards)


def test_shards_follow_speed():
    fast, slow = split(card(), card(speed=0.5)).shards
    assert 1.8 < fast.heads / slow.heads < 2.2
    assert 1.9 < fast.tokens / slow.tokens < 2.1


def test_shards_follow_the_links():
    """Slots of 16, 4 and 1 lanes."""
    main, four_lanes, one_lane = split(card(0.2, 12), card(0.2, 6), card(0.2, 0.3)).shards
    assert one_lane.tokens == 0 < one_lane.heads < four_lanes.heads <= main.heads


def test_shards_follow_free_memory():
    _, tight, roomy = split(card(), card(gib=1.2), card(), split="blocks").shards
    assert 0 < tight.tokens < roomy.tokens / 1.5


@pytest.mark.parametrize("useless", [card(speed=0.01), card(link=0.05), card(gib=0.2)])
def test_auto_drops_a_card_that_would_not_help(useless):
    assert split(card(), useless, all_cards=False) is None
    assert [shard.card.name for shard in split(card(), useless, card(), all_cards=False).shards] == ["cuda:0", "cuda:2"]


@pytest.mark.parametrize("work", [HOPPER, replace(HOPPER, kernels=(KITCHEN_INT8,)), KITCHEN])
def test_in_heads_mode_other_cards_need_little(work):
    assert all(
        shard.plan.peak_bytes < 0.78 * GIB for shard in split(*[card()] * 4, work=work, split="heads").shards[1:]
    )


def test_a_second_card_makes_room_for_a_longer_clip():
    work = replace(KITCHEN, tokens=220_000)
    main = card(gib=0.97 * least_bytes(work, Settings()) / GIB)
    assert choose(work, Settings(), main.room) is None
    first, second = split(main, card(speed=0.7, link=25, gib=20), work=work, all_cards=False).shards
    assert first.tokens < second.tokens


def test_more_cards_never_bring_in_the_form_that_changes_the_result():
    tight = card(gib=0.42)
    assert split(card(), tight, work=replace(KITCHEN, kernels=(AttentionCosts(1.9),)), all_cards=False) is None
