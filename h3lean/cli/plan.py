"""`h3lean plan`: whether a clip fits a card in ComfyUI, from the planner's arithmetic. It needs no torch."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass

from ..backends import costs
from ..geometry import FIRST_FRAMES, FPS, FRAME_STEP, Clip, Layout, Widths, ceil_div
from ..plan import Plan, Room, Workload, choose, least_bytes
from ..settings import Settings, Sparse
from ..units import GIB
from .quantities import MOST_FRAMES

LENGTHS = range(FIRST_FRAMES, MOST_FRAMES + 1, FRAME_STEP)
TRAINED_FRAMES = 362

# Measured in benchmarks/results, which the tests hold these to.
HOST_BYTES = 2 * GIB  # the CUDA context, ComfyUI's reserve and its buffers for streamed weights
WEIGHT_BYTES = {"int8": 18 * GIB, "bf16": 36 * GIB}
STOCK_BYTES_PER_TOKEN = {"int8": 115_900, "bf16": 130_200}

KERNELS = {
    ("hopper", "exact"): costs.HOPPER_EXACT,
    ("hopper", "int8"): costs.HOPPER_INT8,
    ("rtx", "exact"): costs.TORCH_EXACT,
    ("rtx", "int8"): costs.KITCHEN_INT8,
}


@dataclass(frozen=True)
class Setup:
    vram: int
    card: str
    weights: str
    attention: str
    memory: str
    lora: bool
    extra_tokens: int
    sparse: str | None = None
    density: float = Sparse.density

    @property
    def free_bytes(self) -> int:
        return max(0, self.vram - HOST_BYTES)

    def workload(self, clip: Clip) -> Workload:
        widths, int8 = Widths(), self.weights == "int8"
        layout, hopper = Layout.of_clip(clip, self.extra_tokens), self.card == "hopper"
        product = costs.Product.COMPILED if int8 else costs.Product.FLOAT
        library = costs.LibraryCosts(widths, product=product, can_compact=int8, folds_swiglu=int8)
        backend = costs.HopperCosts(widths) if int8 and hopper else library
        kernels = [KERNELS[self.card, self.attention]]
        if self.sparse == "vsa":
            kernels.append(costs.vsa_costs(hopper, layout.tokens, sum(layout.tiles), self.density))
        elif self.sparse:
            kernels.append(costs.block_sparse_costs(hopper, layout.tokens, self.density))
        # A LoRA is merged through two bf16 copies of the MLP's weights.
        copies = 2 * 2 * 3 * widths.hidden * widths.ffn if self.lora else 0
        return Workload(layout.tokens, (backend,), (backend,), tuple(kernels), weight_copy_bytes=copies)

    def plan(self, clip: Clip) -> Plan | None:
        room = Room(self.free_bytes, WEIGHT_BYTES[self.weights])
        return choose(self.workload(clip), Settings(memory=self.memory), room)

    def least_bytes(self, clip: Clip) -> int:
        return least_bytes(self.workload(clip), Settings())

    def stock_bytes(self, clip: Clip) -> int:
        work = self.workload(clip)
        return work.tokens * STOCK_BYTES_PER_TOKEN[self.weights] + work.weight_copy_bytes

    def longest(self, size: tuple[int, int], need: Callable[[Clip], int]) -> int:
        """In frames; 0 if nothing fits."""
        fitting = bisect.bisect_right(LENGTHS, self.free_bytes, key=lambda frames: need(Clip(*size, frames)))
        return LENGTHS[fitting - 1] if fitting else 0


def run(size: tuple[int, int], frames: int, **options: str | int) -> None:
    setup = Setup(**options)  # type: ignore[arg-type]
    clip = Clip(*size, FIRST_FRAMES + max(0, ceil_div(frames - FIRST_FRAMES, FRAME_STEP)) * FRAME_STEP)
    plan, stock = setup.plan(clip), setup.stock_bytes(clip)
    longest = [setup.longest(size, need) for need in (setup.least_bytes, setup.stock_bytes)]
    print(f"{clip.width}x{clip.height}, {_length(clip.frames)}: {clip.tokens + setup.extra_tokens:,} tokens")
    print(f"  {clip.video_tokens:,} video, {clip.audio_tokens:,} audio, {setup.extra_tokens:,} text and references")
    print(f"{setup.vram / GIB:.4g} GiB card: {_gib(setup.free_bytes)} for activations, with the weights streamed\n")
    for label, *cells in (
        ("", "h3lean", "stock"),
        ("Fits", "yes" if plan else "no", "yes" if stock <= setup.free_bytes else "no"),
        ("Activations", _gib(plan.peak_bytes) if plan else "-", _gib(stock)),
        ("At the least", _gib(setup.least_bytes(clip)), _gib(stock)),
        ("Longest clip", *map(_length, longest)),
    ):
        print(f"{label:<14}{cells[0]:<24}{cells[1]}")
    print()
    if plan:
        print(f"Plan: {plan.describe_heads(Widths.heads)}; chunks of {plan.chunk:,} and {plan.mlp_chunk:,} tokens")
    if max(clip.frames, *longest) > TRAINED_FRAMES:
        print(f"H3 was trained on up to {_length(TRAINED_FRAMES)}.")


def _length(frames: int) -> str:
    return f"{frames} frames ({frames / FPS:.1f} s)" if frames else "none"


def _gib(size: int) -> str:
    return f"{size / GIB:.2f} GiB"
