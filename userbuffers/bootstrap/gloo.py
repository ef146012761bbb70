"""A gloo connection of our own, for the letters of a group that cannot share memory."""

import contextlib
import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from userbuffers._torch import gloo_options
from userbuffers.bootstrap import LETTER_BYTES, Seconds, Silent
from userbuffers.peer.shared_memory import AllGather, all_succeed

_LENGTH_BYTES = 2
_ADDRESS_BYTES = 64
_CONNECT_SECONDS = 5.0  # the ranks have just met, so a longer silence is the network's fault
_ANY_PORT = 9


def time_left(deadline: float) -> timedelta:
    """Never 0, which gloo takes for no limit."""
    return timedelta(seconds=min(max(deadline - time.monotonic(), 0.002), 1e9))


def address_towards(host: str) -> str:
    """The local address of the route to `host`, or "" if there is none. Connecting a UDP socket sends nothing."""
    with contextlib.suppress(OSError):
        routes = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in sorted(routes):  # IPv4 first, since gloo's ranks must have one family
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return probe.getsockname()[0]
    return ""


def _store_host(store: Any) -> str:
    """A store in a file has none, and then this host's own name is the best guess."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else socket.gethostname()


def _is_outward(address: str) -> bool:
    return bool(address) and not ipaddress.ip_address(address).is_loopback


def reachable_address(own: str, everyones: Sequence[str]) -> str:
    """The store's own host may reach it by loopback, which others cannot use. It takes its route to one of them."""
    outward = next(filter(_is_outward, everyones), None)
    return own if _is_outward(own) or outward is None else address_towards(outward) or own


def _device(address: str) -> Any:
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        return dist.ProcessGroupGloo.create_device(interface=interface, lazy_init=False)
    return dist.ProcessGroupGloo.create_device(hostname=address or "localhost", lazy_init=False)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(". ")


class GlooLink:
    reach = 16

    def __init__(self, store: dist.Store, rank: int, size: int, all_gather: AllGather, seconds: float) -> None:
        """Collective. Raises `Unavailable` on every rank if one cannot connect, well within `seconds`."""
        own = address_towards(_store_host(store))
        offers = all_gather(os.urandom(8) + own.encode().ljust(_ADDRESS_BYTES))
        address = reachable_address(own, [offer[8:].decode().strip() for offer in offers])
        failure = None
        try:
            # gloo waits five times as long for a peer to connect, and the ranks that are done wait for this one.
            options = gloo_options(_device(address), timedelta(seconds=min(_CONNECT_SECONDS + size / 32, seconds / 8)))
        except (RuntimeError, ValueError, AttributeError) as error:  # the last where torch was built without gloo
            failure = f"gloo found no interface to listen on ({_first_line(error)})"
        all_succeed(all_gather, failure)
        fresh = dist.PrefixStore(offers[0][:8].hex(), store)  # a destroyed group of this name has left its addresses
        try:
            self._gloo: Any = dist.ProcessGroupGloo(fresh, rank, size, options)
        except RuntimeError as error:
            failure = f"gloo could not connect ({_first_line(error)})"
        all_succeed(all_gather, failure)

    def swap(self, letter: bytes, targets: Sequence[int], sources: Sequence[int], seconds: Seconds) -> list[bytes]:
        # gloo aborts the process if a message outgrows its buffer, so there is room for any.
        inboxes = [bytearray(_LENGTH_BYTES + LETTER_BYTES) for _ in sources]
        outbox = bytearray(len(letter).to_bytes(_LENGTH_BYTES, "big") + letter)
        calls = [(self._gloo.recv, *each) for each in zip(sources, inboxes)]
        calls += [(self._gloo.send, target, outbox) for target in targets]
        deadline, works, absent = time.monotonic() + seconds(), [], []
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
