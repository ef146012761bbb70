"""Moves bytes between ranks, beside the math."""

from userbuffers.collectives import all_gather, all_reduce, exchange, reduce_scatter
from userbuffers.errors import PeerError
from userbuffers.workspace import check, free, start_nvshmem, workspace_bytes

__all__ = [
    "PeerError",
    "all_gather",
    "all_reduce",
    "check",
    "exchange",
    "free",
    "reduce_scatter",
    "start_nvshmem",
    "workspace_bytes",
]
