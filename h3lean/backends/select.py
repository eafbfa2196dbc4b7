"""The one place that reads the card, the versions and the self-tests, chooses the kernels, and says why."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import comfy_kitchen
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ..errors import UnsupportedError
from ..geometry import ROTATION, Layout, Widths
from ..kernels import language
from ..kernels.portable.cubes import vsa_torch
from ..kernels.portable.routing import sparse_attention_torch
from ..settings import Settings, Sparse
from ..weights.formats import Access
from ..weights.layers import AttentionLayers, Layer, MlpLayers
from . import checks, costs, dense, vsa
from .costs import Costs, HopperCosts, LibraryCosts, Product
from .eager import EagerBackend
from .interface import Attention, Backend
from .library import LibraryBackend, kitchen_triton_product
from .self_tests import SelfTest, failure, run_together
from .sparse import HostSparse, KitchenSparse, make_pattern

# About the share of keys that Sol-Attn's default threshold keeps.
THRESHOLD_DENSITY = 0.15

NO_COMPILED_KITCHEN = (
    "comfy-kitchen's CUDA kernels are off, which makes quantised weights about 4 times slower in ComfyUI's own code. "
    "They need a build of torch for CUDA 13 (cu130) or newer: install one"
)


@dataclass(frozen=True)
class Platform:
    """Each `why_no_...` gives the reason that a family of kernels is out, or None if it runs."""

    device: torch.device
    dtype: torch.dtype  # that the products compute in
    kernels: str = "auto"
    usual_heads: bool = True  # 128 channels, or 64 in the VAE, of which RoPE rotates three quarters

    @property
    def capability(self) -> tuple[int, int] | None:
        return _capability(self.device)

    @property
    def is_nvidia(self) -> bool:
        return self.capability is not None and not torch.version.hip

    @property
    def sm_count(self) -> int:
        return torch.cuda.get_device_properties(self.device).multi_processor_count if self.capability else 1

    @property
    def has_compiled_kitchen(self) -> bool:
        return self.capability is not None and comfy_kitchen.registry.is_available("cuda" if self.is_nvidia else "hip")

    @property
    def has_kitchen_int8_attention(self) -> bool:
        return self.capability is not None and comfy_kitchen.int8_attention_is_available(self.device)

    @property
    def has_kitchen_sol_attn(self) -> bool:
        return hasattr(comfy_kitchen, "sol_attn_is_available") and comfy_kitchen.sol_attn_is_available(self.device)

    @property
    def sol_attn_dtype(self) -> torch.dtype:
        """The kernel rounds to INT8 anyway, and takes float32 only where there is no bf16."""
        return torch.bfloat16 if self.dtype == torch.float32 and self.capability not in (None, (7, 5)) else self.dtype

    def why_no_triton(self) -> str | None:
        return self._why_no_compiler() or self._failure("Triton kernels", checks.glue, self.dtype)

    def why_no_triton_encoder(self) -> str | None:
        return self._why_no_compiler() or self._failure("VAE encoder kernels", checks.encoder, self.dtype)

    def why_no_triton_cubes(self) -> str | None:
        return self._why_no_compiler() or self._failure("VSA kernels", checks.cubes, self.dtype)

    def why_no_triton_merge(self) -> str | None:
        return self._why_no_compiler() or self._failure("LoRA kernels", checks.merge, self.dtype)

    def why_no_triton_product(self) -> str | None:
        if not self.is_nvidia:  # on AMD's cards without matrix cores, it hangs the GPU
            return "this is no NVIDIA card"
        return self.why_no_triton() or self._failure("INT8 kernels of comfy-kitchen", checks.triton_product, self.dtype)

    def why_no_hopper_matmul(self, with_lora: bool = False) -> str | None:
        return self._why_no_hopper() or self._failure("Hopper matrix kernels", checks.matmul, with_lora)

    def why_no_hopper_attention(self, kind: str) -> str | None:
        """`kind` is exact, int8, sparse or vsa."""
        return self._why_no_hopper() or self._failure("Hopper attention kernels", checks.attention, kind)

    def why_no_hopper_decoder(self, layers: Sequence[Layer]) -> str | None:
        if any(layer.access is Access.OPAQUE for layer in layers):
            return "a layer is patched, or its format unknown"
        if any(side % ROTATION for layer in layers for side in layer.shape):
            return "the VAE has unusual widths"
        reasons = (
            self._failure("Hopper VAE kernels", checks.decoder, self.dtype, int8)
            for int8 in {layer.access is Access.CONVROT for layer in layers}
        )
        return self._why_no_hopper((torch.float16, torch.bfloat16)) or next(filter(None, reasons), None)

    def why_not_alike(self, device: torch.device) -> str | None:
        """Every card runs the kernels chosen for the model's card, or the result would depend on the shards."""
        other = dataclasses.replace(self, device=device)
        if device.type != self.device.type and self.dtype != torch.float32:
            return f"cannot run the {self.dtype} kernels of {self.device}"
        least = (8, 0) if self.dtype == torch.bfloat16 else (7, 5)
        if self.capability and other.capability and other.capability < min(least, self.capability):
            return f"is too old for {self.dtype} kernels"
        for why_no, remedy in ((Platform.why_no_triton, "no_triton"), (Platform.why_no_hopper_matmul, "kitchen")):
            if why_no(self) is None and why_no(other):
                return f"cannot run the kernels of {self.device}, as {why_no(other)} (set kernels={remedy})"
        return None

    def test_together(self, attention_kinds: Iterable[str], with_loras: Iterable[bool]) -> None:
        """Families that are about to be asked for compile sooner together than one by one."""
        if not self._why_no_gluon():
            families: list[tuple[Any, Any]] = [(checks.glue, self.dtype)]
            families += [(checks.matmul, each) for each in with_loras]
            families += [(checks.attention, each) for each in attention_kinds]
            run_together("Hopper model kernels", [SelfTest(each, self.device, (option,)) for each, option in families])

    def int8_product(self) -> Product:
        if self.has_compiled_kitchen:
            return Product.COMPILED
        return Product.EAGER if self.why_no_triton_product() else Product.TRITON

    def library_backend(
        self, dtype: torch.dtype, layers: Iterable[Layer] = (), protected: bool = False
    ) -> EagerBackend:
        if any(layer.int8 for layer in layers) and self.int8_product() is Product.TRITON:
            return LibraryBackend(dtype, protected, kitchen_triton_product)
        return (EagerBackend if self.why_no_triton() else LibraryBackend)(dtype, protected)

    def hopper_backend(self, layers: Iterable[Layer]) -> Backend:
        from .hopper import HopperBackend  # imports Gluon

        return HopperBackend(self.dtype, int8=all(layer.access is Access.CONVROT for layer in layers))

    def batched_attention(self) -> dense.BatchedAttention:
        return _torch_attention(self.device, self.dtype)[1]

    def _failure(self, kernels: str, family: Callable[..., Any], *options: Any) -> str | None:
        return failure(kernels, SelfTest(family, self.device, options))

    def _why_no_compiler(self) -> str | None:
        if self.kernels == "no_triton":
            return "kernels=no_triton"
        if self.capability is None:
            return f"the device is {self.device.type}"
        if self.capability < (8, 0):
            return "the card is older than RTX 30"
        # An older Triton does not raise for a card that it does not know: LLVM ends the process.
        known = self.capability < (10, 0) or not self.is_nvidia
        return _why_not_triton("3.2" if known else "3.3" if self.capability in ((10, 0), (12, 0)) else "3.5")

    def _why_no_gluon(self, dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)) -> str | None:
        if self.kernels != "auto":
            return f"kernels={self.kernels}"
        if not self.is_nvidia or self.capability != (9, 0):
            return "this is no Hopper card"
        if self.dtype not in dtypes:
            return f"the model computes in {self.dtype}"
        return _why_not_triton("3.6") if self.usual_heads else "the model has unusual heads"

    def _why_no_hopper(self, dtypes: tuple[torch.dtype, ...] = (torch.bfloat16,)) -> str | None:
        return self._why_no_gluon(dtypes) or self.why_no_triton()


