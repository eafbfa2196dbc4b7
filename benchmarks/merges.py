"""Merged LoRAs on streamed INT8 weights: the error against float32 beside stock's, and the bits wherever weights are.

    python -m benchmarks.merges COMFYUI_FOLDER RESULTS.json [miniature]

One step of two blocks. The faint LoRA moves a weight by 0.002 of an INT8 step, as a Turbo LoRA does.
"""

from __future__ import annotations

from .in_process import run

if __name__ == "__main__":
    run(".merged_models")
