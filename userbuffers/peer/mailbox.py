"""The link between the ranks of one host: each has a mailbox in shared memory, which all the others read."""

import ctypes
from collections.abc import Sequence

from userbuffers.bootstrap import LETTER_BYTES, Seconds, Silent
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
        self._letters = [
            tuple(box.letters) for box in self._boxes
        ]  # finding a field of a struct takes as long as a swap
        self._lengths = [box.lengths for box in self._boxes]
        self._rank = rank

    def swap(self, letter: bytes, targets: Sequence[int], sources: Sequence[int], seconds: Seconds) -> list[bytes]:
        boxes, letters, lengths, own = self._boxes, self._letters, self._lengths, self._rank
        number = boxes[own].posted + 1
        turn = number % 2
        letters[own][turn].raw, lengths[own][turn] = letter, len(letter)
        fence()
        boxes[own].posted = number
        for source in sources:
            if boxes[source].posted < number:
                self._await(source, sources, number, seconds)
        fence()
        return [letters[source][turn][: lengths[source][turn]] for source in sources]

    def _await(self, source: int, sources: Sequence[int], number: int, seconds: Seconds) -> None:
        boxes = self._boxes

        def gone() -> list[int]:
            return [peer for peer in sources if self._region.exited(peer) and boxes[peer].posted < number]

        if not spin(lambda: boxes[source].posted >= number, seconds(), gone):
            raise Silent(gone() or [source, *(peer for peer in sources if boxes[peer].posted < number)])

    def close(self) -> None:
        self._region.free()
