"""Block-sparse attention with text and audio protected, and the steps that use it.

Protected queries attend every key and protected keys are attended by every query.
Both are rounded outwards to whole blocks, so a block that straddles a boundary is protected.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import comfy_kitchen
import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..geometry import TILE, ceil_div
from ..kernels.portable.routing import NEIGHBOURS, Pattern, sparse_attention_torch
from ..kernels.portable.scores import KEY_BLOCK, key_blocks
from ..settings import Sparse
from .interface import Attention
from .select import Platform

Spans = Sequence[tuple[int, int]]


def is_sparse_step(sparse: Sparse, sigma: float, sigmas: Sequence[float] | None) -> bool:
    """About the first and last sixth of a run stay dense: 1/2/1 of 4 steps, 4/12/4 of 20.

    The step is read off the noise level, so samplers may call the model as often as they like.
    """
    if sparse.steps == "all":
        return True
    if sigmas is None:
        raise UnsupportedError(
            "Sparse attention with steps=middle needs the sampler's sigmas, and got none. Use steps=all."
        )
    last = len(sigmas) - 2
    step = step_at(sigma, sigmas)
    return min(step, last - step) > last / 6


def step_at(sigma: float, sigmas: Sequence[float]) -> int:
    """Counting from 0. Samplers that work in log space miss the schedule's values by a rounding."""
    reached = sum(level >= sigma * (1 - 1e-5) for level in sigmas)
    return max(0, min(reached - 1, len(sigmas) - 2))


def sparse_attention(sparse: Sparse, platform: Platform, tokens: int, protected: Spans) -> Attention | None:
    """None where it would skip nothing, or the sequence is too short to gain."""
    pattern_on = functools.cache(functools.partial(make_pattern, sparse, tokens, protected))
    pattern = pattern_on(platform.device)
    if tokens < sparse.min_tokens or pattern.kept == len(pattern.forced):
        return None
    name = f"{sparse.method} at {sparse.density:.0%}"
    # Routing tables grow with the square of the length.
    tables = tokens / 2**19 * (1 + 2 * sparse.density)
    attention = functools.partial(Attention, density=pattern.kept / len(pattern.forced))

    def with_pattern(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda q, k, v: kernel(q, k, v, pattern_on(q.device))

    if platform.device.type == "cpu":
        return attention(f"{name} (torch)", with_pattern(sparse_attention_torch))
    reason = platform.why_no_hopper_attention("sparse")
    if reason is None:
        from ..kernels.hopper.flash import int8_flash

        return attention(f"{name} (Hopper kernel)", with_pattern(int8_flash), 2.2 + tables)
    _require_sol_attn(platform.device)
    kitchen_on = functools.cache(functools.partial(KitchenSparse, sparse, tokens, protected))
    kitchen_on(platform.device)  # now, since what a block allocates must not outlive it
    return attention(
        f"{name} (comfy-kitchen, as {reason})", lambda q, k, v: kitchen_on(q.device)(q, k, v), 3.0 + 2 * tables
    )


def _touched(protected: Spans, size: int) -> list[int]:
    return sorted(
        {block for start, stop in protected if stop > start for block in range(start // size, ceil_div(stop, size))}
    )


def make_pattern(sparse: Sparse, tokens: int, protected: Spans, device: torch.device) -> Pattern:
    blocks, dense = key_blocks(tokens), _touched(protected, TILE)
    forced = torch.zeros(blocks, dtype=torch.int8)
    forced[_touched(protected, KEY_BLOCK)] = 1
    forced = forced[:-2]
    always = int(forced.sum())
    kept = always + max(NEIGHBOURS, round(sparse.density * (blocks - always)))
    order = torch.tensor(dense + sorted(set(range(blocks // 2)) - set(dense)), dtype=torch.int32)
    kept = min(kept + kept % 2, len(forced))
    return Pattern(order.to(device), len(dense), forced.to(device), kept, pooled=sparse.method == "sol")


def _require_sol_attn(device: torch.device) -> None:
    if not hasattr(comfy_kitchen, "sol_attn_is_available") or not comfy_kitchen.sol_attn_is_available(device):
        raise UnsupportedError(
            f"Sparse attention cannot run on {device} with this comfy-kitchen. It needs comfy-kitchen 0.2.33 or newer "
            "(0.2.44 on RTX 20) with its GPU kernels enabled, which takes a CUDA 13 or ROCm build of torch."
        )


class KitchenSparse:
    """Kitchen protects one range of blocks, and references lie between the text and the audio.

    So the protected blocks trade places with others until they all come first. Attention does not depend on order.
    """

    def __init__(self, sparse: Sparse, tokens: int, protected: Spans, device: torch.device) -> None:
        blocks, whole = _touched(protected, KEY_BLOCK), tokens // KEY_BLOCK
        # A ragged last block cannot move, so if it is protected, so is all before it.
        self.sinks = whole + 1 if whole in blocks else len(blocks)
        late = [block for block in blocks if block >= self.sinks]
        early = sorted(set(range(self.sinks)) - set(blocks))[: len(late)]
        self.here, self.there = (
            (torch.tensor(each, dtype=torch.long)[:, None] * KEY_BLOCK + torch.arange(KEY_BLOCK)).flatten().to(device)
            for each in (early + late, late + early)
        )
        self.sparse = sparse

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype = q.dtype
        if dtype == torch.float32 and q.is_cuda and torch.cuda.get_device_capability(q.device) != (7, 5):
            q, k, v = q.bfloat16(), k.bfloat16(), v.bfloat16()  # the kernel rounds them to INT8 anyway
        out = comfy_kitchen.sol_attn(
            *(self._trade_(each)[None] for each in (q, k, v)),
            sink_blocks=[0, self.sinks],
            sink_q=[0, self.sinks],
            topk_ratio=self.sparse.density,
            tail=self.sparse.method == "sol",
        )
        return self._trade_(out[0]).flatten(1).to(dtype)

    def _trade_(self, x: Tensor) -> Tensor:
        if len(self.here):
            x[self.here] = x[self.there]
        return x
