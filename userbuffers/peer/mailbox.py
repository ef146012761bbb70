"""The link between the ranks of one host: each has a mailbox in shared memory, which all the others read."""

import ctypes
from collections.abc import Sequence

from userbuffers.bootstrap import LETTER_BYTES, Silent
from userbuffers.peer.layout import MAX_RANKS
from userbuffers.peer.shared_memory import AllGather, fence, share_host_memory, spin


class _Box(ctypes.Structure):
    """Two letters suffice: no rank can be more than one ahead of another."""

    _fields_ = (
        ("posted", ctypes.c_uint64),
        ("lengths", ctypes.c_uint64 * 2),
        ("letters", ctypes.c_char * LETTER_BYTES * 2),
    )


class Mailboxes:
    reach = MAX_RANKS

    def __init__(self, rank: int, size: int, all_gather: AllGather) -> None:
        self._region = share_host_memory(ctypes.sizeof(_Box), rank, range(size), all_gather)
        self._boxes = [_Box.from_address(address) for address in self._region.addresses]
        self._own = self._boxes[rank]

    def swap(self, letter: bytes, targets: Sequence[int], sources: Sequence[int], seconds: float) -> list[bytes]:
        own, boxes, letters = self._own, self._boxes, []
        number = own.posted + 1
        ctypes.memmove(own.letters[number % 2], letter, len(letter))
        own.lengths[number % 2] = len(letter)
        fence()
        own.posted = number

        def gone() -> list[int]:
            return [peer for peer in sources if self._region.exited(peer) and boxes[peer].posted < number]

        for source in sources:
            box = boxes[source]
            if not spin(lambda: box.posted >= number, seconds, gone):  # noqa: B023
                raise Silent(gone() or [source, *(peer for peer in sources if boxes[peer].posted < number)])
            letters.append(ctypes.string_at(box.letters[number % 2], box.lengths[number % 2]))
        return letters

    def close(self) -> None:
        self._region.free()
