"""The scaling model of the benchmarks."""

import pytest

from benchmarks import published
from benchmarks.timeline import MAIN, Link, replay


def test_copies_wait_in_line_only_for_their_own_ends():
    copies = [("copy", 0, 1, 10**9), ("copy", 2, 3, 10**9), ("copy", 2, 1, 10**9)]
    marks = [("event", (3, "incoming"), "first"), ("event", (1, "incoming"), "second")]
    work = [("work", MAIN, 15), ("wait", MAIN, "first"), ("work", MAIN, 1), ("event", MAIN, "end")]
    assert replay(copies + marks + work, Link(100)) == pytest.approx({"first": 10.01, "second": 20.02, "end": 16})


@pytest.mark.parametrize("row", published.speedups(), ids=lambda row: str(row["cards"]))
@pytest.mark.parametrize("part", ["step", "attention"])
def test_it_predicts_the_published_table(row, part):
    assert row[f"{part}, modelled"] == pytest.approx(row[f"{part}, published"], rel=0.15)
