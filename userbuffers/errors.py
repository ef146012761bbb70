class PeerError(RuntimeError):
    """Another rank did not do its part."""


class Unavailable(RuntimeError):
    """Raised on every rank of a group that cannot share memory, or whose transport fails its check."""


class UnequalCounts(ValueError):
    """Raised on all ranks, when they agree on everything but a count."""
