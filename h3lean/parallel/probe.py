"""Measuring cards and the links between them, once a process."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Iterable, Sequence

import torch

from ..errors import UnsupportedError
from ..units import MIB
from .local import LocalTransport
from .transport import Transport, deliver

logger = logging.getLogger("h3lean")

H100_OPERATIONS = 700_000  # a nanosecond, in such a product
SAMPLE_BYTES = 40 * MIB


def _nanoseconds(work: Callable[[], object], devices: Iterable[torch.device]) -> int:
    """The best of a few tries, as the first ones wake the card."""
    times, cards = [], [device for device in devices if device.type == "cuda"]
    for _ in range(5):
        start = time.perf_counter_ns()
        work()
        for card in cards:
            torch.cuda.synchronize(card)
        times.append(time.perf_counter_ns() - start)
    return min(times)


@functools.cache
def measure(device: torch.device) -> tuple[float, int]:
    """The card's speed, as a share of an H100's, and its SM count."""
    on_gpu = device.type == "cuda"
    size, dtype = (4096, torch.float16) if on_gpu else (128, torch.float32)
    x = torch.randn(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
    speed = 16 * 2 * size**3 / _nanoseconds(lambda: [torch.mm(x, x).shape for _ in range(16)], [device])
    return speed / H100_OPERATIONS, torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1


def _copy(transport: Transport, pairs: Sequence[tuple[int, int]], tensors: dict[int, torch.Tensor]) -> None:
    """From the first row of each source's tensor to the second of its target's."""
    for source, target in pairs:
        if source in tensors:
            transport.send(source, target, [tensors[source][0]])
        if target in tensors:
            transport.receive(target, source, [tensors[target][1]])
    deliver(transport)
    transport.drain()


def link_speed(transport: Transport, pairs: Sequence[tuple[int, int]]) -> float:
    """Bytes a nanosecond, while each of `pairs` of shards copies."""
    devices = transport.devices
    tensors = {shard: torch.empty(2, SAMPLE_BYTES, dtype=torch.uint8, device=devices[shard]) for shard in devices}
    return SAMPLE_BYTES / _nanoseconds(lambda: _copy(transport, pairs, tensors), devices.values())


def _delivers(source: torch.device, target: torch.device, direct: bool) -> bool:
    sample = torch.randint(256, (SAMPLE_BYTES,), dtype=torch.uint8, device="cpu", generator=torch.Generator())
    tensors = {0: sample[None].to(source), 1: sample.new_zeros(2, SAMPLE_BYTES).to(target)}
    _copy(LocalTransport([source, target], lambda *_: direct), [(0, 1)], tensors)
    return torch.equal(tensors[1][1].cpu(), sample)


@functools.cache
def is_direct(source: torch.device, target: torch.device) -> bool:
    """Whether copies can skip the host. Some boards claim peer access and then drop the bytes."""
    if source == target or (source.type == target.type and torch.cuda.can_device_access_peer(source, target)):
        if _delivers(source, target, direct=True):
            return True
        logger.warning("h3lean: peer copies from %s to %s arrive damaged, so they go through the host", source, target)
    if not _delivers(source, target, direct=False):
        raise UnsupportedError(f"copies from {source} to {target} arrive damaged")
    return False


@functools.cache
def link_between(first: torch.device, second: torch.device) -> float:
    transport = LocalTransport([first, second], is_direct)
    return min(link_speed(transport, [pair]) for pair in ((0, 1), (1, 0)))
