"""Runs each family's checks once in a process, and remembers why a family failed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compare import relative_error
from ..kernels import language
from ..kernels.operands import Quantized, in_float64
from ..progress import loading
from .checks import Check

logger = logging.getLogger("h3lean")

TOLERANCE = 0.03


class Trial(NamedTuple):
    checks: Callable[..., list[Check]]
    device: torch.device
    options: tuple[Any, ...]


_failures: dict[Trial, str | None] = {}


def failure(kernels: str, trial: Trial) -> str | None:
    if trial not in _failures:
        run_together(kernels, [trial])
    return _failures[trial]


def run_together(kernels: str, trials: Sequence[Trial]) -> None:
    """Trials on one card. Their kernels compile side by side."""
    checks: dict[Trial, list[Check]] = {}
    for trial in trials:
        if trial not in _failures:
            with _noting_failure(trial):
                checks[trial] = trial.checks(trial.device, *trial.options)
    if not checks:
        return
    launchers = [check.kernel for each in checks.values() for check in each][::-1]  # the slowest start first
    with loading(kernels), torch.cuda.device(trials[0].device), language.compiling(launchers):
        for trial, each in checks.items():
            with _noting_failure(trial):
                for check in each:
                    _require_close(check.kernel(), check.twin())
                _failures[trial] = None


@contextmanager
def _noting_failure(trial: Trial) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing C compiler, an older Triton, a changed Gluon: all end the same way
        logger.debug("h3lean: %s failed", trial.checks.__name__, exc_info=True)
        _failures[trial] = (str(error).strip() or type(error).__name__).splitlines()[-1].strip()


def _require_close(actual: Tensor | Quantized, expected: Tensor | Quantized) -> None:
    if not relative_error(in_float64(actual), in_float64(expected)) < TOLERANCE:
        raise RuntimeError(f"Triton {language.triton.__version__} compiled a kernel that gives wrong results")
