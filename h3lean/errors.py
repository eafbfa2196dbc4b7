"""The errors that h3lean raises on purpose."""


class H3LeanError(RuntimeError):
    """Base class. The message names the cause and what to do about it."""


class UnsupportedError(H3LeanError):
    """A model, setting or explicit choice that cannot run here."""


class DoesNotFitError(H3LeanError):
    """The job needs more memory than is free, even with the smallest plan."""


class NonFiniteError(H3LeanError):
    """The model produced NaN or infinity."""


class CheckpointError(H3LeanError):
    """A latent or a cached value that cannot be saved or loaded."""
