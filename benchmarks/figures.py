"""The main figures of docs/benchmarks.md. It needs an H100 or an H200.

    python -m benchmarks.figures COMFYUI_FOLDER SCRATCH_FOLDER RESULTS_FOLDER [PART ...]

Each part writes PART.json. The random models take 55 GB of SCRATCH_FOLDER, and are kept for the next run.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import host_nodes, jobs, matrix, smallest
from .comfy_server import Server, serve
from .full_size import write_models
from .record import Card, Results

Measure = Callable[[Server, Card, dict[str, Any]], None]

# For each set of flags, the parts that share a server.
IN_A_SERVER: dict[Sequence[str], dict[str, Measure]] = {
    (): {"jobs": jobs.measure, "matrix": matrix.measure, "steps": host_nodes.measure},
    smallest.FLAGS: {"smallest": smallest.measure},
}

TIMED = {
    "text-encoder": "benchmarks.text_encoder {comfyui} {output}",
    "library": "benchmarks.library {scratch} {output}",
    "decode": "benchmarks.decode {comfyui} {output}",
    "step-cache": "benchmarks.step_cache {comfyui} {output}",
    "film-times": "benchmarks.film {comfyui} {output} times",
    "attention": "benchmarks.attention {output}",
    "before-cu130": "benchmarks.before_cu130 {comfyui} {output}",
}
# Their times mean nothing, so they run side by side.
UNTIMED = {
    "stress": "benchmarks.stress {comfyui} {scratch} {output}",
    "film-memory": "benchmarks.film {comfyui} {output} film",
    "clip-memory": "benchmarks.film {comfyui} {output} clip",
    "merges": "benchmarks.merges {comfyui} {output}",
    "vsa": "benchmarks.vsa {comfyui} {output}",
    "error": "h3lean bench --comfyui {comfyui} --json {output} --modes all --clips 864x480x124 "
    "--blocks 3 --steps 1 --error",
}
PARTS = [*UNTIMED, *(name for each in IN_A_SERVER.values() for name in each), *TIMED]


def main(comfyui: Path, scratch: Path, folder: Path, wanted: Sequence[str]) -> int:
    if unknown := set(wanted) - set(PARTS):
        sys.exit(f"There is no part {', '.join(unknown)}. The parts are {', '.join(PARTS)}.")
    folder.mkdir(parents=True, exist_ok=True)
    start, failures = time.perf_counter(), 0

    def announce(name: str) -> None:
        print(f"--- {name}, after {time.perf_counter() - start:.0f} s", flush=True)

    def launch(name: str, command: str) -> subprocess.Popen[bytes]:
        announce(name)
        paths = {"comfyui": comfyui, "scratch": scratch, "output": folder / f"{name}.json"}
        cold = {"TRITON_CACHE_DIR": tempfile.mkdtemp(dir=scratch)} if name == "before-cu130" else {}
        words = [word.format(**paths) for word in command.split()]
        return subprocess.Popen([sys.executable, "-m", *words], env=os.environ | cold)

    running = [launch(name, command) for name, command in UNTIMED.items() if name in wanted]
    failures += sum(bool(process.wait()) for process in running)
    for flags, parts in IN_A_SERVER.items():
        if names := [name for name in parts if name in wanted]:
            write_models(scratch, "")
            card = Card()
            with serve(comfyui, scratch, *flags) as server:
                for name in names:
                    announce(name)
                    parts[name](server, card, Results(folder / f"{name}.json"))
            card.leave(None)
    failures += sum(bool(launch(name, command).wait()) for name, command in TIMED.items() if name in wanted)
    announce(f"{failures} parts failed")
    return failures


if __name__ == "__main__":
    sys.exit(main(*(Path(argument).resolve() for argument in sys.argv[1:4]), sys.argv[4:] or PARTS))
