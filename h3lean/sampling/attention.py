"""Which attention kernel each block gets at each step."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..backends import select
from ..backends.interface import Attention
from ..backends.sparse import HostSparse
from ..errors import UnsupportedError
from ..geometry import Layout
from ..settings import Settings, Sparse
from .moment import Moment


def is_sparse_step(sparse: Sparse | HostSparse, moment: Moment) -> bool:
    """With `middle`, about the first and last sixth of a run stay dense: 1/2/1 of 4 steps, 4/12/4 of 20."""
    if isinstance(sparse, HostSparse):
        return sparse.sigmas[0] <= moment.sigma <= sparse.sigmas[1]
    if sparse.steps == "all":
        return True
    if not moment.steps:
        raise UnsupportedError(
            "Sparse attention with steps=middle needs the sampler's sigmas, and got none. Use steps=all."
        )
    return moment.steps_from_an_end > (moment.steps - 1) / 6


def clash(patch: str) -> UnsupportedError:
    return UnsupportedError(f"h3lean's sparse attention and {patch} both replace the attention. Remove one.")


class AttentionChoice:
    """`users` is the dense backend chosen in the host for a layer, if any. `attention=auto` keeps it."""

    def __init__(
        self, settings: Settings, platform: select.Platform, layout: Layout, hosts: HostSparse | None, gated: bool
    ) -> None:
        self._settings, self._platform, self._wanted = settings, platform, settings.sparse or hosts
        self._own = (select.int8_attention if settings.attention == "int8" else select.exact_attention)(platform)
        self._dense_blocks = hosts.dense_blocks if hosts else frozenset()
        self._stand_ins: dict[Attention, Attention] = {}
        self.sparse: Attention | None = None
        self.notes: list[str] = []
        if self._wanted and (mismatch := _gate_mismatch(self._wanted.method, gated)):
            if settings.sparse:
                raise UnsupportedError(mismatch)
            self.notes.append(mismatch)  # the host's node runs all the same
        if settings.sparse:
            self.sparse = select.sparse_attention(settings.sparse, platform, layout)
        elif hosts:
            self.sparse = select.host_sparse_attention(hosts, platform, layout, gated)
        if self._wanted and not self.sparse:
            other = "this card has no sparse kernel" if hosts else "the density skips nothing"
            short = layout.tokens < self._wanted.min_tokens
            self.notes.append(
                "attention stays dense: " + (f"{layout.tokens:,} tokens are below min_tokens" if short else other)
            )

    def sparse_at(self, moment: Moment, block: int | None, has_gate: bool) -> Attention | None:
        """A ControlNet's blocks have no gate, and stay dense under VSA."""
        if not (self.sparse and self._wanted) or block in self._dense_blocks:
            return None
        return self.sparse if is_sparse_step(self._wanted, moment) and has_gate >= self.sparse.costs.gated else None

    def dense(self, users: Attention | None) -> Attention:
        if users is None or self._settings.attention != "auto":
            return self._own
        if not users.is_kitchen_int8:
            return users
        if users not in self._stand_ins:
            ours = select.int8_attention(self._platform)
            self._stand_ins[users] = replace(ours, name=f"{ours.name} for the INT8 backend {users.name}")
        return self._stand_ins[users]

    def all(self, users: Iterable[Attention | None], always_sparse: bool) -> list[Attention]:
        """Every kernel that the run may use, so that one plan serves all its steps."""
        if self.sparse and always_sparse and isinstance(self._wanted, Sparse) and self._wanted.steps == "all":
            return [self.sparse]
        return [*map(self.dense, users), *filter(None, [self.sparse])]


def _gate_mismatch(method: str, gated: bool) -> str | None:
    if gated and method != "vsa":
        return f"This checkpoint was trained for VSA, and {method} would ignore its gate. Set the method to vsa."
    if method == "vsa" and not gated:
        return (
            "vsa needs a checkpoint with to_gate_compress layers, such as FastH3's, and this model has none. Use sol. "
            "If it is FastH3, update ComfyUI: 0.33 does not load those layers."
        )
    return None
