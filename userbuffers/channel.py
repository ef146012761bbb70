"""Small messages between the hosts of a group. Nothing here waits for a GPU."""

import struct
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from userbuffers import settings

# A statement is its text, the checksum of the text before it was cut, and the rank that made it.
_STATEMENT = struct.Struct("240sII")
# A message is the lowest and the highest statement seen so far, and the largest number.
_MESSAGE = struct.Struct(f"{_STATEMENT.size}s{_STATEMENT.size}sq")


class PeerError(RuntimeError):
    """Another rank did not answer."""


class HostChannel:
    """A private gloo connection beside a process group. Every method is collective."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._rank, self._ranks = group.rank(), dist.get_process_group_ranks(group)
        store = dist.PrefixStore("userbuffers", group.get_group_store())
        deadline = timedelta(seconds=settings.TIMEOUT())
        self._gloo: Any = dist.ProcessGroupGloo(store, self._rank, len(self._ranks), deadline)

    def merge(self, value: bytes, combine: Callable[[bytes, bytes], bytes]) -> bytes:
        """Combine all ranks' values, of one length, in log2(size) rounds. `combine` must be idempotent."""
        size, deadline = len(self._ranks), timedelta(seconds=settings.TIMEOUT())
        for distance in (1 << power for power in range((size - 1).bit_length())):
            source, target = (self._rank - distance) % size, (self._rank + distance) % size
            received = bytearray(len(value))
            peer = source
            try:
                receive = self._gloo.recv([torch.frombuffer(received, dtype=torch.uint8)], source, 0)
                peer = target
                self._gloo.send([torch.frombuffer(bytearray(value), dtype=torch.uint8)], target, 0).wait(deadline)
                peer = source
                receive.wait(deadline)
            except RuntimeError as error:
                raise PeerError(
                    f"Rank {self._ranks[peer]} has exited, or did not join a collective of ranks {self._ranks} "
                    f"within UB_TIMEOUT={deadline.total_seconds():g} seconds."
                ) from error
            value = combine(value, bytes(received))
        return value

    def agree(self, statement: str, remedy: str, number: int = 0) -> int:
        """Raise on every rank unless all make the same statement. Returns the largest `number`."""
        text = statement.encode()
        mine = _STATEMENT.pack(text, zlib.crc32(text), self._ranks[self._rank])
        *extremes, number = _MESSAGE.unpack(self.merge(_MESSAGE.pack(mine, mine, number), _widen))
        low, high = (_STATEMENT.unpack(extreme) for extreme in extremes)
        if low[:2] != high[:2]:
            sides = [
                f"rank {rank} has {said.rstrip(bytes(1)).decode(errors='replace')}" for said, _, rank in (low, high)
            ]
            raise ValueError(f"Ranks disagree: {sides[0]}, but {sides[1]}. {remedy}")
        return number


def _widen(first: bytes, second: bytes) -> bytes:
    lows, highs, numbers = zip(_MESSAGE.unpack(first), _MESSAGE.unpack(second))
    return _MESSAGE.pack(min(lows), max(highs), max(numbers))
