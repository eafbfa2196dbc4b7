"""Remembers what a VAE has encoded, by content, because editing a prompt makes ComfyUI encode its references again."""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....units import MIB
from ....weights.formats import is_quantized
from ...modules import is_patched

# In system RAM. Five seconds of video at 1344x768 take 14 MiB.
MOST_BYTES, MOST_ENTRIES = 256 * MIB, 256

PIECE_BYTES = 4 * MIB  # for one thread to hash
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
VAE_SETTINGS = "device", "vae_dtype", "kernels", "crop_input", "process_input"
MODEL_SETTINGS = "tiling", "tile_size", "tile_overlap_min", "clip_length", "token_drop"


class References:
    """The longest unused goes first."""

    def __init__(self) -> None:
        self._latents: OrderedDict[Any, tuple[bytes, Tensor]] = OrderedDict()  # with the digest of the weights

    def encode(self, vae: Any, media: Tensor, encode: Callable[[], Tensor]) -> Tensor:
        if _has_foreign_code(vae):
            return encode()
        key = _digest([media]), _settings(vae)
        with ThreadPoolExecutor(1, "h3lean") as thread:  # a new input does not wait for the weights' digest
            weights = thread.submit(_digest, _weights(vae))
            if key in self._latents and self._latents[key][0] == weights.result():
                self._latents.move_to_end(key)
                return self._latents[key][1].to(vae.output_device, copy=True)
            latent = encode()
        if latent.nbytes <= MOST_BYTES:
            self._keep(key, weights.result(), latent.to("cpu", copy=True))
        return latent

    def _keep(self, key: Any, weights: bytes, latent: Tensor) -> None:
        self._latents[key] = weights, latent
        self._latents.move_to_end(key)
        while len(self._latents) > MOST_ENTRIES or sum(each.nbytes for _, each in self._latents.values()) > MOST_BYTES:
            self._latents.popitem(last=False)


def _encoding_modules(vae: Any) -> list[Any]:
    model = vae.first_stage_model
    return [model, *(each for name, part in model.named_children() if name != "decoder" for each in part.modules())]


def _has_foreign_code(vae: Any) -> bool:
    """What that does, we cannot know."""
    model, *modules = _encoding_modules(vae)
    shadowed = any(hasattr(type(model), name) and callable(value) for name, value in vars(model).items())
    patched = (is_patched(each) for each in modules if type(each).forward is not torch.nn.Module.forward)
    return bool(shadowed or vae.patcher.object_patches or vae.patcher.injections or any(patched))


def _settings(vae: Any) -> tuple[Any, ...]:
    """The patcher's id is new for every file and every patch."""
    tiling = (getattr(vae.first_stage_model, name, None) for name in MODEL_SETTINGS)
    return vae.patcher.patches_uuid, vae.vae_output_dtype(), *(getattr(vae, name) for name in VAE_SETTINGS), *tiling


def _weights(vae: Any) -> Iterator[Tensor]:
    """Listed now, since loading replaces them, and converted as they are read."""
    modules = _encoding_modules(vae)
    tensors = [each.detach() for module in modules for each in (*module.parameters(False), *module.buffers(False))]
    return ((each.dequantize() if is_quantized(each) else each).cpu().to(vae.vae_dtype) for each in tensors)


@torch.inference_mode()
def _digest(tensors: Iterable[Tensor]) -> bytes:
    """Of shapes, types and every bit, however they lie in memory."""
    with ThreadPoolExecutor(thread_name_prefix="h3lean") as threads:
        return hashlib.sha256(b"".join(threads.map(_hash, (each for one in tensors for each in _pieces(one))))).digest()


def _pieces(tensor: Tensor) -> Iterator[np.ndarray]:
    yield np.frombuffer(f"{tensor.shape} {tensor.dtype}".encode(), np.uint8)
    yield from _split(tensor.detach().cpu().view(INTEGERS[tensor.itemsize]).numpy())


def _split(array: np.ndarray) -> Iterator[np.ndarray]:
    if array.nbytes <= PIECE_BYTES:
        yield array
    else:
        for part in array if len(array) == 1 else np.array_split(array, 2):
            yield from _split(part)


def _hash(piece: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(piece).data).digest()
