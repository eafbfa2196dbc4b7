"""ComfyUI in this process, with the server's allocator and streamed weights. Import nothing of torch's before it."""

from __future__ import annotations

import importlib
import shutil
import sys
import tempfile
from pathlib import Path


def run(module: str) -> None:
    """Calls the module's `main` for the command line COMFYUI_FOLDER RESULTS.json [miniature]."""
    folder, output, *options = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        _start_like_the_server(Path(folder).resolve(), Path(scratch))
        importlib.import_module(module, __package__).main(Path(output), "miniature" in options)


def _start_like_the_server(comfyui: Path, base: Path) -> None:
    (base / "custom_nodes").mkdir()
    sys.path.insert(0, str(comfyui))
    sys.argv = ["main.py", "--base-directory", str(base), "--verbose", "WARNING"]
    sys.argv += [] if shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists() else ["--cpu"]
    importlib.import_module("comfy.options").enable_args_parsing()
    importlib.import_module("cuda_malloc")
    importlib.import_module("main")


def as_after_a_node() -> None:
    import comfy.memory_management
    import comfy.model_management
    import comfy.model_prefetch
    import comfy_aimdo.model_vbar

    if comfy.memory_management.aimdo_enabled:
        comfy.model_management.reset_cast_buffers()
        comfy.model_prefetch.cleanup_prefetch_queues()
        comfy_aimdo.model_vbar.vbars_reset_watermark_limits()
