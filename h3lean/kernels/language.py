"""Triton where it is installed. Without it the kernel files still import, for their torch twins."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from torch.torch_version import TorchVersion

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = None

if triton and "do_not_specialize_on_alignment" not in inspect.signature(triton.jit).parameters:  # before 3.2
    triton = tl = None

_rehearsing = ContextVar("h3lean_rehearsing", default=False)


def jit(function: Callable[..., Any], dialect: Any = triton) -> Any:
    """Compile once for all clips and plans: the arguments that vary with them are never specialised on."""
    if dialect is None:
        return function
    # Triton builds symbol names from the module's, which under ComfyUI is a file path.
    function.__module__ = "h3lean"
    varying = ["tokens", "heads", "dense_tiles", "kept", "rank", "height", "columns_in", "before", "front"]
    varying += ["tiles", "prefix", "dense_size", "sparse_size"]
    kernel = dialect.jit(function, do_not_specialize=varying, do_not_specialize_on_alignment=["scales"])
    kernel.run = functools.partial(_run, kernel.run)
    return kernel


def _run(run: Callable[..., Any], *args: Any, warmup: bool, **options: Any) -> Any:
    options.setdefault("enable_fp_fusion", True)  # no longer the default from Triton 3.10 on
    return run(*args, warmup=warmup or _rehearsing.get(), **options)


@contextmanager
def compiling(launchers: list[Callable[[], Any]]) -> Iterator[None]:
    """Compile the launchers' kernels side by side. Meanwhile, a launch waits for its own kernel alone.

    Only the compiler gets threads: the rest of Triton's first launch is not safe in them.
    """
    if TorchVersion(triton.__version__) < "3.6":
        yield
        return
    with ThreadPoolExecutor() as compilers, triton.AsyncCompileMode(compilers, ignore_errors=True):
        token = _rehearsing.set(True)
        try:
            for launcher in launchers:
                with suppress(Exception):  # the real launch raises it again
                    launcher()
        finally:
            _rehearsing.reset(token)
        yield