@functools.cache
def _capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def _why_not_triton(least: str) -> str | None:
    if language.triton is not None and _is_at_least(language.triton.__version__, least):
        return None
    return f"this card needs Triton {least} or newer, which is not installed"


@functools.cache
def _is_at_least(version: str, least: str) -> bool:
    return TorchVersion(version) >= least


def _torch_attention(device: torch.device, dtype: torch.dtype) -> tuple[str, dense.BatchedAttention]:
    """Of torch's kernels, only cuDNN's use the newest instructions of data-centre cards."""
    capability = _capability(device)
    cudnn = capability is not None and not torch.version.hip and capability[0] in (9, 10)
    order = dense.CUDNN_FIRST if cudnn else dense.FLASH_FIRST
    if device.type != "cpu" and failure(None, SelfTest(checks.fused_attention, device, (dtype, order))):
        return "unfused", dense.unfused_attention
    return "cuDNN" if cudnn else "torch", functools.partial(dense.fused_attention, order)


def exact_attention(platform: Platform) -> Attention:
    reason = platform.why_no_hopper_attention("exact")
    if reason is None:
        from ..kernels.hopper.flash import exact_flash

        return Attention("exact (Hopper kernel)", exact_flash, costs.HOPPER_EXACT)
    kind, attend = _torch_attention(platform.device, platform.dtype)
    why = {"torch": "", "cuDNN": f", as {reason}", "unfused": ", as torch has no fused kernel for this card"}[kind]
    memory = costs.UNFUSED_EXACT if kind == "unfused" else costs.TORCH_EXACT
    return Attention(f"exact ({kind}{why})", dense.on_one_sequence(attend), memory)


