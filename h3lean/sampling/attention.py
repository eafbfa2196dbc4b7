"""From the settings to the attention kernels of one forward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ..backends.exact import exact_attention
from ..backends.int8 import int8_attention
from ..backends.interface import Attention
from ..backends.select import Platform
from ..backends.sparse import Spans, is_sparse_step, sparse_attention
from ..errors import UnsupportedError
from ..settings import Settings


class AttentionChoice:
    """`users` is the backend chosen in the host for a layer, if any. `attention=auto` keeps it."""

    def __init__(
        self, settings: Settings, platform: Platform, tokens: int, protected: Spans, note: Callable[[str], None]
    ) -> None:
        self.settings, self._tokens, self._note = settings, tokens, note
        self._own = int8_attention(platform) if settings.attention == "int8" else exact_attention(platform)
        self._sparse = sparse_attention(settings.sparse, platform, tokens, protected) if settings.sparse else None
        self._this_step: Attention | None = None
        self.picked: set[str] = set()
        if settings.sparse and not self._sparse:
            note(f"attention stays dense: {tokens:,} tokens are below min_tokens, or the density skips nothing")

    def at_step(self, sigma: float, sigmas: Sequence[float] | None) -> None:
        if self._sparse and self.settings.sparse:
            self._this_step = self._sparse if is_sparse_step(self.settings.sparse, sigma, sigmas) else None

    def pick(self, users: Attention | None, tokens: int) -> Attention:
        if tokens != self._tokens and self._this_step:
            self.yield_to("a patch that adds or drops tokens")
        attention = self._this_step or self._dense(users)
        self.picked.add(attention.name)
        return attention

    def all(self, users: Iterable[Attention | None]) -> list[Attention]:
        """Every kernel that the run may use, so that one plan serves all its steps."""
        if self._sparse and self.settings.sparse and self.settings.sparse.steps == "all":
            return [self._sparse]
        return [self._dense(each) for each in users] + ([self._sparse] if self._sparse else [])

    def yield_to(self, patch: str) -> None:
        """A patch computes attention by itself. That is fine, unless the user asked us for sparsity."""
        if self.settings.sparse:
            raise UnsupportedError(f"h3lean's sparse attention and {patch} both replace the attention. Remove one.")
        self._note(f"where {patch} replaces the attention, it runs in place of ours and is not chunked")

    def _dense(self, users: Attention | None) -> Attention:
        return users if users and self.settings.attention == "auto" else self._own
