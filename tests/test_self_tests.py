"""Trying kernels out, with Triton's interpreter where there is no GPU."""

import contextlib

import pytest
import torch
from support import DEVICE, randn

from h3lean.backends import self_tests
from h3lean.backends.checks import Check
from h3lean.backends.self_tests import SelfTest, failure, run_together
from h3lean.kernels import language
from h3lean.kernels.operands import Gate, TokenRows
from h3lean.kernels.portable.residual import add_gated_
from h3lean.memory import is_out_of_memory
from h3lean.progress import shown_by

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(self_tests, "_failures", {})
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())


def self_test(kernel):
    return SelfTest(lambda _: [Check(kernel, lambda: torch.ones(4))], DEVICE, ())


def raising(error):
    def kernel():
        raise error

    return kernel


def test_each_family_gets_its_own_verdict_once():
    kernels = lambda: torch.ones(4), lambda: torch.full((4,), torch.nan), raising(ValueError("at 1:1\nno compiler"))
    families, shown = [*map(self_test, kernels), SelfTest(lambda _: 1 / 0, DEVICE, ())], []
    with shown_by(shown.append):
        run_together("kernels", families)
        right, wrong, broken, absent = (failure("kernels", each) for each in families)
    assert (right, broken, absent) == (None, "no compiler", "division by zero")
    assert "wrong results" in wrong
    assert sum(text.startswith("Loading") for text in shown) == 1


def test_running_out_of_memory_is_no_verdict():
    kernels = [raising(torch.OutOfMemoryError)]
    family = self_test(lambda: kernels[-1]())
    with pytest.raises(torch.OutOfMemoryError):
        failure("kernels", family)
    kernels.append(lambda: torch.ones(4))
    assert failure("kernels", family) is None


def test_compiling_launches_nothing():
    stream, update = torch.zeros(4, 256, device=DEVICE), randn(4, 256)
    gate = Gate(torch.ones(1, 256, device=DEVICE), TokenRows.from_runs([(0, 4, 0)], stream))
    with language.compiling([lambda: add_gated_(stream, update, gate)]):
        assert not stream.any()
        add_gated_(stream, update, gate)
    assert torch.equal(stream, update)


@pytest.mark.parametrize("text", ["CUDA error: out of memory", "VRAM grow failed: 231211008 bytes"])
def test_a_lack_of_memory_is_known_by_its_words(text):
    assert is_out_of_memory(RuntimeError(text)) and not is_out_of_memory(ValueError(text))
