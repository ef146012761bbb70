"""How the ranks of a group first reach each other: through torch.distributed, or through MPI."""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch.distributed as dist

from userbuffers.timeout import Timeout

Seconds = Callable[[], float]  # how long to wait. Finding that out takes longer than a swap that need not
LETTER_BYTES = 4096


class Silent(Exception):
    """These ranks of the group have exited, or did not answer in time."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = sorted(set(ranks))


class Link(Protocol):
    """Carries letters of up to LETTER_BYTES between the hosts' threads, in order."""

    reach: int  # the ranks that one swap should span, this one included

    def swap(self, letter: bytes, targets: Sequence[int], sources: Sequence[int], seconds: Seconds) -> list[bytes]:
        """Send `letter` to each target, and return each source's, or raise `Silent`. Every rank calls it."""

    def close(self) -> None:
        """Local."""


class Bootstrap(Protocol):
    rank: int
    names: tuple[int, ...]  # the members' ranks in the whole job
    group: dist.ProcessGroup | None  # what carries tensors where peer memory cannot
    timeout: Timeout

    def first_link(self) -> Link:
        """One that is cheap to make, for the few letters that set up a better one."""

    def network_link(self, all_gather: Callable[[bytes], list[bytes]]) -> Link:
        """One for every call of a group that cannot share memory. Raises `Unavailable` on all ranks or on none."""

    def ended(self) -> bool:
        """Whether the user has destroyed the group."""
