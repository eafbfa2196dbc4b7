"""When a checkpoint takes other values of `memory` and `budget_gib` for the same."""

from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from workloads import HOPPER, KITCHEN, workload

from h3lean.plan import Room, choose
from h3lean.settings import Settings

ROOMY, TIGHT = Room(2**40), Room(1 << 30)
AUTO, BUDGET = {"memory": "auto", "budget_gib": 0.0}, {"memory": "auto", "budget_gib": 8.0}
DIALS = st.fixed_dictionaries(
    {"memory": st.sampled_from(["auto", "lowest"]), "budget_gib": st.just(0.0) | st.floats(0.5, 1.5)}
)
INT8 = workload(38_000, KITCHEN)


@pytest.fixture
def same_bits(tmp_path_factory, monkeypatch):
    from comfy_execution.graph import DynamicPrompt
    from comfy_execution.utils import CurrentNodeContext

    from h3lean.hosts.comfyui.checkpoints import plans

    graph = DynamicPrompt({})
    monkeypatch.setattr(plans, "running_graph", lambda: graph)

    def same_bits(work, first, second, room=ROOMY, steady=True, patches=()):
        monkeypatch.setattr("folder_paths.user_directory", str(tmp_path_factory.mktemp("user")))
        job, dials = SimpleNamespace(workload=work, is_steady=steady), Settings(**first)
        patcher = SimpleNamespace(patches=patches, is_dynamic=lambda: False)
        with CurrentNodeContext("prompt", "sampler"):
            plans.note(job, choose(work, dials, room), dials, patcher)
        plans.remember(graph, "sampler", "a" * 64, first)
        return plans.standing_for("a" * 64, second) == first

    return same_bits


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.sampled_from([HOPPER, KITCHEN]), DIALS, DIALS)
def test_exactly_where_the_planner_would_choose_the_same_form(same_bits, costs, first, second):
    work = workload(38_000, costs)
    before, after = (choose(work, Settings(**dials), ROOMY) for dials in (first, second))
    assume(before and first != second)
    assert same_bits(work, first, second) == bool(after and after.compact == before.compact)


def test_never_where_more_than_the_form_rounds_by_the_plan(same_bits):
    assert same_bits(INT8, AUTO, BUDGET)
    assert not same_bits(INT8, AUTO, BUDGET, steady=False)
    assert not same_bits(INT8, AUTO, BUDGET, patches=["a LoRA"])


def test_a_run_that_free_memory_forced_to_round_stands_for_no_other(same_bits):
    assert choose(INT8, Settings(), TIGHT).compact
    assert not same_bits(INT8, AUTO, {"memory": "lowest", "budget_gib": 0.0}, TIGHT)
