"""Moves bytes between ranks, beside the math."""

from userbuffers.channel import PeerError
from userbuffers.collectives import all_gather, all_reduce, reduce_scatter

__all__ = ["PeerError", "all_gather", "all_reduce", "reduce_scatter"]
