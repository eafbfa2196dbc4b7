"""Where h3lean is installed, what is installed beside it, and the command that adds more."""

from __future__ import annotations

import importlib.metadata
import os
import shlex
import subprocess
import sys
from pathlib import Path

from .. import __version__

PACKAGE = Path(__file__).absolute().parents[1]  # a link in custom_nodes is not followed


def is_comfyui(folder: Path) -> bool:
    return (folder / "comfyui_version.py").is_file()


def installed_versions() -> dict[str, str | None]:
    triton = "triton-windows" if sys.platform == "win32" else "triton"
    return {"h3lean": __version__, **{name: _version(name) for name in ("torch", "comfy-kitchen", triton)}}


def _version(package: str) -> str | None:
    return next((each.version for each in importlib.metadata.distributions(name=package)), None)


def pip_command(*arguments: str) -> str:
    """For the Python that is running, which is rarely the one on the PATH."""
    command = [sys.executable, "-m", "pip", "install", *arguments]
    return subprocess.list2cmdline(command) if os.name == "nt" else shlex.join(command)


def standalone_command() -> str:
    is_clone = (PACKAGE.parent / "pyproject.toml").is_file()
    return pip_command(f"{PACKAGE.parent if is_clone else 'h3lean'}[standalone]")
