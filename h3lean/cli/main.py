"""Argument parsing. Commands import torch only when they run."""

from __future__ import annotations

import argparse
import glob
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import __version__
from ..bench.modes import MODES
from ..errors import H3LeanError
from ..files import expanded
from ..geometry import PIXELS_PER_TOKEN, Clip
from ..settings import CHOICES, Sparse
from ..vae.encodings import CRF, ENCODINGS
from . import cards, quantities, weights
from .installing import PACKAGE, is_comfyui, standalone_command


def clip(text: str) -> Clip:
    match = re.fullmatch(r"(\d+)\s*[x×*]\s*(\d+)\s*[x×*]\s*(\d+)", text.strip(), re.IGNORECASE)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not WIDTHxHEIGHTxFRAMES, such as 864x480x124")
    parsed = Clip(*map(int, match.groups()))
    if (
        not parsed.video_tokens
        or not parsed.frames
        or parsed.width % PIXELS_PER_TOKEN
        or parsed.height % PIXELS_PER_TOKEN
    ):
        raise argparse.ArgumentTypeError(
            f"{text!r} needs a width and a height that are multiples of 32, and some frames"
        )
    if parsed.video_tokens > quantities.MOST_TOKENS:
        raise argparse.ArgumentTypeError(f"{text!r} has more than {quantities.MOST_TOKENS:,} tokens")
    return parsed


def count(text: str) -> int:
    if not 1 <= int(text) <= 50:
        raise argparse.ArgumentTypeError(f"{text} is not between 1 and 50")
    return int(text)


def path(text: str) -> Path:
    """As pasted from a file manager, too: Windows copies a path with quotes around it."""
    return expanded(text.strip().strip('"'))


class Expand(argparse.Action):
    """Windows' shells leave wildcards to the program."""

    def __call__(self, _: Any, namespace: argparse.Namespace, paths: Any, option_string: str | None = None) -> None:
        found = []
        for each in paths:
            matches = [] if os.path.lexists(each) else glob.glob(str(each))  # noqa: PTH207
            found += sorted(map(Path, matches)) or [each]
        setattr(namespace, self.dest, found)


def add_decode(decode: argparse.ArgumentParser) -> None:
    add = decode.add_argument
    add("files", type=path, nargs="+", action=Expand, metavar="FILE", help="saved latents, in the order they play")
    add("--vae", type=path, required=True, metavar="PATH", help="ComfyUI's H3 video VAE, or diffusers' folder of it")
    add("--audio-vae", type=path, metavar="PATH", help="the audio VAE; without it the video is silent")
    add("-o", "--output", type=path, required=True, metavar="FILE", help="the .mp4, .mov or .mkv to write")
    add("--format", type=str.lower, choices=ENCODINGS, help="default: h264 for .mp4, prores for .mov, else lossless")
    add("--crf", type=float, default=CRF, help=f"for h264 and h265: lower is better and larger (default: {CRF})")
    add("--overlap-frames", type=int, default=0, metavar="N", help="frames that each later segment repeats, to drop")
    add("--allow-gaps", action="store_true", help="join the files although a segment between them is missing")
    add("--device", help="cpu or cuda:N (default: the first GPU, if there is one)")


