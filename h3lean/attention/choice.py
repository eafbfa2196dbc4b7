"""From the settings to the attention kernels of one forward."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..errors import UnsupportedError
from ..kernels.support import Platform
from ..settings import Settings
from .exact import exact_attention
from .int8 import int8_attention
from .interface import Attention
from .sparse import Spans, is_sparse_step, sparse_attention


class AttentionChoice:
    """`users` is the backend chosen in the host for a layer, if any. `attention=auto` keeps it."""

    def __init__(self, settings: Settings, platform: Platform, tokens: int, protected: Spans) -> None:
        self.settings = settings
        self._own = int8_attention(platform) if settings.attention == "int8" else exact_attention(platform)
        self._sparse = settings.sparse and sparse_attention(settings.sparse, platform, tokens, protected)
        self._sparse_now = False

    def at_step(self, sigma: float, sigmas: Sequence[float] | None) -> None:
        self._sparse_now = bool(self._sparse and self.settings.sparse and is_sparse_step(self.settings.sparse, sigma, sigmas))

    def pick(self, users: Attention | None) -> Attention:
        return self._sparse if self._sparse and self._sparse_now else self._dense(users)

    def all(self, users: Iterable[Attention | None]) -> list[Attention]:
        """Every kernel that the run may use, so that one plan serves all its steps."""
        if self._sparse and self.settings.sparse and self.settings.sparse.steps == "all":
            return [self._sparse]
        return [self._dense(each) for each in users] + ([self._sparse] if self._sparse else [])

    def yield_to(self, patch: str) -> None:
        """A patch is about to compute attention by itself. That is fine, unless the user asked us for sparsity."""
        if self.settings.sparse:
            raise UnsupportedError(f"h3lean's sparse attention and {patch} both replace the attention. Remove one of them.")

    def _dense(self, users: Attention | None) -> Attention:
        return users if users and self.settings.attention == "auto" else self._own
