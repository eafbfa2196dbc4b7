"""Standing in for a torch module's methods, and telling when somebody else has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow a method on one instance."""
    previous = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if previous is None:
            del vars(owner)[name]
        else:
            vars(owner)[name] = previous


def has_own_forward(module: Any, name: str = "forward") -> bool:
    """Whether the method was replaced, on the instance or on its class."""
    # ComfyUI undoes a patch by storing the original bound method, so an instance `forward` proves nothing.
    return not is_stock_method(getattr(module, name), module, name)


def is_stock_method(method: Any, module: Any, name: str) -> bool:
    if getattr(method, "__func__", None) is not getattr(type(module), name) or method.__self__ is not module:
        return False
    for kind in type(module).__mro__:
        if name in vars(kind):
            return method.__globals__["__name__"] == kind.__module__
    return False


def has_hooks(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_patched(module: Any) -> bool:
    return has_own_forward(module) or has_hooks(module)


def uncompiled(module: Any) -> Any:
    """The module that torch.compile has wrapped, or the module itself."""
    return getattr(module, "_orig_mod", module)


def captured(function: Any) -> dict[str, Any]:
    """The variables that a closure holds."""
    cells = getattr(function, "__closure__", None) or ()
    return (
        {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, cells, strict=True)}
        if cells
        else {}
    )
