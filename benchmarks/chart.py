"""The README's chart, from the results of `h3lean bench`. It needs matplotlib.

python -m benchmarks.chart docs/images/memory.png
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib import pyplot

from h3lean.geometry import FPS, Clip
from h3lean.units import GIB

RESULTS = Path(__file__).with_name("results")
SIZE = 1344, 768
LINES = {
    "stock": ("Stock ComfyUI", "#777777"),
    "kitchen": ("h3lean with room to spare, other cards' kernels", "#e69f00"),
    "lean": ("h3lean with room to spare, H100 kernels", "#56b4e9"),
    "lowest": ("h3lean, memory = lowest", "#0060a0"),
}


def main(output: str) -> None:
    runs = [json.loads(path.read_text()) for path in RESULTS.glob("steps-*.json")]
    rows = sorted((row for run in runs for row in run["results"]), key=lambda row: row["tokens"])
    tokens, clip = [row["tokens"] for row in rows], Clip(*SIZE, 362)
    per_second = clip.tokens / (clip.frames / FPS)

    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    for mode, (label, colour) in LINES.items():
        peaks = [row["modes"][mode]["peak_bytes"] / GIB for row in rows]
        axes.plot([count / per_second for count in tokens], peaks, "o-", color=colour, label=label)
        axes.annotate(f"{peaks[-1]:.1f}", (tokens[-1] / per_second, peaks[-1]), (8, -3), textcoords="offset points")
    axes.set(xlabel=f"Seconds of video at {SIZE[0]}×{SIZE[1]}", ylabel="Peak activations, GiB", xlim=(0, 14), ylim=0)
    top = axes.secondary_xaxis("top", (lambda x: x * per_second, lambda x: x / per_second), xlabel="Tokens")
    top.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
