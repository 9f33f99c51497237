"""The error for a kernel that cannot do what was asked."""


class BackendError(ValueError):
    """An attention backend cannot run here, or cannot express a pattern. The message says why."""
