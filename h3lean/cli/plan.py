"""`h3lean plan`: whether a clip fits a card in ComfyUI, from the planner's arithmetic. It needs no torch."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..backends import costs
from ..errors import UnsupportedError
from ..geometry import FIRST_FRAMES, FPS, FRAME_STEP, Clip, Layout, Widths, ceil_div
from ..plan import Plan, Room, Workload, choose, least_bytes, pool_bytes
from ..settings import Settings, Sparse
from ..units import GIB, MIB
from . import cards
from .cards import KINDS, Card
from .quantities import MOST_FRAMES
from .weights import FORMATS

LENGTHS = range(FIRST_FRAMES, MOST_FRAMES + 1, FRAME_STEP)
TRAINED_FRAMES = 362

# Measured in benchmarks/results.
HOST_BYTES = 2 * GIB  # the CUDA context, ComfyUI's reserve and its buffers for streamed weights
HALVING_BYTES = GIB // 2  # what those buffers give up, if weights stream half a block at a time
STOCK_BYTES_PER_TOKEN = {"int8": 115_900, "bf16": 130_200}
PROCESS_BYTES = 4252 * MIB  # the server's own RAM

# From the sizes of the templates' files.
BLOCK_BYTES_PER_BIT = 18 * GIB // 8
OTHER_WEIGHT_BYTES = 1.53 * GIB  # the model's, outside its blocks
ENCODER_AND_VAE_BYTES = 17.8 * GIB
GATE_SHARE = 0.1  # what FastH3's gate adds to a block


@dataclass(frozen=True)
class Setup:
    vram: int
    card: str  # one of the kinds
    weights: str
    attention: str
    memory: str
    lora: bool
    extra_tokens: int
    sparse: str | None = None
    density: float = Sparse.density
    step_cache: bool = False
    precision: str = "auto"

    @property
    def free_bytes(self) -> int:
        return max(0, self.vram - HOST_BYTES)

    @property
    def halving_bytes(self) -> int:
        """GGUF's loader streams by itself."""
        return HALVING_BYTES * ("gguf" not in self.weights and self.free_bytes > 0)

    @property
    def weight_bytes(self) -> int:
        return int(BLOCK_BYTES_PER_BIT * FORMATS[self.weights].bits * (1 + GATE_SHARE * (self.sparse == "vsa")))

    @property
    def has_bf16(self) -> bool:
        """Without it, ComfyUI computes in float32 and Triton is out."""
        return KINDS[self.card] >= (8, 0)

    def workload(self, clip: Clip) -> Workload:
        widths, layout, protected = Widths(), Layout.of_clip(clip, self.extra_tokens), self.precision == "fp16"
        hopper, int8, gguf = self.card == "hopper" and not protected, self.weights == "int8", "gguf" in self.weights
        dtype = "fp16" if protected else "bf16" if self.has_bf16 else "fp32"
        itemsize, native_from = 4 if dtype == "fp32" else 2, FORMATS[self.weights].native_from
        native = native_from is not None and KINDS[self.card] >= native_from
        library = costs.LibraryCosts(
            widths,
            itemsize,
            residual_itemsize=2 if dtype == "bf16" else 4,
            product=costs.Product.COMPILED if native else costs.Product.FLOAT,
            triton_glue=self.has_bf16,
            can_compact=int8,
            folds_swiglu=int8 and not protected,
            opaque=gguf,
            opaque_output=gguf,
            joins_parts=self.sparse == "vsa" and native and not int8,
        )
        backend = costs.HopperCosts(widths) if int8 and hopper else library
        # The MLP's weights as floats: once if they must be converted, and twice while ComfyUI merges a LoRA.
        copies = 2 if self.lora and not (int8 and self.has_bf16) else 0 if native or self.weights == dtype else 1
        return Workload(
            layout.tokens,
            (backend,),
            (backend,),
            self._kernels(hopper, layout),
            weight_copy_bytes=copies * 3 * widths.hidden * widths.ffn * itemsize,
            step_cache=self.step_cache,
        )

    def _kernels(self, hopper: bool, layout: Layout) -> tuple[costs.AttentionCosts, ...]:
        exact, int8 = (costs.HOPPER_EXACT, costs.HOPPER_INT8) if hopper else (costs.TORCH_EXACT, costs.KITCHEN_INT8)
        dense = int8 if self.attention == "int8" else exact
        if not self.sparse or layout.tokens < Sparse.min_tokens:
            return (dense,)
        if self.sparse == "vsa":
            return dense, costs.vsa_costs(hopper, layout.tokens, sum(layout.tiles), self.density)
        return dense, costs.block_sparse_costs(hopper, layout.tokens, self.density)

    def plan(self, clip: Clip) -> Plan | None:
        room = Room(self.free_bytes, self.weight_bytes, self.halving_bytes)
        return choose(self.workload(clip), Settings(memory=self.memory), room)

    def least_bytes(self, clip: Clip) -> int:
        return least_bytes(self.workload(clip), Settings())

    def stock_bytes(self, clip: Clip) -> int:
        work = replace(self, precision="auto").workload(clip)
        per_token = STOCK_BYTES_PER_TOKEN.get(self.weights, STOCK_BYTES_PER_TOKEN["bf16"]) * work.itemsize // 2
        return work.tokens * per_token + work.weight_copy_bytes

    def system_bytes(self, clip: Clip, plan: Plan | None) -> float:
        """To sample with every weight held in RAM."""
        work = self.workload(clip)
        cache = work.tokens * work.row_bytes * (self.step_cache and not (plan and plan.keep_cache))
        return PROCESS_BYTES + self.weight_bytes + OTHER_WEIGHT_BYTES + cache

    def longest(self, size: tuple[int, int], need: Callable[[Clip], int], more: int = 0) -> int:
        """In frames; 0 if nothing fits."""
        fitting = bisect.bisect_right(LENGTHS, self.free_bytes + more, key=lambda frames: need(Clip(*size, frames)))
        return LENGTHS[fitting - 1] if fitting else 0


