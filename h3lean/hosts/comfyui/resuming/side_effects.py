"""Whether other packs' code inside the model remembers anything, which a replayed step would not tell it."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from ....store.values import is_readable
from .. import environment

ABOVE_THE_MODEL = "wrappers", "callbacks"  # these see every step
MOST_OBJECTS = 50_000
SAMPLED = 16  # values of a tensor
NO_NOTES = "_v", "_pin", "_prefetch", "_comfy", *vars(nn.Module())  # what the host and torch keep on a module


class Memory(NamedTuple):
    packs: set[str]  # whose code was met
    values: list[Any]


def beneath_wrappers(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in ABOVE_THE_MODEL}


def attached_code(network: Any) -> list[Any]:
    """What other packs have put on the network's modules or their classes."""
    found = []
    for module in network.modules():
        methods = module.forward, getattr(module, "_forward", None)
        found += [*methods, *module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return [each for each in found if memory_of([each]).packs]


def memory_of(roots: list[Any]) -> Memory:
    """The plain values among `roots`, and all that other packs' code can reach from there."""
    memory, stack = Memory(set(), []), [(root, False) for root in roots]
    seen: dict[int, Any] = {}  # held, so that no id is used again

    def visit(value: Any, within_reach: bool) -> None:
        if isinstance(value, Tensor):
            memory.values.append(_sample(value))
        elif isinstance(value, bool | int | float | str | bytes | None | itertools.count):
            memory.values.append(repr(value))
        elif id(value) not in seen:
            seen[id(value)] = value
            if pack := _pack_of(value):
                memory.packs.add(pack)
            within_reach |= bool(pack)
            stack.extend((each, within_reach) for each in _contents(value, bool(pack), within_reach))

    with suppress(Exception):  # other packs' objects may do anything when they are looked at
        while stack and len(seen) < MOST_OBJECTS:
            visit(*stack.pop())
        if not stack:
            return memory
    return Memory(memory.packs, [object()])  # which equals no other, as what was not seen may have changed


def _contents(value: Any, is_foreign: bool, within_reach: bool) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from itertools.chain.from_iterable(value.items())
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        yield from value
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, types.FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is not bound yet
                yield cell.cell_contents
        if is_foreign:
            yield from (value.__defaults__, value.__kwdefaults__, vars(value))
            yield from map(value.__globals__.get, _names_in(value.__code__))
    elif is_foreign or (within_reach and isinstance(value, nn.Module | types.SimpleNamespace)):
        ignored = NO_NOTES if isinstance(value, nn.Module) else "__"
        yield from (each for name, each in getattr(value, "__dict__", {}).items() if not name.startswith(ignored))
        yield from (getattr(value, name, None) for name in getattr(type(value), "__slots__", ()))
        yield from value.__bases__ if isinstance(value, type) else [type(value)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in _names_in(inner))


def _sample(tensor: Tensor) -> Any:
    """A weight is left alone, since the host moves it about."""
    if not is_readable(tensor):
        return None
    last_row = tensor[(-1,) * (tensor.ndim - 1)][-SAMPLED:] if tensor.ndim and tensor.numel() else tensor
    return tensor.shape, repr(last_row.tolist())


def _pack_of(value: Any) -> str | None:
    if isinstance(value, types.MethodType | functools.partial):
        return _pack_of(value.func if isinstance(value, functools.partial) else value.__func__)
    if isinstance(value, types.ModuleType):
        return _pack_with(value.__name__)
    if isinstance(value, types.FunctionType):  # whose `__module__` a wrapper copies from what it wraps
        return _pack_with(value.__globals__.get("__name__"))
    return _pack_with((value if isinstance(value, type) else type(value)).__module__)


@functools.cache
def _pack_with(module: str | None) -> str | None:
    source = getattr(sys.modules.get(module or ""), "__file__", None)
    pack = environment.pack_with(source) if source else None
    return pack.name if pack and not environment.OURS.is_relative_to(pack) else None