def add_plan(plan: argparse.ArgumentParser) -> None:
    add, length = plan.add_argument, plan.add_mutually_exclusive_group().add_argument
    add("--card", type=cards.named, help="such as 3060, '4060 Ti 16GB' or h100 (default: this machine's)")
    add("--vram", type=quantities.memory, metavar="GB", help="the card's, less what other programs hold")
    add("--size", type=quantities.size, default=(864, 480), help="such as 1344x768, 768p or 0.4mp (default: 864x480)")
    length("--seconds", type=quantities.seconds, default=124, dest="frames", metavar="S", help="default: 5")
    length("--frames", type=quantities.frames, default=124, metavar="N", help="the length in frames instead")
    add("--extra-tokens", type=quantities.tokens, default=256, metavar="N", help="text and references (default: 256)")
    add("--lora", action="store_true", help="a LoRA is applied")
    add("--weights", type=weights.named, default="int8", help="the model file's format or name (default: int8)")
    for name in ("attention", "memory", "precision"):
        add(f"--{name}", type=str.lower, choices=CHOICES[name], default="auto", help="as in H3 Lean Model")
    add("--sparse", type=str.lower, choices=CHOICES["method"], help="a method of H3 Lean Sparse Attention")
    add("--density", type=quantities.share, default=Sparse.density, help=f"of --sparse (default: {Sparse.density})")
    add("--step-cache", action="store_true", help="H3 Lean Step Cache is used")


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="h3lean", description="MiniMax H3 in far less GPU memory, and faster.")
    root.add_argument("--version", action="version", version=f"h3lean {__version__}")
    commands = root.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="sample and decode a miniature H3; needs no GPU and no downloads")
    demo.add_argument("-o", "--output", type=path, default="h3lean-demo.mp4", help="default: h3lean-demo.mp4")

    add_plan(commands.add_parser("plan", help="say whether a clip fits a card, beside stock ComfyUI; needs no GPU"))

    doctor = commands.add_parser(
        "doctor", help="check this machine's cards, versions and kernels, and say what to cure"
    )
    doctor.add_argument("--json", action="store_true", help="print JSON")

    bench = commands.add_parser("bench", help="time full-width blocks with random weights on this GPU, against stock")
    for command in (doctor, bench):
        command.add_argument(
            "--comfyui",
            type=path,
            default=os.environ.get("COMFYUI_PATH") or next(filter(is_comfyui, PACKAGE.parents), None),
            metavar="FOLDER",
            help="compare with this ComfyUI (default: $COMFYUI_PATH or the one that holds this pack, else diffusers)",
        )
    bench.add_argument(
        "--clips",
        type=clip,
        nargs="+",
        default=[Clip(864, 480, 124), Clip(1344, 768, 124)],
        metavar="WxHxFRAMES",
        help="default: 864x480x124 1344x768x124",
    )
    bench.add_argument(
        "--modes",
        nargs="+",
        choices=[*MODES, "all"],
        default=["stock", "lean", "lowest"],
        metavar="MODE",
        help=f"default: stock lean lowest. Any of: {', '.join(MODES)}, all",
    )
    bench.add_argument(
        "--devices",
        default="disabled",
        metavar="CARDS",
        help="also run each of our modes on several cards, and compare the results: auto, a number, or a list like 0,2",
    )
    bench.add_argument("--blocks", type=count, default=2, help="default: 2; the real model has 50")
    bench.add_argument("--steps", type=count, default=3, help="timed steps, of which the median counts (default: 3)")
    bench.add_argument("--weights", choices=["int8", "bf16"], default="int8", help="default: int8")
    bench.add_argument("--error", action="store_true", help="also compare each result with a float32 run")
    bench.add_argument("--json", type=path, metavar="FILE", help="also write the results to this file")

    inspect = commands.add_parser("inspect", help="check saved latents and show what they hold")
    inspect.add_argument("--json", action="store_true", help="print JSON, with the graph that made the latent")
    inspect.add_argument(
        "file", type=path, nargs="+", action=Expand, metavar="PATH", help="saved latents, or folders of them"
    )

    decode = commands.add_parser("decode", help="turn saved latents into one video file, without ComfyUI")
    add_decode(decode)
    for command in (demo, decode):
        command.add_argument("--force", action="store_true", help="replace the output if it exists")
    return root


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows cannot take every file's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        importlib.import_module(f".{arguments.pop('command')}", __package__).run(**arguments)
    except ImportError as error:
        lack = f"{error.name} is not installed" if isinstance(error, ModuleNotFoundError) else str(error)
        message = f"{lack}. Run: {standalone_command()}"
    except (H3LeanError, OSError) as error:
        message = str(error)
    else:
        return 0
    print(f"h3lean: {message}", file=sys.stderr)
    return 1
