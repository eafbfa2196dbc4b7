"""Keeping torch.compile out of our code, which plans, retries and launches its own kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

from ...errors import UnsupportedError
from ..modules import replaced


class FullGraphError(UnsupportedError, AssertionError):
    """Dynamo lets assertions through, and wraps other errors in one of its own."""


def outside_graphs(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        _refuse_full_graph()
    return _uncompiled_call(function, *args, **kwargs)


@torch.compiler.assume_constant_result  # so it runs while Dynamo traces
def _refuse_full_graph() -> None:
    if InstructionTranslator.current_tx().one_graph:
        raise FullGraphError(
            "h3lean runs its own kernels outside torch.compile's graph, so fullgraph=True cannot work. "
            "Leave it out, or do not compile this model: there is nothing left in it to compile."
        )


@torch.compiler.disable
def _uncompiled_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@contextmanager
def called_eagerly(modules: Iterable[Any]) -> Iterator[None]:
    """Meanwhile, the modules ignore their `compile()`. Dynamo would trace past the forward that we gave them."""
    with ExitStack() as stack:
        for module in modules:
            if module._compiled_call_impl:
                stack.enter_context(replaced(module, "_compiled_call_impl", None))
        yield