def int8_attention(platform: Platform) -> Attention:
    reason = platform.why_no_hopper_attention("int8")
    if reason is None:
        from ..kernels.hopper.flash import int8_flash

        return Attention("int8 (Hopper kernel)", int8_flash, costs.HOPPER_INT8)
    if not platform.has_kitchen_int8_attention:
        raise UnsupportedError(
            f"attention=int8 cannot run on {platform.device}: it needs comfy-kitchen's GPU kernels and an RTX 20, "
            "RDNA3 or newer card. Use attention=auto."
        )
    run = dense.on_one_sequence(dense.kitchen_int8_attention)
    return Attention(f"int8 (comfy-kitchen, as {reason})", run, costs.KITCHEN_INT8)


def sparse_attention(sparse: Sparse, platform: Platform, layout: Layout) -> Attention | None:
    """None where it would skip nothing, or the sequence is too short to gain."""
    tokens, protected = layout.tokens, layout.protected
    if tokens < sparse.min_tokens:
        return None
    if sparse.method == "vsa":
        return vsa_attention(sparse.density, platform, layout, gated=True)
    pattern_on = functools.cache(functools.partial(make_pattern, sparse, tokens, protected))
    pattern = pattern_on(platform.device)
    if pattern.kept == len(pattern.forced):
        return None
    where = _sparse_kernel(platform, "sparse")
    name = f"{sparse.method} at {sparse.density:.0%} ({where})"
    memory = costs.block_sparse_costs(where == "Hopper kernel", tokens, pattern.kept / len(pattern.forced))
    if where.startswith("comfy-kitchen"):
        kitchen_on = functools.cache(
            functools.partial(KitchenSparse, sparse, tokens, protected, platform.sol_attn_dtype)
        )
        return Attention(name, lambda q, k, v: kitchen_on(q.device)(q, k, v), memory)
    kernel: Callable[..., Tensor] = sparse_attention_torch
    if where == "Hopper kernel":
        from ..kernels.hopper.flash import int8_flash as kernel
    return Attention(name, lambda q, k, v: kernel(q, k, v, pattern_on(q.device)), memory)


def vsa_attention(density: float, platform: Platform, layout: Layout, gated: bool) -> Attention:
    if not layout.ends_with_its_grid:
        raise UnsupportedError("VSA needs a sequence that ends with the video's whole grid, and this one does not.")
    where, (prefix, cubes) = _sparse_kernel(platform, "vsa"), layout.tiles
    cubes_on = functools.cache(functools.partial(vsa.make_cubes, layout, density))
    kernel: Callable[..., Tensor] = vsa_torch
    if where == "Hopper kernel":
        from ..kernels.hopper.flash import vsa_flash as kernel
    elif where != "torch":
        triton = platform.why_no_triton_cubes() is None
        kernel = functools.partial(vsa.kitchen_vsa, dtype=platform.sol_attn_dtype, triton=triton)
    attended = min(1.0, (prefix + vsa.kept_cubes(cubes, density)) / (prefix + cubes))
    memory = costs.vsa_costs(where == "Hopper kernel", layout.tokens, prefix + cubes, attended, gated)
    return Attention(
        f"vsa at {density:.0%} ({where})", lambda *heads: kernel(cubes_on(heads[0].device), *heads), memory
    )


def host_sparse_attention(sparse: HostSparse, platform: Platform, layout: Layout, gated: bool) -> Attention | None:
    """Like the host's node, this stays dense on a card that has no kernel for it."""
    on_hopper = sparse.method == "vsa" and platform.why_no_hopper_attention("vsa") is None
    if layout.tokens < sparse.min_tokens or not (on_hopper or platform.has_kitchen_sol_attn or not platform.capability):
        return None
    if sparse.method == "vsa":
        return vsa_attention(sparse.density, platform, layout, gated)
    amount = f"at {sparse.density:.0%}" if sparse.density else f"with tau {sparse.tau:g}"
    memory = costs.block_sparse_costs(False, layout.tokens, sparse.density or THRESHOLD_DENSITY)
    run = functools.partial(sparse.attend, platform.sol_attn_dtype)
    return Attention(f"{sparse.method} {amount} (comfy-kitchen)", run, memory)


