"""The embedding before the blocks and the final layer after them, in chunks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import NonFiniteError
from ..geometry import token_chunks
from ..plan import EDGE_CHUNK


def edge_chunks(start: int, stop: int) -> list[slice]:
    return [slice(start + span.start, start + span.stop) for span in token_chunks(stop - start, EDGE_CHUNK)]


class DeferredRows:
    """Stands in for `project(rows)`, and computes it in chunks once it is assigned to its place.

    A host that packs the sequence by `residual[a:b] = embedded.to(dtype)[c:d]` thus never
    holds the embedding apart from the residual. Any other use gets the real tensor.
    """

    def __init__(self, project: Callable[[Tensor], Tensor], rows: Tensor, dtype: torch.dtype | None = None) -> None:
        self._project, self._rows, self._dtype = project, rows, dtype

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], torch.dtype) and not kwargs and self._dtype is None:
            return DeferredRows(self._project, self._rows, args[0])
        return self._compute().to(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return DeferredRows(self._project, self._rows[index], self._dtype)
        return self._compute()[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compute(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__setitem__ and isinstance(args[1], slice) and isinstance(args[2], cls):
            residual, place, deferred = args
            for span in edge_chunks(0, len(deferred._rows)):
                residual[place][span] = deferred[span]._compute()
            return None
        args, kwargs = tree_map_only(cls, cls._compute, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _compute(self) -> Tensor:
        result = self._project(self._rows)
        return result.to(self._dtype or result.dtype)


def require_finite(streams: Mapping[str, Tensor], when: str) -> None:
    broken = [name for name, tensor in streams.items() if not tensor.isfinite().all()]
    if broken:
        raise NonFiniteError(
            f"H3 produced NaN or infinity in the {' and '.join(broken)} stream {when}. The usual causes are "
            "float16 compute, a damaged model or LoRA file, or a LoRA strength that is far too high."
        )