def run(size: tuple[int, int], frames: int, card: Card | None, vram: int | None, **options: Any) -> None:
    card = card or (Card("", "rtx") if vram else next(iter(cards.local()), None))
    if not card or not (vram := vram or card.vram):
        lack = "That names no size of card" if card else "No NVIDIA card was found here"
        raise UnsupportedError(f"{lack}. Give one, as in --card 3060 or --vram 12.")
    setup = Setup(vram, card.kind, **options)
    clip = Clip(*size, FIRST_FRAMES + max(0, ceil_div(frames - FIRST_FRAMES, FRAME_STEP)) * FRAME_STEP)
    plan, stock = setup.plan(clip), setup.stock_bytes(clip)
    longest = setup.longest(size, setup.least_bytes, setup.halving_bytes), setup.longest(size, setup.stock_bytes)
    print(f"{clip.width}x{clip.height}, {_length(clip.frames)}: {clip.tokens + setup.extra_tokens:,} tokens")
    print(f"  {clip.video_tokens:,} video, {clip.audio_tokens:,} audio, {setup.extra_tokens:,} text and references")
    name = f"{vram / GIB:.4g} GiB card" + (f" ({card.name})" if card.name else "")
    print(f"{name}: {_gib(setup.free_bytes)} for activations, with the weights streamed\n")
    for label, *cells in (
        ("", "h3lean", "stock"),
        ("Fits", "yes" if plan else "no", "yes" if stock <= setup.free_bytes else "no"),
        ("Activations", _gib(pool_bytes(setup.workload(clip), plan)) if plan else "-", _gib(stock)),
        ("At the least", _gib(setup.least_bytes(clip)), _gib(stock)),
        ("Longest clip", *map(_length, longest)),
    ):
        print(f"{label:<14}{cells[0]:<24}{cells[1]}")
    print()
    if plan:
        print(f"Plan: {plan.describe_heads(Widths.heads)}; chunks of {plan.chunk:,} and {plan.mlp_chunk:,} tokens")
    if plan and plan.peak_bytes > setup.free_bytes:
        print(f"  Weights stream half a block at a time, which frees {_gib(setup.halving_bytes)} and is slower")
    ram, pictures = setup.system_bytes(clip, plan), clip.frames * clip.width * clip.height * 3 * 4
    print(f"System RAM: {ram / GIB:.0f} GiB, or weights are read from disk at every step")
    print(f"  {(ram + ENCODER_AND_VAE_BYTES) / GIB:.0f} GiB also keeps the text encoder and the VAEs between prompts")
    print(f"  VAE Decode adds {pictures / GIB:.1f} GiB of frames, which H3 Lean Decode Video does not hold")
    if max(clip.frames, *longest) > TRAINED_FRAMES:
        print(f"H3 was trained on up to {_length(TRAINED_FRAMES)}.")


def _length(frames: int) -> str:
    return f"{frames} frames ({frames / FPS:.1f} s)" if frames else "none"


def _gib(size: int) -> str:
    return f"{size / GIB:.2f} GiB"
