"""Small messages between the hosts of a group. Nothing here waits for a GPU."""

import contextlib
import functools
import hashlib
import logging
import struct
import zlib
from collections.abc import Callable
from typing import NamedTuple

from userbuffers import settings
from userbuffers.bootstrap import LETTER_BYTES, Bootstrap, Link, Seconds, Silent
from userbuffers.errors import PeerError, Unavailable, UnequalCounts
from userbuffers.notices import say_once
from userbuffers.peer.mailbox import Mailboxes
from userbuffers.peer.shared_memory import host_identity
from userbuffers.timeout import NO_GROUP, Timeout

# A statement is its text, the checksum of the text before it was cut, and the rank that made it.
_STATEMENT = struct.Struct("240sII")
# A message is the lowest and the highest digest of a statement seen so far, the largest number, and the largest of a
# count and of its negative. Its length is one that no other collective's has.
_DIGESTS = struct.Struct("8s8sqqq3x")
_TEXTS = struct.Struct(f"{_STATEMENT.size}s{_STATEMENT.size}s")  # the same with statements, once digests have differed
_ROLL_CALL_SECONDS = 5.0


class _Round(NamedTuple):
    targets: list[int]
    sources: list[int]


def rounds(rank: int, size: int, reach: int) -> list[_Round]:
    """Dissemination: after k rounds a rank has heard from the reach ** k that end with itself, nearest first."""
    found, stride = [], 1
    while stride < size:
        distances = range(stride, min(size, stride * reach), stride)
        found.append(_Round([(rank + d) % size for d in distances], [(rank - d) % size for d in distances]))
        stride *= reach
    return found


