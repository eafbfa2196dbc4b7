"""Saying what a file is, when it is no latent."""

from __future__ import annotations

import re
from collections.abc import Sequence

START_BYTES = 16
STARTS = {
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP": "a picture",
    rb"....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI": "a video",
    rb"RIFF....WAVE|fLaC|OggS|ID3": "a sound file",
    rb"PK\x03\x04|\x80[\x02-\x05]": "a zip archive or a pickle, such as torch.save writes, which h3lean never opens",
    rb"GGUF": "a GGUF model",
    rb"\x93NUMPY": "a NumPy array",
    rb"version https://": "a Git LFS pointer, so the file itself was never downloaded",
    rb"(\xef\xbb\xbf)?\s*[{\[]": "JSON, such as a workflow",
    rb"(\xef\xbb\xbf)?\s*<": "a web page or XML",
}
TENSOR_NAMES = {
    r"^h3lean_cache$": "an entry of H3 Lean Checkpoint's cache",
    r"lora_|\.lora\.|lokr_": "a LoRA",
    r"^(vae\.)?decoder\.": "a VAE",
    r"\.weight$": "a model",
}


def by_start(start: bytes) -> str:
    """Of a file that is not safetensors."""
    kind = next((kind for pattern, kind in STARTS.items() if re.match(pattern, start, re.DOTALL)), None)
    return f"it is {kind}" if kind else "it is not a safetensors file"


def by_tensors(names: Sequence[str]) -> str:
    for pattern, kind in TENSOR_NAMES.items():
        if any(re.search(pattern, name) for name in names):
            return f"it is another kind of safetensors file: {kind}, not a latent"
    held = ", ".join(f"{name!r:.40}" for name in names[:4]) + (" and more" if names[4:] else "")
    return f"it is another kind of safetensors file, which holds {held or 'nothing'}"
