"""ComfyUI's model files, read into diffusers' modules a layer at a time, and diffusers' own folders."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, TensorWiseINT8Layout
from diffusers import AutoModel
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ...errors import DoesNotFitError, UnsupportedError
from ...geometry import ROTATION
from ...weights.formats import is_quantized

Source = Path | Mapping[str, Any]  # a safetensors file or a folder, or a file's tensors
Converter = Callable[[str, Tensor], Iterable[tuple[str, Tensor]]]  # renames a tensor, and may split or reorder its rows

MARKS = {
    "transformer": "video_patch_proj.weight",
    "video VAE": "decoder.transformer_blocks.0.scale1",
    "audio VAE": "pre_block.attn.zero_k_bias",
}
PREFIX = "model.diffusion_model."  # in what ComfyUI's own nodes save


class Checkpoint:
    """`markers` are the header's descriptions of quantised layers."""

    def __init__(
        self, origin: str, shapes: Mapping[str, Any], read: Callable[[str], Any], markers: Mapping[str, Any]
    ) -> None:
        self.origin, self._shapes, self._read = origin, shapes, read
        self._names = {name.removeprefix(PREFIX): name for name in shapes}
        self._markers = {layer.removeprefix(PREFIX): marker for layer, marker in markers.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        return self._read(self._stored_name(name))

    def shape(self, name: str) -> list[int]:
        return list(self._shapes[self._stored_name(name)])

    def count(self, pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in self._names)

    def require(self, kind: str) -> None:
        if MARKS[kind] not in self:
            found = next((f"H3's {other}, " for other, mark in MARKS.items() if mark in self), "")
            raise UnsupportedError(f"{self.origin} is {found}not H3's {kind} as packaged for ComfyUI.")

    def fill(self, model: Any, convert: Converter, device: torch.device | str, dtype: torch.dtype) -> Any:
        """`model` is on the meta device. What it pins to float32 stays so, and INT8 weights stay INT8."""
        empty = {name: each for name, each in (*model.named_parameters(), *model.named_buffers()) if each.is_meta}
        precise = [f".{each}." for each in model._keep_in_fp32_modules or ()]
        for stored_name in (name for name in self._names if not name.endswith((".weight_scale", ".comfy_quant"))):
            for name, tensor in _converted(convert, stored_name, self._weight(stored_name).to(device)):
                if name in empty:
                    self._require_like(name, tensor, empty.pop(name))
                    is_precise = any(each in f".{name}." for each in precise)
                    _assign(model, name, tensor.to(torch.float32 if is_precise else dtype))
        if empty:
            raise self._lacks(next(iter(empty)))
        return model.eval()

    def _weight(self, name: str) -> Any:
        layer = name.removesuffix(".weight")
        marker = self._markers.get(layer)
        if marker is None and f"{layer}.comfy_quant" in self:
            marker = json.loads(bytes(self[f"{layer}.comfy_quant"].tolist()))
        if marker is None:
            return self[name]
        marker = {**marker.get("params", {}), **marker}
        if marker.get("format") != "int8_tensorwise":
            raise UnsupportedError(f"{self.origin} has {marker.get('format')} weights. Use an INT8 or 16-bit file.")
        data, scale = self[name], self[f"{layer}.weight_scale"].float()
        rotation = {
            "convrot": marker.get("convrot", False),
            "convrot_groupsize": marker.get("convrot_groupsize", ROTATION),
        }
        params = TensorWiseINT8Layout.Params(scale, torch.float32, tuple(data.shape), **rotation)
        weight = QuantizedTensor(data, "TensorWiseINT8Layout", params)
        return weight.dequantize() if marker.get("full_precision_matrix_mult") else weight

    def _require_like(self, name: str, tensor: Any, empty: Any) -> None:
        if tensor.shape != empty.shape or not (is_quantized(tensor) or tensor.dtype.itemsize > 1):
            raise UnsupportedError(
                f"{self.origin} is a variant that cannot be used: {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"where the released model has floats {list(empty.shape)}."
            )

    def _stored_name(self, name: str) -> str:
        if name not in self:
            raise self._lacks(name)
        return self._names[name]

    def _lacks(self, name: str) -> UnsupportedError:
        return UnsupportedError(f"{self.origin} lacks {name}. Use a released file, as packaged for ComfyUI.")


def _converted(convert: Converter, name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    """An INT8 weight's scales go the same way as its rows."""
    if not is_quantized(tensor):
        yield from convert(name, tensor)
        return
    scales = tensor.params.scale.reshape(-1, 1).expand(len(tensor), 1).contiguous()
    for (new_name, data), (_, scale) in zip(convert(name, tensor._qdata), convert(name, scales), strict=True):
        params = dataclasses.replace(tensor.params, scale=scale, orig_shape=tuple(data.shape))
        yield new_name, QuantizedTensor(data, tensor._layout_cls, params)


def _assign(model: Any, name: str, tensor: Any) -> None:
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    is_parameter = isinstance(getattr(owner, attribute), nn.Parameter)
    setattr(owner, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


@contextmanager
def opened(source: Source) -> Iterator[Checkpoint]:
    if not isinstance(source, Path):
        yield Checkpoint("The checkpoint", {name: each.shape for name, each in source.items()}, source.__getitem__, {})
        return
    try:
        # A mapped file would stay in memory beside the converted weights.
        with safe_open(source, "pt", backend="pread") as file:
            names, header = file.keys(), json.loads((file.metadata() or {}).get("_quantization_metadata", "{}"))
            shapes = {name: file.get_slice(name).get_shape() for name in names}
            yield Checkpoint(str(source), shapes, file.get_tensor, header.get("layers", {}))
    except (SafetensorError, OSError, ValueError) as error:
        raise UnsupportedError(f"{source} cannot be read as a safetensors file: {error}") from error
    except torch.OutOfMemoryError as error:
        raise DoesNotFitError(f"The weights of {source} do not fit the card. Load them on the CPU.") from error


def folder_of(source: Source, subfolder: str) -> Path | None:
    """Given a model's folder in diffusers' format, its weights file there, or the whole pipeline's folder."""
    if not isinstance(source, Path):
        return None
    folder = source.parent if source.name.startswith("diffusion_pytorch_model") else source
    return next((each for each in (folder / subfolder, folder) if each.is_dir()), None)


def from_folder(folder: Path, dtypes: Mapping[Any, torch.dtype]) -> Any:
    """`dtypes` has the classes that the folder may hold."""
    kinds = {kind.__name__: kind for kind in dtypes}
    try:
        if (found := AutoModel.load_config(folder, local_files_only=True).get("_class_name")) not in kinds:
            raise ValueError(f"it holds {found}, not {' or '.join(kinds)}")
        model, loading = kinds[found].from_pretrained(
            folder,
            torch_dtype=dtypes[kinds[found]],
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
        )
        if loading["missing_keys"]:
            raise ValueError(f"it lacks {min(loading['missing_keys'])}")
    except (OSError, ValueError) as error:
        raise UnsupportedError(
            f"{folder} cannot be read as a safetensors file or as a model in diffusers' format: {error}"
        ) from error
    return model
