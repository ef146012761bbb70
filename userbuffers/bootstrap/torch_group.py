"""Meeting through a process group: its store at first, and a gloo connection if no memory can be shared."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from userbuffers._torch import is_alive
from userbuffers.bootstrap import Link, Seconds, Silent
from userbuffers.bootstrap.gloo import GlooLink
from userbuffers.errors import PeerError
from userbuffers.peer.shared_memory import AllGather, spin
from userbuffers.timeout import Timeout


class StoreLink:
    reach = 16

    def __init__(self, store: Any, rank: int) -> None:
        self._store, self._rank = store, rank
        self._counts: collections.Counter[tuple[int, int]] = collections.Counter()

    def _next_key(self, source: int, target: int) -> str:
        self._counts[source, target] += 1
        return f"letter/{source}/{target}/{self._counts[source, target]}"

    def swap(self, letter: bytes, targets: Sequence[int], sources: Sequence[int], seconds: Seconds) -> list[bytes]:
        store, keys = self._store, [self._next_key(source, self._rank) for source in sources]
        try:
            for target in targets:
                store.set(self._next_key(self._rank, target), b"." + letter)  # not every store holds an empty value
            if not spin(functools.partial(store.check, keys), seconds()) and (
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


class TorchGroup:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group: Any = group
        if self.ended():
            raise ValueError("This process group has been destroyed. Make another with torch.distributed.new_group.")
        self.rank, self.names = group.rank(), tuple(dist.get_process_group_ranks(group))
        self.timeout = Timeout(group)

    def _store(self) -> dist.Store:
        return dist.PrefixStore("userbuffers", self.group.get_group_store())

    def first_link(self) -> Link:
        return StoreLink(self._store(), self.rank)

    def network_link(self, all_gather: AllGather) -> Link:
        return GlooLink(self._store(), self.rank, len(self.names), all_gather, self.timeout())

    def ended(self) -> bool:
        return not is_alive(self.group)
