"""What each backend's operations and attention kernels allocate, and roughly how long they take. No torch.

Sizes are in bytes. `tests/test_costs.py` holds the real schedule's allocations to them.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass

from ..geometry import DENSE_QUERY_TILE, KEY_BLOCK, TILE, Widths, padded_rank
from ..units import MIB

# The scores that attention holds at a time where torch has no fused kernel.
SCORE_BYTES = 64 * MIB

# comfy-kitchen's eager product scales its result in float32 pieces of this size.
EAGER_PIECE_BYTES = 256 * MIB


@dataclass(frozen=True)
class AttentionCosts:
    scratch: float = 3.0  # what a call allocates, result included, in sizes of Q; the default covers Sage
    fixed_bytes: int = 0
    query_tile: int = TILE  # queries that one SM takes at a time
    density: float = 1.0  # the share of keys that a query attends
    gated: bool = False  # it takes a fourth projection, as large as Q
    call_nanoseconds: float = 0  # what Python takes to launch a head group's kernels, where those are many

    @property
    def parts(self) -> int:
        return 3 + self.gated


HOPPER_EXACT = AttentionCosts(1.0, query_tile=DENSE_QUERY_TILE)
HOPPER_INT8 = AttentionCosts(2.05, query_tile=DENSE_QUERY_TILE)
TORCH_EXACT = AttentionCosts(1.05)
UNFUSED_EXACT = AttentionCosts(3.0, fixed_bytes=3 * SCORE_BYTES)
KITCHEN_INT8 = AttentionCosts(2.55)


def block_sparse_costs(hopper: bool, tokens: int, density: float) -> AttentionCosts:
    tables = tokens / 2**19 * (1 + 2 * density)  # routing grows with the square of the length
    return AttentionCosts(2.2 + tables if hopper else 3.0 + 2 * tables, density=density, call_nanoseconds=1.5e6)


def vsa_costs(hopper: bool, tokens: int, tiles: int, density: float, gated: bool = True) -> AttentionCosts:
    """Q, K and V are copied into whole tiles. On Hopper, two of the copies go once they are rounded."""
    tables = tiles / 2**12 * (1 + 2 * density)
    scratch = (3.2 if hopper else 6.3) + tables
    return AttentionCosts(scratch * tiles * KEY_BLOCK / tokens, density=density, gated=gated, call_nanoseconds=2.5e6)


@dataclass(frozen=True)
class Costs:
    """Of one sublayer's operations. Each method gives a peak beyond the operands."""

    widths: Widths
    itemsize: int = 2  # of the products' operands
    residual_itemsize: int = 2
    rank: int = 0  # the largest of its products' unmerged LoRAs

    @property
    def compact_forms(self) -> tuple[bool, ...]:
        """Whether the attention output is held as rotated INT8: the choices that the planner has."""
        raise NotImplementedError

    @property
    def may_keep_input(self) -> bool:
        return True

    @property
    def adapter_bytes(self) -> int:
        """With the copies that scaling, slicing and rounding them make."""
        return 3 * padded_rank(self.rank) * (self.widths.hidden + self.widths.ffn) * self.itemsize

    def lasting(self, tokens: int) -> int:
        """From the first block to the end of the forward."""
        return 0

    def prepared(self, rows: int) -> int:
        """The normed input."""
        raise NotImplementedError

    def preparing(self, rows: int) -> int:
        """Beyond that."""
        return 0

    def sliced_weights(self, columns: int) -> int:
        raise NotImplementedError

    def projecting(self, rows: int, columns: int, has_place: bool) -> int:
        """Onto heads, beyond the result's final place."""
        raise NotImplementedError

    def compacting(self, values: int) -> int:
        return 0

    def finishing(self, rows: int, compact: bool) -> int:
        """The output projection."""
        raise NotImplementedError

    def mlp(self, rows: int) -> int:
        raise NotImplementedError

    def nanoseconds(self, groups: int, keep_input: bool, compact: bool) -> float:
        """What the cuts add to a token's time on an H100."""
        raise NotImplementedError

    def _low_rank(self, rows: int) -> int:
        return rows * padded_rank(self.rank) * self.itemsize


