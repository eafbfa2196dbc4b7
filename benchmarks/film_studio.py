"""The measurements of `benchmarks.film`, on ComfyUI's nodes in this process."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import av
import psutil
import torch

import h3lean
from h3lean.bench import synthetic, synthetic_vae
from h3lean.bench.in_comfyui import import_comfyui
from h3lean.geometry import Clip
from h3lean.units import MIB
from h3lean.vae.encodings import ENCODINGS

from .probe_nodes.vaes import load_vae

GPU = torch.cuda.is_available()


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """Each of these calls ends with its result in system memory."""
    start = time.perf_counter()
    return call(), round(time.perf_counter() - start, 3)


def with_memory(call: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """RAM is the resident set, read every 5 ms, above what it was before the call."""
    process, done = psutil.Process(), threading.Event()
    before = process.memory_info().rss

    def watch() -> int:
        peak = before
        while not done.wait(0.005):
            peak = max(peak, process.memory_info().rss)
        return peak

    if GPU:
        torch.cuda.reset_peak_memory_stats()
    with ThreadPoolExecutor(1) as thread:
        watching = thread.submit(watch)
        try:
            result, seconds = timed(call)
        finally:
            done.set()
    row = {"ram_before_mib": before // MIB, "ram_peak_above_mib": (watching.result() - before) // MIB}
    if GPU:
        row["gpu_allocated_mib"] = torch.cuda.max_memory_allocated() // MIB
        row["gpu_reserved_mib"] = torch.cuda.max_memory_reserved() // MIB
    return result, row | {"seconds": seconds}


def frames_in(video: Any) -> int:
    with av.open(video.get_stream_source()) as file:
        return sum(bool(packet.size) for packet in file.demux(video=0))


class Studio:
    @torch.inference_mode()
    def __init__(self, comfyui: Path, folder: Path, miniature: bool, full_size: bool) -> None:
        import_comfyui(comfyui)
        import folder_paths

        from h3lean.hosts.comfyui.decoding.vae import make_lean_vae
        from h3lean.hosts.comfyui.nodes import decoding, films

        folder_paths.set_output_directory(str(folder))
        folder_paths.set_temp_directory(str(folder))
        self.folder, self.size = folder, (32, 32) if miniature else (1344, 768)
        self._decode, self._join, self._last = (
            node.execute for node in (decoding.H3LeanDecodeVideo, films.H3LeanDecodeSegments, films.H3LeanLastFrames)
        )
        recipe = replace(synthetic_vae.MINIATURE, layers=1, heads=4 if miniature else 32, weights="fp16")
        recipe = synthetic_vae.VideoRecipe() if full_size and not miniature else recipe
        device = "cuda" if GPU else "cpu"
        tensors = synthetic_vae.video_vae(recipe, device)
        if not full_size:
            tensors.update({name: 0.01 * tensor for name, tensor in tensors.items() if "decoder.proj_out" in name})
        sound = synthetic_vae.audio_vae(
            synthetic_vae.MINIATURE_AUDIO if miniature else synthetic_vae.AudioRecipe(), device
        )
        stored = synthetic.as_stored(tensors)
        with torch.device(device):  # the host would build it in system memory first
            vae = load_vae(stored, dtype=torch.float16 if GPU else torch.float32)
        self.vaes = {
            "vae": make_lean_vae(vae, kernels="auto" if full_size else "no_triton"),  # which compiles nothing
            "audio_vae": make_lean_vae(load_vae(sound)),
        }
        self._decode(self.latent(39), **self.vaes)

    def latent(self, frames: int) -> dict[str, Any]:
        clip, generator = Clip(*self.size, frames), torch.Generator().manual_seed(0)
        return {"samples": [torch.randn(shape, generator=generator) for shape in (clip.video_shape, clip.audio_shape)]}

    def save(self, segments: int, frames: int) -> list[Path]:
        streams, numbers = self.latent(frames)["samples"], range(1, segments + 1)
        return [
            h3lean.save_latent(self.folder / f"film_{each:04}.h3latent", *streams, segment=each) for each in numbers
        ]

    @torch.inference_mode()
    def memory(self, segments: int, frames: int) -> dict[str, float]:
        if self.save(segments, frames):
            output, row = with_memory(lambda: self._join(filename_prefix="film", **self.vaes))
        else:
            latent = self.latent(frames)
            output, row = with_memory(lambda: self._decode(latent, **self.vaes))
            row["given_latent_mib"] = latent["samples"][0].nbytes // MIB
        return row | {"frames": frames_in(output[0])}

    @torch.inference_mode()
    def formats(self) -> dict[str, int]:
        """The frames that each holds, of 22."""
        return {name: frames_in(self._decode(self.latent(22), format=name, **self.vaes)[0]) for name in ENCODINGS}

    @torch.inference_mode()
    def last_frame(self) -> dict[str, Any]:
        """Against a whole decode by H3 Lean VAE. Both decode their sound too."""
        latent = self.latent(362)
        self._last(latent, **self.vaes)
        last, seconds = timed(lambda: self._last(latent, **self.vaes)[0])
        pairs = zip(self.vaes.values(), latent["samples"], strict=True)
        (whole, _), whole_seconds = timed(lambda: [vae.decode(stream) for vae, stream in pairs])
        row = {"seconds": seconds, "whole_seconds": whole_seconds, "speedup": round(whole_seconds / seconds, 1)}
        return row | {"same_pixels": torch.equal(last, whole[0, -1:])}

    @torch.inference_mode()
    def joining(self) -> dict[str, float]:
        def one_by_one() -> None:
            for saved in map(h3lean.load_latent, paths):
                self._decode({"samples": [saved.video, saved.audio]}, **self.vaes)

        paths = self.save(3, 39)
        joined = timed(lambda: self._join(filename_prefix="film", **self.vaes))[1]
        return {"joined_seconds": joined, "one_by_one_seconds": timed(one_by_one)[1]}
