"""The full-size video VAE in ComfyUI, stock and lean in one run: time, memory and error.

python -m benchmarks.decode COMFYUI_FOLDER RESULTS.json [WIDTHxHEIGHTxFRAMES ...]
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from h3lean.bench import synthetic, synthetic_vae
from h3lean.bench.in_comfyui import import_comfyui
from h3lean.cli.main import clip as parse_clip
from h3lean.compare import relative_error
from h3lean.geometry import Clip
from h3lean.units import GIB

from .probe_nodes.vaes import load_vae
from .record import Results

SIZES = "1344x768x124", "704x1248x22", "1344x768x1", "512x320x5", "256x256x22"
SMALL = Clip(448, 448, 22)  # for warming up, and for the float32 reference


def noise(shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def load(tensors: dict[str, Any], dtype: torch.dtype) -> Any:
    stored = synthetic.as_stored(tensors)
    with torch.device("cuda"):  # the host would build it in system memory first
        return load_vae(stored, dtype=dtype)


@contextmanager
def measured(decoder: Any) -> Iterator[dict[str, float]]:
    """`layer_seconds` is the part of the time between the embedding and the final norm."""
    row: dict[str, float] = {}
    marks: list[torch.cuda.Event] = []

    def mark(*_: Any) -> None:
        marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))

    with decoder.x_embedder.register_forward_hook(mark), decoder.norm_out.register_forward_pre_hook(mark):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        yield row
        torch.cuda.synchronize()
    row["seconds"] = round(time.perf_counter() - start, 3)
    row["layer_seconds"] = round(sum(map(torch.cuda.Event.elapsed_time, marks[::2], marks[1::2])) / 1000, 3)
    row["peak_gib"] = round((torch.cuda.max_memory_allocated() - before) / GIB, 3)


def fastest(decoder: Any, call: Callable[[], Tensor]) -> dict[str, float]:
    """Short calls are repeated: they depend on the CPU, and on what cuDNN does once for a new shape."""
    rows: list[dict[str, float]] = []
    while sum(row["seconds"] for row in rows) < 0.5:
        with measured(decoder) as row:
            result = call()
        rows.append(row)
        del result  # freeing the frames is not timed
    return min(rows, key=lambda row: row["seconds"])


def decoders(vae: Any) -> dict[str, Callable[[Tensor], Tensor]]:
    from h3lean.hosts.comfyui.decoding.vae import make_lean_vae

    return {
        "stock": vae.decode,
        "lean": make_lean_vae(vae).decode,
        "kitchen": make_lean_vae(vae, kernels="kitchen").decode,
    }


def encodes(vae: Any, reference: Any) -> Iterator[tuple[str, dict[str, float]]]:
    from h3lean.hosts.comfyui.decoding.vae import make_lean_vae

    pixels = noise((1, 768, 1344, 3)).sigmoid().repeat(34, 1, 1, 1)
    small = noise((17, 256, 256, 3)).sigmoid()
    exact, lean = reference.encode(small), make_lean_vae(vae)
    for name, encoder in (("stock", vae), ("lean", lean)):
        yield f"encode {name} error", {"error": round(relative_error(encoder.encode(small), exact), 6)}
        encoder.encode(small[:1])
        for frames in (1, 34):
            row = fastest(vae.first_stage_model.decoder, functools.partial(encoder.encode, pixels[:frames]))
            yield f"encode {name} 1344x768x{frames}", row


@torch.inference_mode()
def main(comfyui: Path, output: Path, clips: list[Clip]) -> None:
    import_comfyui(comfyui)
    results = Results(output)
    for weights in ("int8", "fp16"):
        tensors = synthetic_vae.video_vae(synthetic_vae.VideoRecipe(weights=weights), "cuda")
        reference, vae = load(synthetic.in_float32(tensors), torch.float32), load(tensors, torch.float16)
        exact, decoder = reference.decode(noise(SMALL.video_shape)), vae.first_stage_model.decoder
        for name, decode in decoders(vae).items():
            results[f"{weights} {name} error"] = {
                "error": round(relative_error(decode(noise(SMALL.video_shape)), exact), 6)
            }
            for clip in clips[weights == "fp16" :]:  # the templates' VAE is the INT8 one
                latent = noise(clip.video_shape)[:, :, : 1 if clip.frames == 1 else None]
                results[f"{weights} {name} {clip}"] = fastest(decoder, functools.partial(decode, latent))
        if weights == "int8":  # both files hold the same encoder
            for name, row in encodes(vae, reference):
                results[name] = row


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), [parse_clip(text) for text in sys.argv[3:] or SIZES])
