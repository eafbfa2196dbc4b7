"""From the `devices` setting to the cards of this process that can take a shard."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

import torch

from ..errors import UnsupportedError
from ..plan import Room
from ..units import MIB
from .costs import Capacity
from .probe import is_direct, link_between, measure

# One thread queues the work of all cards, and falls behind with more.
MOST_AUTOMATIC = 4

# Left to a card's display and to libraries that allocate outside torch.
RESERVE = 512 * MIB

WhyNot = Callable[[torch.device], str | None]


def visible() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _candidates(devices: str, main: torch.device) -> tuple[list[torch.device], int]:
    """The other cards to consider, and how many cards are wanted in all."""
    listed = devices != "auto" and not devices.isdigit()
    others = [torch.device(name) for name in devices.split(",")] if listed else visible()
    if main in others:
        others.remove(main)
    return others, 1 + len(others) if listed else MOST_AUTOMATIC if devices == "auto" else int(devices)


def usable(devices: str, main: torch.device, why_not: WhyNot) -> tuple[list[torch.device], list[str]]:
    """The model's card and the fastest others, and what is wrong with any that cannot be used."""
    (others, count), cards, faults = _candidates(devices, main), [main], []
    for device in others:
        if fault := _fault(device, cards, why_not):
            faults.append(f"{device} {fault}")
        else:
            cards.append(device)
    return [main, *sorted(cards[1:], key=lambda device: -measure(device)[0])][:count], faults


def select(devices: str, main: torch.device, why_not: WhyNot = lambda _: None) -> tuple[list[torch.device], list[str]]:
    """Likewise, but an explicit choice that cannot be met is an error."""
    if devices == "distributed":
        raise UnsupportedError(
            "devices=distributed is for diffusers' transformer under torchrun. Use auto or a number."
        )
    (cards, faults), count = usable(devices, main, why_not), _candidates(devices, main)[1]
    if devices != "auto" and len(cards) < count:
        found = [f"{main} has the model", *(f"{device} is usable" for device in cards[1:]), *faults]
        raise UnsupportedError(
            f"devices={devices} needs {count} cards, but only {len(cards)} can be used: {'; '.join(found)}. "
            f"This process sees {len(visible())} GPU(s). CUDA_VISIBLE_DEVICES and ComfyUI's --cuda-device can hide "
            "others, and on Windows ComfyUI may need --cuda-device all."
        )
    return cards, faults


def require(devices: str, main: torch.device) -> None:
    """Fail now, before anything is encoded or sampled."""
    if devices not in ("disabled", "auto"):
        select(devices, main)


def _fault(device: torch.device, cards: Sequence[torch.device], why_not: WhyNot) -> str | None:
    if device.type == "cuda" and device not in visible():
        return "does not exist"
    if cards[0].type not in ("cuda", device.type):
        return f"cannot help a model on {cards[0]}"
    try:
        for card in cards:
            is_direct(card, device)
            is_direct(device, card)
        link_between(cards[0], device)
        measure(device)
        return why_not(device)
    except RuntimeError as error:  # a card may be full, locked by another process, or too old for this torch
        return "failed: " + str(error).partition("\n")[0].partition(". ")[0]


def free_bytes(device: torch.device, reserve: int = RESERVE) -> int:
    if device.type != "cuda":
        return sys.maxsize
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached - reserve


def capacities(cards: Sequence[torch.device], room: Room, portable_weights: bool) -> list[Capacity]:
    """`room` is the model's card's. Unless the weights are `portable_weights`, only cards of its kind can run them."""
    links = [link_between(cards[0], device) for device in cards[1:]]
    return [Capacity(str(cards[0]), *measure(cards[0]), max(links, default=1.0), room, has_model=True)] + [
        Capacity(
            str(device),
            *measure(device),
            link,
            Room(free_bytes(device)),
            takes_tokens=portable_weights or _kind(device) == _kind(cards[0]),
        )
        for device, link in zip(cards[1:], links, strict=True)
    ]


def _kind(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None
