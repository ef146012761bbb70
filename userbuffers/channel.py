"""Small messages between the hosts of a group. Nothing here waits for a GPU."""

import contextlib
import ctypes
import functools
import os
import struct
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from userbuffers import settings
from userbuffers.errors import PeerError, Unavailable
from userbuffers.peer.layout import MAX_RANKS
from userbuffers.peer.shared_memory import SharedMemory, fence, share_host_memory, spin

# A statement is its text, the checksum of the text before it was cut, and the rank that made it.
_STATEMENT = struct.Struct("240sII")
# A message is the lowest and the highest statement seen so far, and the largest number.
_MESSAGE = struct.Struct(f"{_STATEMENT.size}s{_STATEMENT.size}sq")
_LETTER_BYTES = 4096


class _Mailbox(ctypes.Structure):
    """Two letters suffice: no rank can be more than one message ahead of another."""

    _fields_ = (
        ("posted", ctypes.c_uint64),
        ("lengths", ctypes.c_uint64 * 2),
        ("letters", ctypes.c_char * _LETTER_BYTES * 2),
    )


class HostChannel:
    """Shared memory within a host, and otherwise a private gloo connection. Every method is collective."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._rank, self._ranks = group.rank(), dist.get_process_group_ranks(group)
        store = dist.PrefixStore("userbuffers", group.get_group_store())
        deadline = timedelta(seconds=settings.TIMEOUT())
        self._gloo: Any = dist.ProcessGroupGloo(store, self._rank, len(self._ranks), deadline)
        self._shared: SharedMemory | None = None
        self._failure: str | None = None
        unwanted = settings.TRANSPORT() == "process_group" or len(self._ranks) > MAX_RANKS
        if not self.agree("its first collective", "", unwanted):
            with contextlib.suppress(Unavailable):
                self._shared = share_host_memory(ctypes.sizeof(_Mailbox), self._rank, self.all_gather)
                self._boxes = [_Mailbox.from_address(address) for address in self._shared.region.addresses]

    def _silent(self, peer: int) -> PeerError:
        """It is final: a peer that came late would pair its calls with the wrong ones of ours."""
        self._failure = (
            f"Rank {self._ranks[peer]} has exited, or did not join a collective of ranks {self._ranks} "
            f"within UB_TIMEOUT={settings.TIMEOUT():g} seconds."
        )
        return PeerError(self._failure)

    def _post(self, value: bytes, paths: list[str]) -> list[bytes]:
        own, letters = self._boxes[self._rank], []
        number = own.posted + 1
        ctypes.memmove(own.letters[number % 2], value, len(value))
        own.lengths[number % 2] = len(value)
        fence()
        own.posted = number
        for peer, (box, path) in enumerate(zip(self._boxes, paths)):
            if not spin(lambda: box.posted >= number, settings.TIMEOUT(), lambda: not os.path.exists(path)):  # noqa: B023
                raise self._silent(peer)
            letters.append(ctypes.string_at(box.letters[number % 2], box.lengths[number % 2]))
        if odd := [rank for rank, letter in zip(self._ranks, letters) if len(letter) != len(value)]:
            raise ValueError(
                f"Ranks disagree: rank {odd[0]} is in another collective than rank {self._ranks[self._rank]}."
            )
        return letters

    def _disseminate(self, value: bytes, combine: Callable[[bytes, bytes], bytes]) -> bytes:
        """Takes log2(size) rounds."""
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
                raise self._silent(peer) from error
            value = combine(value, bytes(received))
        return value

    def merge(self, value: bytes, combine: Callable[[bytes, bytes], bytes]) -> bytes:
        """Combine all ranks' values, which have one length. `combine` must be idempotent."""
        if self._shared is None or len(value) > _LETTER_BYTES:
            return self._disseminate(value, combine)
        return functools.reduce(combine, dict.fromkeys(self._post(value, self._shared.paths)))

    def all_gather(self, value: bytes) -> list[bytes]:
        """The values have one length."""
        if self._shared is not None and len(value) <= _LETTER_BYTES:
            return self._post(value, self._shared.paths)
        size, length = len(self._ranks), len(value)
        joined = self._disseminate((bytes(self._rank * length) + value).ljust(size * length, bytes(1)), _either)
        return [joined[rank * length : (rank + 1) * length] for rank in range(size)]

    def agree(self, statement: str, remedy: str, number: int = 0) -> int:
        """Raise on every rank unless all make the same statement. Returns the largest `number`."""
        if self._failure is not None:
            raise PeerError(f"{self._failure} This group cannot be used again.")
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


def _either(first: bytes, second: bytes) -> bytes:
    return (int.from_bytes(first, "big") | int.from_bytes(second, "big")).to_bytes(len(first), "big")
