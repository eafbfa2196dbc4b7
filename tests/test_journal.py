"""The journal and its folder, with no host."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from h3lean.sampling.journal import Forward, Journal
from h3lean.store.runs import MOST_PROMPTS, kept_runs, run_with
from h3lean.store.values import Snapshot

STEP = 40_000  # bytes


def attempt(folder, inputs, name="a", prompt=None, limit=2**30, gain=2.0, doubted=False, **about):
    """The inputs that had to be computed, and the notes."""
    kept, notes, computed = run_with(folder, name * 16), [], []
    journal = Journal(kept, limit, notes.append, lambda: kept.describe({"prompt": prompt or name, **about}))
    journal.doubted = doubted
    for value in inputs:
        x = torch.full([STEP // 4], float(value))

        def compute(x=x, value=value):
            computed.append(value)
            return [x * gain]

        [result], _ = journal.evaluate(x, compute, x.device, lambda: Forward(1, {}, 0, False, False))
        assert torch.equal(result, x * gain)
        result.zero_()  # as a wrapper may
    journal.close()
    return computed, " ".join(notes)


def names(folder):
    return "".join(sorted(run.folder.name[0] for run in kept_runs(folder)))


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), max_size=4))
def test_exactly_the_common_beginning_is_replayed(tmp_path_factory, attempts):
    folder, kept = tmp_path_factory.mktemp("runs"), []
    for inputs in attempts:
        common = max(n for n in range(len(inputs) + 1) if inputs[:n] == kept[:n])
        assert attempt(folder, inputs)[0] == inputs[common:]
        kept = kept if common == len(inputs) else inputs


@pytest.mark.parametrize("doubts", [(True, False), (False, True)])
def test_a_doubt_on_either_side_has_the_first_step_checked(tmp_path, doubts):
    attempt(tmp_path, [1, 2, 3], doubted=doubts[0])
    assert attempt(tmp_path, [1, 2, 3], doubted=doubts[1])[0] == [1]
    assert attempt(tmp_path, [1], doubted=doubts[1], gain=3.0)[0] == [1]
    assert attempt(tmp_path, [1, 2, 3], gain=3.0)[0][-2:] == [2, 3]


def test_the_last_few_prompts_are_kept_and_delivered_ones_go_first(tmp_path):
    attempt(tmp_path, [1], "0")
    attempt(tmp_path, [1], "1", delivered=True)
    for name in "2345":
        attempt(tmp_path, [1], name, prompt="a film")
    for name in "abc"[: MOST_PROMPTS - 2]:
        attempt(tmp_path, [1], name)
    attempt(tmp_path, [], "e")
    assert names(tmp_path) == "02345ab"
    attempt(tmp_path, [1], "f")
    assert names(tmp_path) == "2345abf"


def test_the_limit_drops_older_runs_and_then_keeps_a_beginning(tmp_path):
    limit = int(4.5 * STEP)
    attempt(tmp_path, [1, 2], "a", limit=limit)
    assert "cache's limit" in attempt(tmp_path, range(6), "b", limit=limit)[1]
    assert names(tmp_path) == "b" and kept_runs(tmp_path)[0].size <= limit
    assert attempt(tmp_path, range(6), "b", limit=limit)[0] == [4, 5]


def test_the_last_of_a_disk_is_left_for_the_video(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100 * STEP))
    assert "nearly full" in attempt(tmp_path, [1, 2])[1]
    assert names(tmp_path) == ""


def test_an_entry_in_the_wrong_place_is_not_replayed(tmp_path):
    attempt(tmp_path, [1, 1, 1])
    first, second, _ = sorted(tmp_path.glob("*/*.h3step"))
    shutil.copy(first, second)
    computed, notes = attempt(tmp_path, [1, 1, 1])
    assert computed == [1, 1] and "damaged" in notes


def test_values_count_by_every_bit_and_not_by_layout():
    x = torch.arange(6.0).view(2, 3)
    same = [{"a": x, "b": 1}, {"b": 1, "a": x.T.contiguous().T}]
    different = [x, -x, x.view(3, 2), x.view(torch.int32), [x], 1, 1.0, "1", None, "tensor 0", {"a": x, "b": 2}]
    assert len({Snapshot(each).digest() for each in same + different}) == len(different) + 1
