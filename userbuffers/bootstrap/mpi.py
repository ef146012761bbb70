"""Meeting through an mpi4py communicator, with no torch.distributed. MPI carries no tensors."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from userbuffers import build
from userbuffers.bootstrap import LETTER_BYTES, Link, Seconds, Silent
from userbuffers.errors import PeerError
from userbuffers.peer.shared_memory import AllGather, spin
from userbuffers.timeout import NO_GROUP


def is_communicator(group: object) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(group, mpi.Intracomm) and bool(group)


@functools.cache
def _mpi() -> Any:
    return build.mpi("A group given as an MPI communicator")


@functools.cache
def attribute_key() -> int:
    """Under it a communicator keeps its workspace. Many Python objects may stand for one communicator."""
    return _mpi().Comm.Create_keyval()


class MpiLink:
    """On a duplicate of the communicator, so that no letter meets one of the user's messages."""

    reach = 16

    def __init__(self, communicator: Any) -> None:
        self._communicator, self._duplicating = communicator.Idup()
        self._unfinished: list[Any] = []  # MPI may yet write to their buffers

    def swap(self, letter: bytes, targets: Sequence[int], sources: Sequence[int], seconds: Seconds) -> list[bytes]:
        mpi = _mpi()
        if self._duplicating and not spin(self._duplicating.Test, seconds()):
            raise PeerError(
                f"A rank of the MPI communicator did not join its first collective in {seconds():g} seconds."
            )
        inboxes, statuses = [bytearray(LETTER_BYTES) for _ in sources], [mpi.Status() for _ in (*sources, *targets)]
        self._unfinished = [self._communicator.Irecv(box, source) for box, source in zip(inboxes, sources)]
        self._unfinished += [self._communicator.Isend(letter, target) for target in targets]
        if not spin(lambda: mpi.Request.Testall(self._unfinished, statuses), seconds()):
            raise Silent([peer for peer, each in zip((*sources, *targets), self._unfinished) if not each.Test()])
        self._unfinished = []
        return [bytes(box[: status.Get_count()]) for box, status in zip(inboxes, statuses)]

    def close(self) -> None:
        if not (_mpi().Is_finalized() or self._duplicating or self._unfinished) and self._communicator:
            self._communicator.Free()


class MpiGroup:
    group: Any = None
    timeout = NO_GROUP

    def __init__(self, communicator: Any) -> None:
        self.communicator, self.rank = communicator, communicator.rank
        ours, world = communicator.Get_group(), _mpi().COMM_WORLD.Get_group()
        self.names = tuple(ours.Translate_ranks(None, world))
        ours.Free()
        world.Free()

    def first_link(self) -> Link:
        return MpiLink(self.communicator)

    def network_link(self, all_gather: AllGather) -> Link:
        return self.first_link()

    def ended(self) -> bool:
        return not self.communicator

    def job_size(self) -> int:
        return _mpi().COMM_WORLD.size
