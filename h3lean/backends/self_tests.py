"""Runs each family's checks once in a process, and remembers why a family failed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compare import relative_error
from ..kernels import language
from ..kernels.operands import Quantized, in_float64
from ..memory import is_out_of_memory
from ..progress import loading
from .checks import Check

logger = logging.getLogger("h3lean")

TOLERANCE = 0.03


class SelfTest(NamedTuple):
    checks: Callable[..., list[Check]]
    device: torch.device
    options: tuple[Any, ...]


_failures: dict[SelfTest, str | None] = {}


def failure(kernels: str | None, self_test: SelfTest) -> str | None:
    if self_test not in _failures:
        run_together(kernels, [self_test])
    return _failures[self_test]


def run_together(kernels: str | None, self_tests: Sequence[SelfTest]) -> None:
    """Self-tests on one card. Their `kernels` compile side by side; None says that there are none to compile."""
    checks: dict[SelfTest, list[Check]] = {}
    for self_test in self_tests:
        if self_test not in _failures:
            with _noting_failure(self_test):
                checks[self_test] = self_test.checks(self_test.device, *self_test.options)
    if not checks:
        return
    launchers = [check.kernel for each in checks.values() for check in each if check.rehearsed]
    with ExitStack() as stack:
        if kernels:
            stack.enter_context(loading(kernels))
            stack.enter_context(torch.cuda.device(self_tests[0].device))
            stack.enter_context(language.compiling(launchers[::-1]))  # the slowest start first
        for self_test, each in checks.items():
            with _noting_failure(self_test):
                for check in each:
                    _require_close(check.kernel(), check.twin())
                _failures[self_test] = None


@contextmanager
def _noting_failure(self_test: SelfTest) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a missing C compiler, an older Triton, a changed Gluon: all end the same way
        if is_out_of_memory(error):  # which says nothing about the kernel
            raise
        logger.debug("h3lean: %s failed", self_test.checks.__name__, exc_info=True)
        _failures[self_test] = (str(error).strip() or type(error).__name__).splitlines()[-1].strip()


def _require_close(actual: Tensor | Quantized, expected: Tensor | Quantized) -> None:
    if not relative_error(in_float64(actual), in_float64(expected)) < TOLERANCE:
        raise RuntimeError("a kernel gives wrong results on this card")
