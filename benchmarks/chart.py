"""The README's chart, from the results of `benchmarks.figures`. It needs matplotlib.

python -m benchmarks.chart docs/images/memory.png
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib import pyplot

RESULTS = Path(__file__).with_name("results") / "steps.json"
ATTENTIONS = {"exact": "Exact attention", "int8": "INT8 attention", "vsa 10%": "FastH3's sparse attention"}
BARS = {
    "stock": ("Stock ComfyUI", "#777777"),
    "kitchen": ("h3lean, the kernels of RTX cards", "#e69f00"),
    "lean": ("h3lean, Hopper kernels", "#56b4e9"),
    "kitchen lowest": ("h3lean, memory = lowest", "#0060a0"),
}


def main(output: str) -> None:
    results = json.loads(RESULTS.read_bytes())
    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    for place, (mode, (label, colour)) in enumerate(BARS.items()):
        sizes = [results[f"{name}, 1344x768x124, {mode}"]["process_gib"] for name in ATTENTIONS]
        places = [group + (place - 1.5) / 5 for group in range(len(sizes))]
        axes.bar_label(axes.bar(places, sizes, 0.19, color=colour, label=label), fmt="%.1f")
    axes.set_xticks(range(len(ATTENTIONS)), ATTENTIONS.values())
    axes.set(ylabel="GPU memory, GiB", ylim=(0, 9.8), title="5 seconds at 1344×768, with 3.2 GiB of weights and CUDA")
    axes.legend(frameon=False, ncols=2, loc="upper center")
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(sys.argv[1])
