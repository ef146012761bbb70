"""Meeting through a process group: its store at first, and a gloo connection if no memory can be shared."""

import collections
import functools
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from userbuffers import settings
from userbuffers.bootstrap import LETTER_BYTES, Link, Silent
from userbuffers.errors import PeerError
from userbuffers.peer.shared_memory import spin

_LENGTH_BYTES = 2


def time_left(deadline: float) -> timedelta:
    """Never 0, which gloo takes for no limit."""
    return timedelta(seconds=min(max(deadline - time.monotonic(), 0.002), 1e9))


class StoreLink:
    reach = 16

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank
        self._counts: collections.Counter[tuple[int, int]] = collections.Counter()

    def _next_key(self, source: int, target: int) -> str:
        self._counts[source, target] += 1
        return f"letter/{source}/{target}/{self._counts[source, target]}"

    def swap(self, letter: bytes, targets: Sequence[int], sources: Sequence[int], seconds: float) -> list[bytes]:
        store, keys = self._store, [self._next_key(source, self._rank) for source in sources]
        try:
            for target in targets:
                store.set(self._next_key(self._rank, target), b"." + letter)  # not every store holds an empty value
            if not spin(functools.partial(store.check, keys), seconds) and (
                absent := [source for source, key in zip(sources, keys) if not store.check([key])]
            ):
                raise Silent(absent)
            letters = [store.get(key)[1:] for key in keys]
            for key in keys:  # so that a later group of the same name finds none
                store.delete_key(key)
        except RuntimeError as error:
            raise PeerError(f"The job's store failed, as it does once its host has exited: {error}") from error
        return letters

    def close(self) -> None:
        self._store = None


class GlooLink:
    reach = 16

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        try:
            self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=min(settings.TIMEOUT(), 1e9)))
        except RuntimeError as error:
            raise PeerError(
                f"The ranks could not connect by gloo: {error}. Set GLOO_SOCKET_IFNAME to an interface that joins them."
            ) from error

    def swap(self, letter: bytes, targets: Sequence[int], sources: Sequence[int], seconds: float) -> list[bytes]:
        # gloo aborts the process if a message outgrows its buffer, so there is room for any.
        inboxes = [bytearray(_LENGTH_BYTES + LETTER_BYTES) for _ in sources]
        outbox = bytearray(len(letter).to_bytes(_LENGTH_BYTES, "big") + letter)
        calls = [(self._gloo.recv, *each) for each in zip(sources, inboxes)]
        calls += [(self._gloo.send, target, outbox) for target in targets]
        deadline, works, absent = time.monotonic() + seconds, [], []
        # The living still get their letters after a failure, or they would blame this rank.
        for call, peer, data in calls:
            try:
                works.append((peer, call([torch.frombuffer(data, dtype=torch.uint8)], peer, 0)))
            except RuntimeError:
                absent.append(peer)
        for peer, work in works:
            try:
                work.wait(time_left(deadline))
            except RuntimeError:
                absent.append(peer)
        if absent:
            raise Silent(absent)
        return [bytes(box[_LENGTH_BYTES:][: int.from_bytes(box[:_LENGTH_BYTES], "big")]) for box in inboxes]

    def close(self) -> None:
        self._gloo = None


class TorchGroup:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group: Any = group
        if self.ended():
            raise ValueError("This process group has been destroyed. Make another with torch.distributed.new_group.")
        self.rank, self.names = group.rank(), tuple(dist.get_process_group_ranks(group))

    def _store(self) -> dist.Store:
        return dist.PrefixStore("userbuffers", self.group.get_group_store())

    def first_link(self) -> Link:
        return StoreLink(self._store(), self.rank)

    def network_link(self) -> Link:
        return GlooLink(self._store(), self.rank, len(self.names))

    def ended(self) -> bool:
        return self.group not in dist.distributed_c10d._world.pg_map
