"""What the Gluon kernels share: layouts, tensor descriptors and a ring of shared-memory stages.

Importing this needs Triton 3.6 or newer.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .. import language

DTYPES = {torch.int8: gl.int8, torch.bfloat16: gl.bfloat16, torch.float16: gl.float16}

# Register layouts of a warpgroup's 64 x 128 result, from a product of floats or of integers.
FLOATS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
INTEGERS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))

# Renamed after Triton 3.6.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store_tile = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


def jit(function: Callable[..., Any]) -> Any:
    return language.jit(function, gluon)


@functools.cache
def _shared_layout(block: tuple[int, ...], dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for(list(block), DTYPES[dtype])


def tiles(tensor: torch.Tensor, *block: int) -> Any:
    """A descriptor for the copy engine, which reads zeros and drops writes past the tensor's edge."""
    return TensorDescriptor.from_tensor(tensor, list(block), _shared_layout(block, tensor.dtype))


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    ring = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.index(stage), ARRIVALS)
    return ring


@jit
def wait_filled(filled: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    stages: gl.constexpr = filled.shape[0]
    mbarrier.wait(filled.index(step % stages), step // stages & 1)


@jit
def wait_emptied(emptied: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    stages: gl.constexpr = emptied.shape[0]
    mbarrier.wait(emptied.index(step % stages), (step // stages & 1) ^ 1)


@jit
def release(emptied: gl.shared_memory_descriptor, step: gl.tensor, alone: gl.tensor = None) -> None:
    """A warpgroup that read a stage `alone` arrives for the other one too."""
    sync_warps()  # one thread arrives for all four warps
    mbarrier.arrive(emptied.index(step % emptied.shape[0]))
    if alone is not None:
        mbarrier.arrive(emptied.index(step % emptied.shape[0]), pred=alone)


@jit
def store_through(staging: gl.shared_memory_descriptor, out: gl.tensor, at: gl.tuple, values: gl.tensor) -> None:
    """Send a warpgroup's tile to global memory without waiting for it to arrive."""
    tma.store_wait(0)
    sync_warps()
    staging.store(values.to(out.dtype))
    fence_async_shared()
    sync_warps()
    store_tile(out, at, staging)
