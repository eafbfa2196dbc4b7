"""What other nodes have done to the model for this prompt, and what that costs."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management
from comfy.ldm.minimax import model as h3

from ....errors import UnsupportedError
from ....geometry import Widths
from ....plan import Guest
from ....sampling.report import count
from ....weights.formats import is_int8
from ...modules import has_own_forward, is_patched, uncompiled
from ..attention import OVERRIDE, hosts_backend
from ..environment import is_core, pack_of

# What step caches call themselves, in their packs' names and the keys of their options and wrappers.
CACHE_NAMES = re.compile(r"(?:easy|lazy|tea|mag|fb|dp|block|step)[-_ ]?cache|spectrum", re.IGNORECASE)


def network_of(patcher: Any) -> Any:
    return uncompiled(patcher.model.diffusion_model)


def blocks_of(network: Any) -> list[Any]:
    return [uncompiled(block) for block in network.blocks]


def keeps_host_block(block: Any) -> bool:
    """Whether a patch needs the block's own forward. Its attention and MLP can still be lean."""
    return (
        has_own_forward(block)
        or type(block).forward is not h3.DiTBlock.forward
        or any(map(is_patched, (block.norm1, block.norm2, block.mlp)))
        or type(block.mlp) is not h3.MLP
    )


def has_foreign_attention(block: Any) -> bool:
    return is_patched(block.attn) or type(block.attn) is not h3.Attention


def block_patches(options: dict[str, Any]) -> dict[Any, Any]:
    return options.get("patches_replace", {}).get("dit", {})


def guest_blocks(patcher: Any) -> list[Any]:
    """H3 blocks that patches bring along, such as a ControlNet's."""
    models = {id(guest.model): guest.model for guest in patcher.model_patches_models()}
    return [module for guest in models.values() for module in guest.modules() if isinstance(module, h3.DiTBlock)]


def guests(patcher: Any, widths: Widths, itemsize: int) -> tuple[Guest, ...]:
    """Other packs' code is taken to need what the host's would."""
    blocks, row, found = blocks_of(network_of(patcher)), widths.hidden * itemsize, []
    if block := next(filter(has_foreign_attention, blocks), None):
        found.append(Guest.of_attention(f"the attention patch of {_author(block.attn.forward)}", widths, itemsize))
    if block := next(filter(keeps_host_block, blocks), None):
        patched = next(filter(has_own_forward, (block.mlp, block.norm1, block.norm2)), block)
        found.append(Guest(f"the block patch of {_author(patched.forward)}", held=3 * row))
    if guest_blocks(patcher):
        found.append(Guest("the ControlNet", held=4 * row))
    return tuple(found)


@contextmanager
def as_for_this_prompt(patcher: Any) -> Iterator[None]:
    """Clones share one model, which keeps the patches of the last to run until the next one loads."""
    for other in comfy.model_management.loaded_models():
        if other is not None and other.model is patcher.model:
            other.eject_model()
    patcher.unpatch_model(unpatch_weights=False)
    try:
        patcher.patch_model(load_weights=False)
        yield
    finally:
        patcher.eject_model()  # nobody else would, if the job is refused


def refuse_other_caches(options: dict[str, Any]) -> None:
    wrappers = [
        (key, each) for kind in options.get("wrappers", {}).values() for key, all in kind.items() for each in all
    ]
    code = [*(each for _, each in wrappers), *block_patches(options).values()]
    names = [*options, *(str(key) for key, _ in wrappers), *map(_author, code)]
    if other := next(filter(CACHE_NAMES.search, names), None):
        raise UnsupportedError(
            f"H3 Lean Step Cache and {other} both skip steps, and would mislead each other. Remove one."
        )


def drops_bypass_on_fc2(block: Any) -> bool:
    """ComfyUI 0.33 multiplies by an INT8 fc2 without calling the layer."""
    fc2 = block.mlp.fc2
    return has_own_forward(fc2) and is_int8(fc2.weight) and not getattr(fc2, "comfy_force_forward", False)


def described(patcher: Any, options: dict[str, Any], override_ran: bool, foreign_ran: bool) -> Iterator[str]:
    if (override := options.get(OVERRIDE)) and not hosts_backend(override):
        idle = "only the other patch may have called" if foreign_ran else "never ran"
        yield f"{_author(override)} sets an attention kernel, which {'replaces ours' if override_ran else idle}"
    found = collections.defaultdict(list)
    for slot, patch in block_patches(options).items():
        found[f"{_author(patch)} wraps"].append(slot)
    for block in blocks_of(network_of(patcher)):
        parts = {"forward": (block, h3.DiTBlock), "attention": (block.attn, h3.Attention), "MLP": (block.mlp, h3.MLP)}
        for name, (module, stock) in parts.items():
            if has_own_forward(module) or type(module).forward is not stock.forward:
                found[f"{_author(module.forward)} replaces the {name} of"].append(block)
    yield from (f"{action} {count(blocks, 'block')}" for action, blocks in found.items())


def _author(function: Any) -> str:
    code = getattr(function, "func", function)
    if pack := pack_of(code):
        return pack.name
    return "ComfyUI's own node" if is_core(code) else "another node"