class HostChannel:
    """Shared memory within a host, and otherwise the bootstrap's network. All but `close` is collective."""

    def __init__(self, rank: int, names: tuple[int, ...], timeout: Timeout = NO_GROUP) -> None:
        self.rank, self.names, self.timeout = rank, names, timeout
        self.hosts = [0] * len(names)  # of each rank, numbered as they first appear
        self._link: Link | None = None
        self._rounds: list[_Round] = []
        self._failure: str | None = None

    def connect(self, bootstrap: Bootstrap) -> None:
        self._raise_if_failed()
        if (size := len(self.names)) == 1:
            return
        unwanted = settings.TRANSPORT() == "process_group" or size > Mailboxes.reach
        self._use(bootstrap.first_link())
        try:
            wishes = self.all_gather(bytes([unwanted]) + host_identity())
            numbers: dict[bytes, int] = {}
            self.hosts = [numbers.setdefault(wish[1:], len(numbers)) for wish in wishes]
            if len(numbers) == 1 and not any(wish[0] for wish in wishes):
                with contextlib.suppress(Unavailable):
                    return self._use(Mailboxes(self.rank, size, self.all_gather))
            self._use(bootstrap.network_link(self.all_gather))
        except Unavailable as error:
            if self.rank == 0:
                say_once(
                    logging.WARNING,
                    f"ranks {list(self.names)} compare their calls through the job's store, which is slower, since "
                    f"{error}. Set GLOO_SOCKET_IFNAME to an interface that joins their hosts.",
                )
        except PeerError as error:
            self._failure = str(error)
            raise

    def _use(self, link: Link) -> None:
        if self._link is not None:
            self._link.close()
        self._link, self._rounds = link, rounds(self.rank, len(self.names), link.reach)

    def close(self) -> None:
        """Peers that still wait for this rank take it to have exited."""
        self._failure = self._failure or f"The group of ranks {list(self.names)} has been destroyed."
        if self._link is not None:
            self._link.close()
        self._link = None
        self.timeout.close()

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise PeerError(f"{self._failure} This group cannot be used again.")

    def _swap(self, value: bytes, round: _Round, seconds: Seconds) -> list[bytes]:
        """A long value goes in pieces. The last is never full, so unequal lengths show in one of them."""
        if self._failure is not None:
            self._raise_if_failed()
        assert self._link is not None
        try:
            letters = self._link.swap(value[:LETTER_BYTES], *round, seconds)
        except Silent as silent:
            # It is final: a peer that came late would pair its calls with the wrong ones of ours.
            self._failure = (
                f"Rank {' or '.join(str(self.names[rank]) for rank in silent.ranks)} has exited, or did not do its "
                f"part in a collective of ranks {list(self.names)} within {self.timeout}."
            )
            raise PeerError(self._failure) from None
        length = min(len(value), LETTER_BYTES)
        for source, letter in () if letters.count(value) == len(letters) else zip(round.sources, letters):
            if len(letter) != length:
                raise ValueError(
                    f"Ranks disagree: rank {self.names[source]} is in another collective than rank "
                    f"{self.names[self.rank]}."
                )
        if len(value) < LETTER_BYTES:
            return letters
        return [first + rest for first, rest in zip(letters, self._swap(value[LETTER_BYTES:], round, seconds))]

    def merge(self, value: bytes, combine: Callable[[bytes, bytes], bytes], seconds: Seconds | None = None) -> bytes:
        """Combine all ranks' values, which have one length. `combine` must be idempotent."""
        for round in self._rounds:
            heard = self._swap(value, round, seconds or self.timeout)
            if heard.count(value) < len(heard):
                value = functools.reduce(combine, dict.fromkeys([value, *heard]))
        return value

    def all_gather(self, value: bytes) -> list[bytes]:
        """The values have one length."""
        size, length = len(self.names), len(value)
        for round in self._rounds:
            value = b"".join([value, *self._swap(value, round, self.timeout)])
        starts = ((self.rank - rank) % size * length for rank in range(size))
        return [value[start : start + length] for start in starts]

    def agree(
        self, statement: str, remedy: str, number: int = 0, count: int = 0, seconds: Seconds | None = None
    ) -> int:
        """Raise on every rank unless all make the same statement, and then unless all have the same `count`. Returns
        the largest `number`."""
        message = _message(statement, number, count)
        if (merged := self.merge(message, _widen_digests, seconds)) is message:
            return number
        low, high, number, most, negated = _DIGESTS.unpack(merged)
        if low == high and most != -negated:
            raise UnequalCounts(
                f"Ranks have from {-negated} to {most} rows for {statement}. Only an eager call can pad them, so under "
                "torch.compile give the ranks equally many."
            )
        if low == high:
            return number
        mine = _STATEMENT.pack(text := statement.encode(), zlib.crc32(text), self.names[self.rank])
        extremes = _TEXTS.unpack(self.merge(_TEXTS.pack(mine, mine), functools.partial(_widen, _TEXTS), seconds))
        sides = [
            f"rank {rank} has {said.rstrip(bytes(1)).decode(errors='replace')}"
            for said, _, rank in map(_STATEMENT.unpack, extremes)
        ]
        raise ValueError(f"Ranks disagree: {sides[0]}, but {sides[1]}. {remedy}")

    def blame(self, error: Exception) -> PeerError:
        """For a transfer that failed without saying through whom. The ranks that answer a roll call were not it."""
        with contextlib.suppress(ValueError, PeerError):
            self.agree("a transfer that failed", "", seconds=lambda: min(self.timeout(), _ROLL_CALL_SECONDS))
        self._failure = self._failure or (
            f"A transfer among ranks {list(self.names)} failed, or outlasted {self.timeout}, "
            f"though every rank answers: {error}"
        )
        return PeerError(self._failure)


@functools.lru_cache(maxsize=4096)
def _message(statement: str, number: int, count: int) -> bytes:
    digest = hashlib.blake2b(statement.encode(), digest_size=8).digest()
    return _DIGESTS.pack(digest, digest, number, count, -count)


def _widen(message: struct.Struct, first: bytes, second: bytes) -> bytes:
    lows, *others = zip(message.unpack(first), message.unpack(second))
    return message.pack(min(lows), *map(max, others))


_widen_digests = functools.partial(_widen, _DIGESTS)
