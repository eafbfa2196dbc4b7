"""diffusers' H3 VAEs, made from the files that a ComfyUI user has, or from diffusers' own folders."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from comfy_kitchen.tensor import QuantizedTensor, TensorWiseINT8Layout
from diffusers import AutoencoderKLMiniMaxH3, AutoencoderKLMiniMaxH3Audio
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ...errors import UnsupportedError
from ...geometry import ROTATION, VAE_HEAD_DIM, spans
from ...weights.formats import is_quantized, stack_rows

Source = Path | Mapping[str, Any]  # a safetensors file or a folder, or a file's tensors

MARKS = {"video": "decoder.transformer_blocks.0.scale1", "audio": "pre_block.attn.zero_k_bias"}
RENAMES = {
    r"down\.(\d+)\.block": r"down_blocks.\1.resnets",
    r"down\.(\d+)\.downsample": r"down_blocks.\1.downsamplers.0",
    r"nin_shortcut": "conv_shortcut",
    r"x_embedder": "proj_in",
    r"attn\.to_out": "attn.to_out.0",
    r"ff\.w1": "ff.net.0.proj",
    r"ff\.w2": "ff.net.2",
}


def load_video_vae(source: Source, device: torch.device | str, dtype: torch.dtype) -> Any:
    """What diffusers pins to float32 stays so. INT8 weights stay comfy-kitchen tensors."""
    if pretrained := _from_folder(source, AutoencoderKLMiniMaxH3, "vae", dtype):
        return pretrained.to(device)
    tensors = _read(source, "video")

    def count(pattern: str) -> int:
        return sum(bool(re.fullmatch(pattern, name)) for name in tensors)

    levels = range(count(r"encoder\.down\.\d+\.block\.0\.conv1\.weight"))
    with torch.device("meta"):
        vae = AutoencoderKLMiniMaxH3(
            block_out_channels=tuple(len(tensors[f"encoder.down.{level}.block.0.conv1.weight"]) for level in levels),
            layers_per_block=count(r"encoder\.down\.0\.block\.\d+\.conv1\.weight"),
            decoder_num_layers=count(r"decoder\.transformer_blocks\.\d+\.scale1"),
            decoder_num_attention_heads=len(tensors[MARKS["video"]]) // VAE_HEAD_DIM,
            **_statistics(tensors),
        )
    vae.decoder.rope = type(vae.decoder.rope)(int(VAE_HEAD_DIM * vae.config.decoder_rope_dim_ratio)).to(device)
    converted = _Tensors(tensors.origin)
    while tensors:
        converted.update(_convert(*tensors.popitem()))
    return _fill(vae, converted, device, dtype)


def load_audio_vae(source: Source, device: torch.device | str) -> Any:
    """Always in float32: less is audibly worse."""
    if pretrained := _from_folder(source, AutoencoderKLMiniMaxH3Audio, "audio_vae", torch.float32):
        return pretrained.to(device)
    tensors = _read(source, "audio")
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*weight_norm", FutureWarning)
        vae = AutoencoderKLMiniMaxH3Audio(
            encoder_dim=len(tensors["encoder.block.0.weight"]),
            latent_dim=len(tensors["dec_in_proj.weight"]),
            decoder_dim=len(tensors["decoder.conv_pre.weight"]),
            **_statistics(tensors),
        )
    for module in vae.modules():
        if hasattr(module, "weight_g"):  # ComfyUI's file has these folded in
            nn.utils.remove_weight_norm(module)
    return _fill(vae, tensors, device, torch.float32)


def _from_folder(source: Source, kind: Any, subfolder: str, dtype: torch.dtype) -> Any:
    """From the VAE's folder, its weights file there, or the whole pipeline's folder. Otherwise None."""
    if not isinstance(source, Path):
        return None
    folder = source.parent if source.name.startswith("diffusion_pytorch_model") else source
    if (folder / subfolder).is_dir():
        folder /= subfolder
    if not folder.is_dir():
        return None
    try:
        if (found := kind.load_config(folder, local_files_only=True).get("_class_name")) != kind.__name__:
            raise ValueError(f"it holds {found}, not {kind.__name__}")
        vae, loading = kind.from_pretrained(
            folder, torch_dtype=dtype, use_safetensors=True, local_files_only=True, output_loading_info=True
        )
        if loading["missing_keys"]:
            raise ValueError(f"it lacks {min(loading['missing_keys'])}")
    except (OSError, ValueError) as error:
        raise UnsupportedError(
            f"{source} cannot be read as a safetensors file or as a VAE in diffusers' format: {error}"
        ) from error
    return vae


class _Tensors(dict[str, Any]):
    def __init__(self, origin: str) -> None:
        self.origin = origin

    def __missing__(self, name: str) -> Any:
        raise UnsupportedError(f"{self.origin} lacks {name}. Use the released VAE, as packaged for ComfyUI.")


def _read(source: Source, kind: str) -> _Tensors:
    tensors = _Tensors(str(source) if isinstance(source, Path) else "The checkpoint")
    if isinstance(source, Path):
        try:
            with safe_open(source, "pt") as file:
                names = file.keys()
                _check_kind(names, kind, tensors.origin)
                tensors.update({name: file.get_tensor(name) for name in names})
                layers = json.loads((file.metadata() or {}).get("_quantization_metadata", "{}")).get("layers", {})
        except (SafetensorError, OSError, ValueError) as error:
            raise UnsupportedError(f"{source} cannot be read as a safetensors file: {error}") from error
    else:
        _check_kind(list(source), kind, tensors.origin)
        tensors.update(source)
        layers = {}
    for name in [name for name in tensors if name.endswith(".comfy_quant")]:
        layers.setdefault(name.removesuffix(".comfy_quant"), json.loads(bytes(tensors.pop(name).tolist())))
    for layer, marker in layers.items():
        tensors[f"{layer}.weight"] = _quantized(tensors, layer, {**marker.get("params", {}), **marker})
    return tensors


def _check_kind(names: list[str], kind: str, origin: str) -> None:
    if MARKS[kind] not in names:
        found = next((f"H3's {other} VAE, " for other, mark in MARKS.items() if mark in names), "")
        raise UnsupportedError(f"{origin} is {found}not H3's {kind} VAE as packaged for ComfyUI.")


def _quantized(tensors: _Tensors, layer: str, marker: dict[str, Any]) -> Any:
    if marker.get("format") != "int8_tensorwise":
        raise UnsupportedError(f"{tensors.origin} has {marker.get('format')} weights. Use the fp16 or INT8 VAE.")
    data, scale = tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"]
    rotation = {"convrot": marker.get("convrot", False), "convrot_groupsize": marker.get("convrot_groupsize", ROTATION)}
    del tensors[f"{layer}.weight_scale"]
    params = TensorWiseINT8Layout.Params(scale.float(), torch.float16, tuple(data.shape), **rotation)
    return QuantizedTensor(data, "TensorWiseINT8Layout", params)


def _statistics(tensors: _Tensors) -> dict[str, list[float]]:
    return {name: tensors[name].flatten().tolist() for name in ("latents_mean", "latents_std")}


def _convert(name: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    for old, new in RENAMES.items():
        name = re.sub(old, new, name)
    if "to_qkv" in name:  # each head's Q, K and V in turn
        for index, part in enumerate("qkv"):
            yield name.replace("to_qkv", f"to_{part}"), stack_rows([tensor], spans(len(tensor), VAE_HEAD_DIM)[index::3])
    elif "ff.net.0" in name:  # diffusers has the gate second
        yield name, stack_rows([tensor], spans(len(tensor), len(tensor) // 2)[::-1])
    else:
        yield name, tensor


def _fill(vae: Any, tensors: _Tensors, device: torch.device | str, dtype: torch.dtype) -> Any:
    for name, empty in vae.state_dict(keep_vars=True).items():
        tensor: Tensor = tensors[name]
        if tensor.shape != empty.shape or not (is_quantized(tensor) or tensor.dtype.itemsize > 1):
            raise UnsupportedError(
                f"{tensors.origin} is a variant that cannot be used: {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"where the released VAE has floats {list(empty.shape)}."
            )
        precise = not set(name.split(".")).isdisjoint(vae._keep_in_fp32_modules)
        tensor = tensor.to(device=device, dtype=torch.float32 if precise else dtype)
        owner, _, attribute = name.rpartition(".")
        value = nn.Parameter(tensor, requires_grad=False) if isinstance(empty, nn.Parameter) else tensor
        setattr(vae.get_submodule(owner), attribute, value)
    return vae.eval()
