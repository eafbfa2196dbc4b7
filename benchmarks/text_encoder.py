"""The text encoder, repeated references and the VAE's smallest jobs, stock and lean in one run on a 12 GiB card.

    python -m benchmarks.text_encoder COMFYUI_FOLDER RESULTS.json [miniature]

`miniature` tries the script out, on any machine.
"""

from __future__ import annotations

from .in_process import run

if __name__ == "__main__":
    run(".before_sampling")
