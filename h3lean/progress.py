"""Word of a wait that no progress bar covers: to the log, and to a host that has a place to show it."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_display: ContextVar[Callable[[str], None] | None] = ContextVar("h3lean_display", default=None)


@contextmanager
def shown_by(display: Callable[[str], None]) -> Iterator[None]:
    token = _display.set(display)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def loading(kernels: str) -> Iterator[None]:
    text, start, display = f"Loading the {kernels}. The first time, they compile.", time.perf_counter(), _display.get()
    logging.getLogger("h3lean").info("h3lean: %s", text)
    if display:
        display(text)
    try:
        yield
    finally:
        if display:
            display(f"Trying out the {kernels} took {time.perf_counter() - start:.1f} s.")
