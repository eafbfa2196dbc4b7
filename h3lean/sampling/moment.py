"""Where a forward stands in its sampler's schedule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Moment:
    """The step is read off the noise level, so samplers may call the model as often as they like."""

    sigma: float
    sigmas: Sequence[float] | None = None

    @property
    def steps(self) -> int:
        """0 if the schedule is unknown."""
        return len(self.sigmas) - 1 if self.sigmas else 0

    @property
    def step(self) -> int:
        """Counting from 0. Samplers that work in log space miss the schedule's values by a rounding."""
        reached = sum(level >= self.sigma * (1 - 1e-5) for level in self.sigmas or ())
        return max(0, min(reached, self.steps) - 1)

    @property
    def steps_from_an_end(self) -> int:
        return min(self.step, self.steps - 1 - self.step)

    def __str__(self) -> str:
        return f"at step {self.step + 1} of {self.steps}" if self.steps else f"at sigma {self.sigma:.4g}"
