"""The step cache inside ComfyUI's own loop over the blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ....sampling.step_cache import CachedForward
from ...modules import replaced
from .patches import blocks_of


class UntilSkipped(list[Any]):
    """Ends the host's loop, which would otherwise stream every skipped block's weights onto the card."""

    cached: CachedForward

    def __iter__(self) -> Iterator[Any]:
        for block in super().__iter__():
            yield block
            if self.cached.skips:
                return


@contextmanager
def caching(network: Any, cached: CachedForward) -> Iterator[None]:
    first, *rest = blocks_of(network)
    blocks = UntilSkipped(network.blocks)
    blocks.cached = cached
    with ExitStack() as stack:
        stack.enter_context(replaced(network, "blocks", blocks))
        stack.enter_context(_watching(first, cached.before_first, cached.after_first))
        for second in rest[:1]:
            stack.enter_context(_watching(second, cached.before_rest))
        stack.enter_context(_watching(network.final_layer, cached.finish_))
        yield


def _watching(module: Any, before: Callable[[Tensor], None], after: Callable[[Tensor], None] | None = None) -> Any:
    inner = module.forward

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        before(x)
        result = inner(x, *args, **kwargs)
        if after:
            after(result)
        return result

    return replaced(module, "forward", forward)
