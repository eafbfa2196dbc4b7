"""Merged LoRAs on streamed INT8 weights: the error against float32 beside stock's, and the bits wherever weights are.

    python -m benchmarks.merges COMFYUI_FOLDER RESULTS.json [miniature]

One step of two blocks. The faint LoRA moves a weight by 0.002 of an INT8 step, as a Turbo LoRA does.
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

from .in_process import start_like_the_server

if __name__ == "__main__":
    folder, output, *options = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        start_like_the_server(Path(folder).resolve(), Path(scratch))
        from .merged_models import main

        main(Path(output), "miniature" in options)
