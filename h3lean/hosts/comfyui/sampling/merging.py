"""LoRAs merged into INT8 weights as dynamic VRAM brings them onto the card, by our kernel in place of the host's.

The host makes floats of each weight for that, on every step if it streams, and pins the LoRA anew for every prompt.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import comfy.model_management as management
import comfy.ops
import torch
from torch import Tensor

from ....backends.select import Platform
from ....kernels.operands import Quantized
from ....kernels.portable.merge import RANK_STEP, merge_
from ....weights.adapters import Adapter, Lora
from ....weights.formats import Access, access_to
from ....weights.parcels import Packer, Parcel
from ...modules import replaced
from ..layers import Casting, CastingOf
from ..loras import patched_loras
from .patches import blocks_of, network_of

HOSTS_MERGE = "weight_lowvram_function"
DTYPE = torch.bfloat16


class Merges:
    """Those of one run."""

    def __init__(self, patcher: Any, platform: Platform) -> None:
        self.device = platform.device
        self._loras = dict(_mergeable(patcher))
        if self._loras and platform.why_no_triton_merge():
            self._loras.clear()
        self._peaks: dict[Any, Tensor] = {}
        blocks = blocks_of(network_of(patcher)) if self._loras else []
        sublayers = (
            [each for each in part.modules() if each in self._loras] for one in blocks for part in one.children()
        )
        self._sublayers = list(filter(None, sublayers))
        self._parcel_of = {layer: index for index, each in enumerate(self._sublayers) for layer in each}
        self._parcels = [Parcel(list(self._factors(each))) for each in self._sublayers]
        self._packer = Packer(self._parcels, pinned=management.MAX_PINNED_MEMORY > 0)

    @property
    def block_bytes(self) -> int:
        """About what a block's LoRAs take on the card, with the copy that scaling one makes."""
        return 5 * max((each.size for each in self._parcels), default=0) // 2

    def casting(self, hosts: CastingOf) -> CastingOf:
        def casting(layer: Any, device: torch.device) -> Casting:
            cast = hosts(layer, device)
            return cast._replace(merges=False) if layer in self._loras else cast

        return casting

    @contextmanager
    def hidden_from_host(self, unit: Any) -> Iterator[list[Any]]:
        """Yields the layers that need `merge_` once they are prefetched."""
        modules = unit.modules() if self._loras else ()
        layers = [each for each in modules if each in self._loras and getattr(each, HOSTS_MERGE, None)]
        with ExitStack() as stack:
            for layer in layers:
                stack.enter_context(replaced(layer, HOSTS_MERGE, None))
            yield layers

    def merge_(self, layers: list[Any], stream: Any) -> None:
        """Where the host has put their weights. One that stays on the card is merged only once.

        The LoRAs follow the weights on their `stream`. On another, they would queue behind the next block's.
        """
        if not (layers := [each for each in layers if not each._prefetch["resident"]]):
            return
        work, indices = torch.cuda.current_stream(self.device), sorted({self._parcel_of[each] for each in layers})
        with torch.cuda.stream(stream):
            arriving = [self._packer.packed(index).to(self.device, non_blocking=True) for index in indices]
        work.wait_stream(stream)
        for index, packed in zip(indices, arriving, strict=True):
            packed.record_stream(work)
            factors = iter(self._parcels[index].unpacked(packed))
            for layer in self._sublayers[index]:
                loras = [replace(each, down=next(factors), up=next(factors)) for each in self._loras[layer]]
                if layer in layers:
                    self._merge_(layer, loras)

    def _factors(self, layers: list[Any]) -> Iterator[Tensor]:
        return (factor for layer in layers for lora in self._loras[layer] for factor in (lora.down, lora.up))

    def _merge_(self, layer: Any, loras: list[Lora]) -> None:
        adapter = Adapter.of(loras, layer.out_features, self.device, DTYPE, RANK_STEP)
        assert adapter
        cast = functools.partial(comfy.ops.CastBiasWeightContext, device=self.device, offloadable=True)
        try:
            with cast(layer, dtype=layer.weight.dtype) as (weight, _):
                values, scales = weight.layout_cls.get_plain_tensors(weight)
                operands = Quantized(values, scales.view(-1, 1)), adapter.down, adapter.up
                self._peaks[layer] = merge_(*operands, self._peaks.get(layer))
        except BaseException:
            layer._v_signature = None  # or the host would take the weight for merged
            raise


def _mergeable(patcher: Any) -> Iterator[tuple[Any, list[Lora]]]:
    if not patcher.patches:
        return
    in_blocks = {layer for block in blocks_of(network_of(patcher)) for layer in block.modules()}
    for name, layer in patcher.model.named_modules():
        key = f"{name}.weight"
        if layer not in in_blocks or key not in patcher.patches or key in patcher.weight_wrapper_patches:
            continue
        plain = type(layer).__module__ == "comfy.ops" and access_to(layer.weight) is Access.CONVROT
        if plain and layer.bias is None and (loras := patched_loras(layer, patcher.patches[key])):
            yield layer, loras