@dataclass(frozen=True)
class HopperCosts(Costs):
    @property
    def compact_forms(self) -> tuple[bool, ...]:
        return (True,)

    def lasting(self, tokens: int) -> int:
        return tokens * self.widths.rotary * self.residual_itemsize  # RoPE's cosines and sines

    def prepared(self, rows: int) -> int:
        return rows * (self.widths.hidden + 4)

    def sliced_weights(self, columns: int) -> int:
        return columns * (self.widths.hidden + 4)

    def projecting(self, rows: int, columns: int, has_place: bool) -> int:
        return rows * self.widths.rotary * 4 + self._low_rank(rows)

    def finishing(self, rows: int, compact: bool) -> int:
        return self._low_rank(rows)

    def mlp(self, rows: int) -> int:
        return self.prepared(rows) + rows * (self.widths.ffn * (self.itemsize + 1) + 4) + self._low_rank(rows)

    def nanoseconds(self, groups: int, keep_input: bool, compact: bool) -> float:
        return groups * (1 + self.rank // 64) + (1 if keep_input else groups) * 7


class Product(enum.IntEnum):
    """Whose kernel multiplies, from the leanest to the hungriest."""

    FLOAT = 0
    COMPILED = 1  # comfy-kitchen's CUDA or HIP backend
    TRITON = 2  # its Triton backend
    EAGER = 3  # its fallback in torch


@dataclass(frozen=True)
class LibraryCosts(Costs):
    product: Product = Product.COMPILED
    triton_glue: bool = True
    compiled_kitchen: bool = True
    can_compact: bool = False  # out_proj rounds its input to rotated INT8 anyway
    folds_swiglu: bool = False  # the INT8 product takes the expansion as it is
    opaque: bool = False  # the host's own layer, which computes all of its outputs on every call
    opaque_output: bool = False
    joins_parts: bool = False  # the weights of Q, K, V and the gate cannot be stacked

    @property
    def compact_forms(self) -> tuple[bool, ...]:
        return (False, True) if self.can_compact else (False,)

    @property
    def may_keep_input(self) -> bool:
        return not self.opaque

    def prepared(self, rows: int) -> int:
        return rows * self.widths.hidden * self.itemsize

    def preparing(self, rows: int) -> int:
        # torch gathers a gain and a shift for each token under a soft mask.
        return 0 if self.triton_glue else rows * self.widths.hidden * (3 * self.residual_itemsize - self.itemsize)

    def sliced_weights(self, columns: int) -> int:
        itemsize = 1 if self.can_compact and not self.joins_parts else self.itemsize
        return 0 if self.opaque else columns * (self.widths.hidden * itemsize + 4)

    def projecting(self, rows: int, columns: int, has_place: bool) -> int:
        result = rows * columns * self.itemsize
        product = self._product(rows, self.widths.hidden, max(columns, 3 * self.widths.inner * self.opaque))
        copies = result + rows * columns * self.residual_itemsize + rows * self.widths.rotary * 16
        in_place = self.triton_glue or (self.compiled_kitchen and self.itemsize == 2)  # Kitchen's takes no float32
        rotating = 0 if in_place else copies
        return max(product + result * self.joins_parts, result + rotating) - (0 if has_place else result)

    def compacting(self, values: int) -> int:
        return values * (1 if self.compiled_kitchen else 1 + 2 * self.itemsize) + values // 16

    def finishing(self, rows: int, compact: bool) -> int:
        hidden, inner, size = self.widths.hidden, self.widths.inner, self.itemsize
        if not compact:
            return max(self._product(rows, inner, hidden), self._adding(rows))
        # Half of the heads at a time, each half with a copy of its weights. A host's own layer takes them all.
        width = inner if self.opaque_output else inner // 2
        expanding = rows * width * (1 + size + (0 if self.compiled_kitchen else 8))
        multiplying = rows * width * size + self._product(rows, width, hidden)
        return inner * hidden + rows * hidden * size + max(expanding, multiplying, self._adding(rows))

    def mlp(self, rows: int) -> int:
        hidden, ffn, size = self.widths.hidden, self.widths.ffn, self.itemsize
        expansion, activated = rows * 2 * ffn * size, rows * ffn * size
        contracting = max(self._product(rows, ffn, hidden), self._adding(rows))
        if not self.folds_swiglu:
            widened = rows * ffn * 4 if self.residual_itemsize > size and not self.triton_glue else 0
            rest = activated + max(expansion + widened, contracting)
        else:
            rest = expansion + contracting + (0 if self.product is Product.COMPILED else activated)
        return self.prepared(rows) + max(self.preparing(rows), self._product(rows, hidden, 2 * ffn), rest)

    def nanoseconds(self, groups: int, keep_input: bool, compact: bool) -> float:
        rereading = groups * ((300 if self.opaque else 12) + self.rank // 64)
        copying = (0 if keep_input else 30) + (10 if groups > 1 else 0) + (20 if compact else 0)
        return rereading + (1 if keep_input else groups) * 8 + copying

    def _adding(self, rows: int) -> int:
        """An update, and in torch its gates and a widened copy."""
        return rows * self.widths.hidden * (self.itemsize + (0 if self.triton_glue else 2 * self.residual_itemsize))

    def _product(self, rows: int, inputs: int, outputs: int) -> int:
        """Result included. A host's own layer may add an adapter's result to it."""
        size, rounded, result = self.itemsize, rows * (inputs + 4), rows * outputs * self.itemsize
        scratch = {
            Product.FLOAT: 0,
            Product.COMPILED: rounded,
            Product.TRITON: rounded + rows * inputs * size,
            Product.EAGER: rounded
            + rows * (2 * inputs * size + outputs * (4 + size))
            + 2 * inputs * outputs
            + 3 * min(EAGER_PIECE_BYTES, 4 * rows * outputs),
        }[self.product]
        return result + max(scratch, 2 * result * self.opaque) + self._low_rank(rows)