def _sparse_kernel(platform: Platform, kind: str) -> str:
    if platform.device.type == "cpu":
        return "torch"
    reason = platform.why_no_hopper_attention(kind)
    if reason and not platform.has_kitchen_sol_attn:
        raise UnsupportedError(
            f"Sparse attention cannot run on {platform.device} with this comfy-kitchen. It needs comfy-kitchen 0.2.33 "
            "or newer (0.2.44 on RTX 20) with its GPU kernels enabled, which takes a CUDA 13 or ROCm build of torch."
        )
    return f"comfy-kitchen, as {reason}" if reason else "Hopper kernel"


class Backends:
    """The backend of each of a model's sublayers, by its weights."""

    def __init__(self, settings: Settings, device: torch.device, residual_dtype: torch.dtype, widths: Widths) -> None:
        self.residual_dtype, self.widths = residual_dtype, widths
        dtype = torch.float16 if settings.precision == "fp16" else residual_dtype
        usual_heads = (widths.head_dim, widths.rotary) == (Widths.head_dim, Widths.rotary)
        self.platform = Platform(device, dtype, settings.kernels, usual_heads)
        self._chosen: dict[Any, Backend] = {}

    def of(self, layers: AttentionLayers | MlpLayers, input_dtype: torch.dtype) -> Backend:
        if (backend := self._chosen.get(key := (layers.all, input_dtype))) is None:
            backend = self._chosen[key] = self._choose(*key)
        return backend

    def _choose(self, layers: Sequence[Layer], input_dtype: torch.dtype) -> Backend:
        platform = self.platform
        if self.is_hopper(layers):
            return platform.hopper_backend(layers)
        return platform.library_backend(platform.dtype, layers, protected=input_dtype != platform.dtype)

    def costs(self, layers: AttentionLayers | MlpLayers) -> Costs:
        platform, protected = self.platform, self.platform.dtype != self.residual_dtype
        sizes = self.widths, platform.dtype.itemsize, self.residual_dtype.itemsize, layers.rank
        if self.is_hopper(layers.all):
            return HopperCosts(*sizes)
        library = LibraryCosts(
            *sizes,
            product=max(map(self._product, layers.all)),
            triton_glue=platform.why_no_triton() is None,
            compiled_kitchen=platform.has_compiled_kitchen,
            # The host's layer costs memory by what it returns, and a sublayer's last returns little.
            opaque=any(layer.access is Access.OPAQUE for layer in layers.all[:-1]),
        )
        if isinstance(layers, MlpLayers):
            contract = layers.contract
            folds = layers.gate_first and contract.int8 and not contract.rank and not protected
            return dataclasses.replace(library, folds_swiglu=folds)
        unlike = layers.gate and {layer.access for layer in layers.projections} != {Access.CONVROT}
        joins = bool(unlike and any(layer.quantized for layer in layers.projections))
        return dataclasses.replace(
            library, can_compact=layers.out.convrot, opaque_output=layers.out.access is Access.OPAQUE, joins_parts=joins
        )

    def describe(self, layers: Sequence[Layer]) -> str:
        if self.is_hopper(layers):
            return "Hopper INT8 kernels"
        text, platform = "library kernels", self.platform
        if all(layer.access is Access.CONVROT for layer in layers):
            text += f" (as {self._why_no_hopper(layers)})"
        if platform.dtype != self.residual_dtype:
            text += " in protected fp16"
        if Product.TRITON in map(self._product, layers):
            text += ", with comfy-kitchen's Triton backend for INT8"
        if opaque := sum(layer.access is Access.OPAQUE for layer in layers):
            text += f", {opaque} layers through the host's own code"
        no_triton = platform.why_no_triton()
        return text + (f", without Triton (as {no_triton})" if no_triton else ", with Triton between them")

    def advice(self, layers: Sequence[Layer]) -> str | None:
        slow = self.platform.is_nvidia and not self.platform.has_compiled_kitchen and not self.is_hopper(layers)
        return NO_COMPILED_KITCHEN if slow and any(layer.quantized for layer in layers) else None

    def _product(self, layer: Layer) -> Product:
        if not layer.quantized:
            return Product.FLOAT
        if layer.int8:
            return self.platform.int8_product()
        return Product.COMPILED if self.platform.has_compiled_kitchen else Product.EAGER

    def is_hopper(self, layers: Sequence[Layer]) -> bool:
        return all(layer.access is Access.CONVROT for layer in layers) and not self._why_no_hopper(layers)

    def _why_no_hopper(self, layers: Iterable[Layer]) -> str | None:
        kinds = {layer.rank > 0 for layer in layers}
        return next(filter(None, map(self.platform.why_no_hopper_matmul, kinds)), None)
