"""The text encoder, repeated references and the VAE's smallest jobs, stock and lean in one run on a 12 GiB card.

    python -m benchmarks.text_encoder COMFYUI_FOLDER RESULTS.json [miniature]

`miniature` tries the script out, on any machine.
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
        from .before_sampling import main

        main(Path(output), "miniature" in options)
