"""One symmetric allocation, divided among all the groups of a process.

Allocating symmetric memory takes every rank of the job, but groups grow by themselves. So each rank hands out its own
arena, and tells its peers the offset: a put may name any place in the symmetric memory.
"""

import struct
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from userbuffers import settings
from userbuffers.peer.layout import Region
from userbuffers.peer.shared_memory import AllGather, all_succeed

PAGE = 4096

_OFFSET = struct.Struct("q")
# The address of memory that is not mapped here holds its PE and offset, under a bit that no real address has.
_FAR, _OFFSET_BITS = 1 << 62, 40


def is_far(address: int) -> bool:
    return address >= _FAR


def place_of(address: int) -> tuple[int, int]:
    """The PE and the offset of a far address."""
    return divmod(address - _FAR, 1 << _OFFSET_BITS)


class Heap(Protocol):
    """Memory of one size on every PE. Targets are far addresses, sources lie in our own part, and all is in the order
    of the current stream."""

    pe: int
    nbytes: int
    device: torch.device

    def zeroed(self, offset: int, nbytes: int) -> Tensor:
        """Those bytes of our own part, cleared by the time it returns."""

    def mapping(self, pe: int) -> int:
        """Where that PE's part is in this process, or 0."""

    def put(self, target: int, source: int, nbytes: int) -> None:
        """It has landed before the next call starts."""

    def put_with_signal(self, target: int, source: int, nbytes: int, word: int, addend: int) -> None:
        """Adds to `word`, on the same PE, once the data is there."""

    def signal(self, word: int, addend: int) -> None:
        """It has landed only after `quiet`."""

    def quiet(self) -> None: ...


class Arena:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self._taken: dict[int, int] = {}  # the length at each offset

    def _gaps(self) -> list[tuple[int, int]]:
        """Lengths and offsets."""
        starts = sorted(self._taken)
        ends = [0, *(start + self._taken[start] for start in starts)]
        return [(start - end, end) for end, start in zip(ends, [*starts, self.heap.nbytes])]

    def _take(self, nbytes: int) -> int | None:
        """From the smallest gap that will do, which keeps the large ones whole."""
        nbytes = -(-nbytes // PAGE) * PAGE
        _, offset = min((gap for gap in self._gaps() if gap[0] >= nbytes), default=(0, None))
        if offset is not None:
            self._taken[offset] = nbytes
        return offset

    def _shortage(self, nbytes: int) -> str:
        return (
            f"the NVSHMEM arena has no room for {nbytes} bytes: {sum(self._taken.values())} of its {self.heap.nbytes} "
            f"are in use, and the largest gap is {max(self._gaps())[0]}. Raise {settings.NVSHMEM_BYTES.name}"
        )

    def share(self, nbytes: int, pes: Sequence[int], mappings: Sequence[int], all_gather: AllGather) -> Region:
        """Collective over one group, whose ranks are these PEs. Those whose mapping is 0 get far addresses."""
        own = self._take(nbytes)

        def free() -> None:
            if own is not None:
                del self._taken[own]

        try:
            all_succeed(all_gather, self._shortage(nbytes) if own is None else None)
        except BaseException:
            free()
            raise
        assert own is not None
        local = self.heap.zeroed(own, nbytes)
        offsets = [_OFFSET.unpack(offset)[0] for offset in all_gather(_OFFSET.pack(own))]
        bases = [mapping or _FAR + (pe << _OFFSET_BITS) for pe, mapping in zip(pes, mappings)]
        return Region(local, [base + offset for base, offset in zip(bases, offsets)], free)
