"""The full-size video VAE in ComfyUI, stock and lean in one run: time, memory, error, and latent to MP4.

python -m benchmarks.decode COMFYUI_FOLDER RESULTS.json [WIDTHxHEIGHTxFRAMES ...]
"""

from __future__ import annotations

import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import comfy_kitchen
import torch
from torch import Tensor

from h3lean.bench import synthetic, synthetic_vae
from h3lean.bench.in_comfyui import import_comfyui
from h3lean.cli.main import clip as parse_clip
from h3lean.compare import relative_error
from h3lean.geometry import Clip
from h3lean.hosts.modules import replaced
from h3lean.kernels.operands import split_heads
from h3lean.units import GIB
from h3lean.vae.tiles import TileBatches

from .probe_nodes.vaes import load_vae
from .record import Results

SIZES = "1344x768x124", "864x480x124", "1920x1088x39", "640x640x22", "1344x768x1", "512x320x5", "256x256x22"
SMALL = Clip(448, 448, 22)  # for warming up, and for the float32 reference


def noise(shape: tuple[int, ...]) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def load(tensors: dict[str, Any], dtype: torch.dtype) -> Any:
    stored = synthetic.as_stored(tensors)
    with torch.device("cuda"):  # the host would build it in system memory first
        return load_vae(stored, dtype=dtype)


def composed_block(block: Any, x: Tensor, rotations: Tensor) -> Tensor:
    def linear(layer: Any, values: Tensor, **fusions: Any) -> Tensor:
        plain = layer.weight.layout_cls.get_plain_tensors(layer.weight)
        return comfy_kitchen.int8_linear(values, *plain, layer.bias, x.dtype, convrot=True, **fusions)

    def normed(layer: Any, norm: Any) -> Tensor:
        return linear(layer, x, input_act="rms_norm", input_act_weight=norm.weight, input_act_eps=norm.eps)

    q, k, v = split_heads(normed(block.attn.to_qkv, block.norm1), 64, interleaved=True)
    comfy_kitchen.rms_rope_split_half_(q, k, rotations, x.new_ones(64), epsilon=block.attn.norm_q.eps, rot_dim=48)
    attended = comfy_kitchen.int8_attention(*(each.transpose(1, 2) for each in (q, k, v))).transpose(1, 2).flatten(2)
    x = linear(block.attn.to_out, attended.nan_to_num(), residual=x, residual_scale=block.scale1)
    hidden = normed(block.ff.w1, block.norm2)
    return linear(block.ff.w2, hidden, input_act="swiglu", residual=x, residual_scale=block.scale2)


def decode_composed(vae: Any, latent: Tensor) -> Tensor:
    """As releases after 0.33 run an INT8 VAE: comfy-kitchen's fused products and INT8 attention, four tiles a call."""
    model, batches = vae.first_stage_model, TileBatches.of_decoder(vae.first_stage_model.decoder, lambda: 4)
    with ExitStack() as stack:
        for block in model.decoder.transformer_blocks:
            stack.enter_context(replaced(block, "forward", functools.partial(composed_block, block)))
        stack.enter_context(replaced(model.decoder, "forward", batches.tile))
        window = functools.partial(batches.window, model._adaptive_decode)
        stack.enter_context(replaced(model, "_adaptive_decode", window))
        return vae.decode(latent)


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
    while sum(row["seconds"] for row in rows) < 0.8:
        with measured(decoder) as row:
            result = call()
        rows.append(row)
        del result  # freeing the frames is not timed
    return min(rows, key=lambda row: row["seconds"])


def to_mp4(vae: Any, audio_vae: Any, clip: Clip, lean: bool, path: Path) -> None:
    from comfy.nested_tensor import NestedTensor
    from comfy_api.latest import InputImpl, Types
    from comfy_extras.nodes_audio import vae_decode_audio

    from h3lean.hosts.comfyui.nodes.decoding import H3LeanDecodeVideo

    samples = {"samples": NestedTensor([noise(clip.video_shape), noise(clip.audio_shape)])}
    if lean:
        video = H3LeanDecodeVideo.execute(samples, vae, audio_vae)[0]
    else:
        images, audio = vae.decode(samples["samples"].unbind()[0])[0], vae_decode_audio(audio_vae, samples)
        video = InputImpl.VideoFromComponents(Types.VideoComponents(images, 24, audio))
    video.save_to(str(path))


def decoders(vae: Any, weights: str) -> dict[str, Callable[[Tensor], Tensor]]:
    from h3lean.hosts.comfyui.decoding.vae import make_lean_vae

    stock = {"stock": vae.decode} | ({"composed": functools.partial(decode_composed, vae)} if weights == "int8" else {})
    return stock | {"lean": make_lean_vae(vae).decode, "kitchen": make_lean_vae(vae, kernels="kitchen").decode}


def encodes(vae: Any, reference: Any) -> Iterator[tuple[str, dict[str, float]]]:
    from h3lean.hosts.comfyui.decoding.vae import make_lean_vae

    pixels = noise((1, 768, 1344, 3)).sigmoid().repeat(68, 1, 1, 1)
    small = noise((17, 256, 256, 3)).sigmoid()
    exact, lean = reference.encode(small), make_lean_vae(vae)
    for name, encoder, lengths in (("stock", vae, (1, 34)), ("lean", lean, (1, 34, 68))):
        yield f"encode {name} error", {"error": round(relative_error(encoder.encode(small), exact), 6)}
        encoder.encode(small[:1])
        for frames in lengths:
            row = fastest(vae.first_stage_model.decoder, functools.partial(encoder.encode, pixels[:frames]))
            yield f"encode {name} 1344x768x{frames}", row


@torch.inference_mode()
def main(comfyui: Path, output: Path, clips: list[Clip], folder: Path) -> None:
    import_comfyui(comfyui)
    import folder_paths

    results = Results(output)
    folder_paths.set_temp_directory(str(folder))
    audio_vae = load_vae(synthetic_vae.audio_vae(synthetic_vae.AudioRecipe(), "cuda"))
    for weights in ("fp16", "int8"):
        tensors = synthetic_vae.video_vae(synthetic_vae.VideoRecipe(weights=weights), "cuda")
        reference, vae = load(synthetic.in_float32(tensors), torch.float32), load(tensors, torch.float16)
        exact, decoder = reference.decode(noise(SMALL.video_shape)), vae.first_stage_model.decoder
        for name, decode in decoders(vae, weights).items():
            results[f"{weights} {name} error"] = {
                "error": round(relative_error(decode(noise(SMALL.video_shape)), exact), 6)
            }
            for clip in clips:
                latent = noise(clip.video_shape)[:, :, : 1 if clip.frames == 1 else None]
                results[f"{weights} {name} {clip}"] = fastest(decoder, functools.partial(decode, latent))
        if weights == "fp16":  # both files hold the same encoder
            for name, row in encodes(vae, reference):
                results[name] = row
        for name in ("stock", "lean"):
            to_mp4(vae, audio_vae, Clip(64, 64, clips[0].frames), name == "lean", folder / "warm.mp4")
            with measured(decoder) as row:
                to_mp4(vae, audio_vae, clips[0], name == "lean", folder / "clip.mp4")
            results[f"{weights} {name} {clips[0]} to MP4"] = row | {"file_bytes": (folder / "clip.mp4").stat().st_size}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sizes = [parse_clip(text) for text in sys.argv[3:] or SIZES]
        main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), sizes, Path(scratch))
