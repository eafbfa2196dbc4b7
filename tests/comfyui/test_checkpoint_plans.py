"""When a checkpoint takes other values of `memory` and `budget_gib` for the same."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from h3lean.geometry import Widths
from h3lean.plan import Room, Route, Workload, choose
from h3lean.settings import Settings

ROOMY, TIGHT = Room(2**40), Room(1 << 30)
AUTO, BUDGET = {"memory": "auto", "budget_gib": 0.0}, {"memory": "auto", "budget_gib": 8.0}
DIALS = st.fixed_dictionaries(
    {"memory": st.sampled_from(["auto", "lowest"]), "budget_gib": st.just(0.0) | st.floats(0.5, 1.5)}
)
INT8 = Workload(38_000, Widths(), can_compact=True)


@pytest.fixture
def same_bits(tmp_path_factory, monkeypatch):
    from comfy_execution.graph import DynamicPrompt
    from comfy_execution.utils import CurrentNodeContext

    from h3lean.hosts.comfyui.checkpoints import plans

    graph = DynamicPrompt({})
    monkeypatch.setattr(plans, "running_graph", lambda: graph)

    def same_bits(work, first, second, room=ROOMY, layer=Route.FUSED, patches=()):
        monkeypatch.setattr("folder_paths.user_directory", str(tmp_path_factory.mktemp("user")))
        job = SimpleNamespace(workload=work, layers=[SimpleNamespace(route=layer)])
        engine = SimpleNamespace(settings=Settings(**first), plan=choose(work, Settings(**first), room))
        with CurrentNodeContext("prompt", "sampler"):
            plans.note(job, engine, SimpleNamespace(patches=patches, is_dynamic=lambda: False))
        plans.remember(graph, "sampler", "a" * 64, first)
        return plans.standing_for("a" * 64, second) == first

    return same_bits


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.sampled_from([Route.FUSED, Route.WEIGHTS]), DIALS, DIALS)
def test_exactly_where_the_planner_would_choose_the_same_form(same_bits, route, first, second):
    work = replace(INT8, attention_route=route, mlp_route=route)
    before, after = (choose(work, Settings(**dials), ROOMY) for dials in (first, second))
    assume(before and first != second)
    assert same_bits(work, first, second) == bool(after and after.compact == before.compact)


def test_never_where_more_than_the_form_rounds_by_the_plan(same_bits):
    assert same_bits(INT8, AUTO, BUDGET)
    assert not same_bits(INT8, AUTO, BUDGET, layer=Route.WEIGHTS)
    assert not same_bits(INT8, AUTO, BUDGET, patches=["a LoRA"])
    assert not same_bits(replace(INT8, adapter_rank=16), AUTO, BUDGET)
    assert not same_bits(replace(INT8, keep_heads_together=True), AUTO, BUDGET)


def test_a_run_that_free_memory_forced_to_round_stands_for_no_other(same_bits):
    assert choose(INT8, Settings(), TIGHT).compact
    assert not same_bits(INT8, AUTO, {"memory": "lowest", "budget_gib": 0.0}, TIGHT)
