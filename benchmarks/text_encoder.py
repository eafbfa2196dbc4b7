"""The text encoder, repeated references and the VAE's smallest jobs, stock and lean in one run on a 12 GiB card.

    python -m benchmarks.text_encoder COMFYUI_FOLDER RESULTS.json [miniature]

`miniature` tries the script out, on any machine.
"""

from __future__ import annotations

import importlib
import shutil
import sys
import tempfile
from pathlib import Path


def start_like_the_server(comfyui: Path, base: Path) -> None:
    """Its allocator and streamed weights are set up as `main` is imported, which has to come before torch."""
    (base / "custom_nodes").mkdir()
    sys.path.insert(0, str(comfyui))
    sys.argv = ["main.py", "--base-directory", str(base), "--verbose", "WARNING"]
    sys.argv += [] if shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists() else ["--cpu"]
    importlib.import_module("comfy.options").enable_args_parsing()
    importlib.import_module("cuda_malloc")
    importlib.import_module("main")


if __name__ == "__main__":
    folder, output, *options = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        start_like_the_server(Path(folder).resolve(), Path(scratch))
        from .before_sampling import main

        main(Path(output), "miniature" in options)
