"""Films in ComfyUI: memory against length, joining against single decodes, and the last frame against a whole decode.

python -m benchmarks.film COMFYUI_FOLDER RESULTS.json film|clip|times [--miniature]

Each memory figure has a process of its own. They run side by side, with a video VAE of the real width, but one layer
and a faint picture, which H.264 encodes quickly. The times are taken with the full-size VAE.
"""

from __future__ import annotations

import functools
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from .film_studio import Studio
from .record import Results

# Segments, and frames in each. With no segments, one latent goes to H3 Lean Decode Video.
MEMORY = {
    "film": {"20 segments of 15 s": (20, 362), "2 segments of 15 s": (2, 362)},
    "clip": {"60 s": (0, 1450), "5 s": (0, 124)},
}


def in_a_studio(setup: tuple[Path, Path, bool], job: str, *args: Any) -> Any:
    return getattr(Studio(*setup, full_size=False), job)(*args)


def memory(results: dict[str, Any], comfyui: Path, scratch: Path, miniature: bool, kind: str) -> None:
    jobs = {name: ("memory", *sizes) for name, sizes in MEMORY[kind].items()}
    jobs |= {"formats": ("formats",)} if kind == "clip" else {}
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        running = {
            name: pool.submit(in_a_studio, (comfyui, scratch / name, miniature), *job) for name, job in jobs.items()
        }
        for name, job in reversed(running.items()):
            results[name] = {"failed": repr(job.exception())} if job.exception() else job.result()


def times(results: dict[str, Any], comfyui: Path, scratch: Path, miniature: bool) -> None:
    studio = Studio(comfyui, scratch, miniature, full_size=True)
    results["last frame of 15 s"] = studio.last_frame()
    results["3 segments of 39 frames"] = studio.joining()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        measure = times if sys.argv[3] == "times" else functools.partial(memory, kind=sys.argv[3])
        measure(Results(Path(sys.argv[2])), Path(sys.argv[1]).resolve(), Path(folder), "--miniature" in sys.argv[4:])
