"""What `benchmarks.text_encoder` measures, once it has started ComfyUI."""

from __future__ import annotations

import functools
import gc
import itertools
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import comfy.model_management as management
import torch
from torch import Tensor

from h3lean.bench import synthetic, synthetic_vae
from h3lean.compare import relative_error
from h3lean.hosts.comfyui.decoding.vae import make_lean_vae
from h3lean.hosts.comfyui.text.clip import make_lean_clip
from h3lean.units import GIB

from . import qwen
from .in_process import as_after_a_node
from .probe_nodes.vaes import load_vae
from .record import Results

CARD_BYTES = 11.5 * GIB  # 12, less this process's CUDA context
PROMPT = " A red fox runs through deep snow at dawn." * 26
PICTURES = [(768, 1344)], [(768, 1344)] * 4, [(2048, 3584)] * 2
VIDEO_VAE = synthetic_vae.VideoRecipe(weights="int8")
SEEDS = itertools.count()

Rows = Iterator[tuple[str, Any]]


def noise(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(next(SEEDS)))


def measured(call: Callable[[], Tensor]) -> tuple[Tensor, float, float]:
    """The result, in system memory; seconds; and torch's peak in GiB, which leaves out streamed weights."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    result = call().cpu()
    seconds = time.perf_counter() - start
    peak = (torch.cuda.max_memory_allocated() - before) / GIB
    as_after_a_node()
    return result, seconds, peak


@contextmanager
def small_card() -> Iterator[None]:
    held = []
    if torch.cuda.is_available():
        management.soft_empty_cache()
        held.append(torch.empty(int(torch.cuda.mem_get_info()[0] - CARD_BYTES), dtype=torch.uint8, device="cuda"))
    try:
        yield
    finally:
        held.clear()
        management.soft_empty_cache()


def text_encoder(miniature: bool) -> Rows:
    sizes = qwen.MINIATURE if miniature else qwen.Sizes()
    stock = qwen.load_clip(qwen.checkpoint(sizes, "nvfp4", management.get_torch_device()), sizes)
    lean, shrink = make_lean_clip(stock), 16 if miniature else 1
    yield "text encoder", {"layers": sizes.layers, "streamed": stock.patcher.is_dynamic()}

    def encode(clip: Any, tokens: Any) -> tuple[Tensor, float, float]:
        return measured(lambda: clip.encode_from_tokens_scheduled(tokens)[0][0])

    def compared(pictures: list[tuple[int, int]]) -> Rows:
        """After the first, each prompt is longer by a word, as after an edit. Lean's time is the median of those."""
        images = [qwen.picture(height // shrink, width // shrink, next(SEEDS)) for height, width in pictures]
        first = encode(lean, stock.tokenize(PROMPT, images=images))[1]
        edits = [stock.tokenize(PROMPT + " Slowly" * words, images=images) for words in (3, 2, 1)]
        runs, tokens = [encode(lean, each) for each in edits], edits[-1]
        (ours, _, peak), seconds = runs[-1], statistics.median(run[1] for run in runs)
        name = f"{ours.shape[1]} tokens"
        yield f"{name}, lean", {"seconds": seconds, "first_seconds": first, "peak_gib": peak}
        theirs, stock_seconds, peak = encode(stock, tokens)
        encoded.append((tokens, {"lean": ours, "stock": theirs}))
        row = {"seconds": stock_seconds, "peak_gib": peak, "lean_speedup": stock_seconds / seconds}
        yield f"{name}, stock", row | {"lean_differs_by": qwen.token_error(ours, theirs)}

    encoded: list[tuple[Any, dict[str, Tensor]]] = []
    with small_card():
        yield "loading", {"seconds": encode(stock, stock.tokenize("A fox", images=[noise(1, 64, 64, 3)]))[1]}
        for pictures in PICTURES:
            yield from surviving(compared(pictures))
    tokens, outputs = encoded[0]
    exact, outputs["transformers_bf16"] = (
        qwen.in_transformers(stock, sizes, tokens, dtype) for dtype in (torch.float32, torch.bfloat16)
    )
    errors = {name: qwen.token_error(output, exact) for name, output in outputs.items()}
    yield "error against transformers in float32", errors | {"largest_activation": exact.abs().max().item()}


def vaes(miniature: bool) -> Rows:
    device, shrink = management.get_torch_device(), 4 if miniature else 1

    def pair(tensors: dict[str, Any]) -> tuple[Any, Any]:
        stock = load_vae({name: each.cpu() for name, each in synthetic.as_stored(tensors).items()})
        return stock, make_lean_vae(stock)

    def in_turn(stock: Any, lean: Any, make: Callable[[], Tensor], times: int) -> dict[str, float]:
        """Medians, after a warm-up. No input comes twice."""
        inputs = [make() for _ in range(times + 1)]
        runs = [[measured(functools.partial(call, each)) for call in (stock, lean)] for each in inputs][1:]
        theirs, ours = (statistics.median(run[side][1] for run in runs) for side in (0, 1))
        row = {"stock_seconds": theirs, "lean_seconds": ours, "speedup": theirs / ours}
        row |= {"stock_peak_gib": runs[0][0][2], "lean_peak_gib": runs[0][1][2]}
        return row | {"differs_by": relative_error(runs[0][1][0], runs[0][0][0])}

    def repeated(lean: Any, media: Tensor) -> dict[str, float]:
        (first, new, _), (second, again, _) = (measured(functools.partial(lean.encode, media)) for _ in range(2))
        return {"new_seconds": new, "again_seconds": again, "identical": torch.equal(first, second)}

    def video() -> Rows:
        stock, lean = pair(synthetic_vae.video_vae(synthetic_vae.MINIATURE if miniature else VIDEO_VAE, device))
        still = functools.partial(noise, 1, 768 // shrink, 1344 // shrink, 3)
        latent = functools.partial(noise, 1, 24, 7, 16 // shrink, 16 // shrink)
        yield "decode of one tile, 256x256x22, INT8", in_turn(stock.decode, lean.decode, latent, 7)
        yield "encode of one image, 1344x768", in_turn(stock.encode, lean.encode, still, 3)
        yield "reference image, 1344x768", repeated(lean, still())
        yield "reference video, 864x480x39", repeated(lean, noise(39, *((32, 32) if miniature else (480, 864)), 3))

    def sound() -> Rows:
        recipe = synthetic_vae.MINIATURE_AUDIO if miniature else synthetic_vae.AudioRecipe()
        yield "reference sound, 5 s", repeated(pair(synthetic_vae.audio_vae(recipe, device))[1], noise(1, 160000, 2))

    yield from surviving(video())
    yield from surviving(sound())


def surviving(rows: Rows) -> Rows:
    """One part's failure leaves the others their turn."""
    try:
        yield from rows
    except Exception as error:
        traceback.print_exc()
        yield f"failure {next(SEEDS)}", {"error": repr(error)}


@torch.inference_mode()
def main(output: Path, miniature: bool) -> None:
    results, start = Results(output), time.perf_counter()
    for part in (text_encoder(miniature), vaes(miniature)):
        for name, row in surviving(part):
            row = row | {"at_second": time.perf_counter() - start}
            results[name] = {key: float(f"{each:.4g}") if type(each) is float else each for key, each in row.items()}
        gc.collect()
