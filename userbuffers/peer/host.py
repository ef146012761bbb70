"""The protocol between CPU ranks: the twin of csrc/userbuffers, with this thread as the stream."""

import contextlib
import ctypes
import itertools
from typing import Any

import torch

from userbuffers import plan
from userbuffers.peer import layout
from userbuffers.peer.layout import MAX_PARTS, Health, Lane, Lease, Part, Push, Region, Transfer
from userbuffers.peer.shared_memory import fence, spin


def _stamp(lease: Lease, to_come: int) -> int:
    return ((Lane.from_address(lease.lane).epoch + 1) * MAX_PARTS - to_come) << 16 | lease.tag


def _fail(lease: Lease, fault: int, peer: int) -> bool:
    health = Health.from_address(lease.health)
    health.fault = health.fault or fault << 8 | peer
    return False


def _faulted(lease: Lease) -> bool:
    return Health.from_address(lease.health).fault != 0


def _store_release(address: int, value: int) -> None:
    fence()
    ctypes.c_uint64.from_address(address).value = value


class HostEngine:
    device = torch.device("cpu")

    def attach(self, control: Region) -> None:
        self._control = control  # keeps the mapping
        self._health = Health.from_address(control.local.data_ptr())

    def _reaches(self, lease: Lease, words: Any, peer: int, least: int, fault: int) -> bool:
        exited = self._control.exited
        if spin(lambda: words[peer] >= least, lease.timeout_ns / 1e9, lambda: _faulted(lease) or exited(peer)):
            return True
        return _fail(lease, layout.EXITED if exited(peer) else fault, peer)

    def _may_send(self, lease: Lease, peer: int, part: int, awaited: int) -> bool:
        lane = Lane.from_address(lease.lane)
        has_room = self._reaches(lease, lane.credits, peer, lane.epoch, layout.NEVER_FREED)
        return has_room and self._reaches(lease, lane.produced[part], peer, awaited, layout.NEVER_PRODUCED)

    def _await_message(self, lease: Lease, source: int, to_come: int) -> bool:
        arrived = Lane.from_address(lease.lane).arrived
        if not self._reaches(lease, arrived, source, _stamp(lease, to_come) >> 16 << 16, layout.NEVER_SENT):
            return False
        expected = arrived[source] <= _stamp(lease, 0) and arrived[source] & 0xFFFF == lease.tag
        return (expected and not _faulted(lease)) or _fail(lease, layout.OTHER_SHAPE, source)

    def fault(self) -> int:
        return self._health.fault

    def enter(self, lane: int) -> bool:
        return False

    def mark(self) -> object:
        return self

    def by_kernel(self, how: Push) -> bool:
        return not how.copy_engine

    def on_link(self, after: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    @plan.step
    def announce(self, lease: Lease, peer: int, awaited: int) -> None:
        Lane.from_address(lease.lane).stamp = _stamp(lease, 1) if self._may_send(lease, peer, 0, awaited) else 0

    def hold_link(self, lease: Lease, chunk: int, after: object) -> None:
        pass

    def beside_gemm(self, lease: Lease, chunk: int, after: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def may_reorder(self) -> bool:
        return False

    @plan.step
    def push(
        self, lease: Lease, transfers: list[Transfer], how: Push, after: object, parts: int, part_stride: int
    ) -> None:
        for part, (source, target, nbytes, _, peer, flag, _, awaited) in itertools.product(range(parts), transfers):
            if not self._may_send(lease, peer, part, awaited):
                return
            ctypes.memmove(target + part * nbytes, source + part * part_stride, nbytes)
            if flag:
                _store_release(flag, _stamp(lease, parts - 1 - part))

    def for_gemm(self, transfers: list[Transfer], how: Push, parts: int, part_stride: int) -> None:
        return None

    def sm_margin(self, how: Push) -> int:
        return 0

    @plan.step
    def await_messages(self, lease: Lease, sources: int, part: Part, buffer: int, nbytes: int) -> None:
        """This rank's own part is complete, since its GEMM ran on this thread."""
        ranks = [source for source in range(sources.bit_length()) if sources >> source & 1]
        if not all(self._await_message(lease, source, part.parts - 1 - part.number) for source in ranks):
            ctypes.memset(buffer, 0xFF, nbytes)

    def add_produced(self, lease: Lease, part: int, chunk: int, elements: int) -> None:
        Lane.from_address(lease.lane).produced[part][chunk] += elements

    def join(self, push: object) -> None:
        return None

    @plan.step
    def release(self, lease: Lease, credits: list[int]) -> None:
        lane = Lane.from_address(lease.lane)
        lane.epoch += 1
        ctypes.memset(lane.produced, 0, ctypes.sizeof(lane.produced))
        for credit in credits:
            _store_release(credit, lane.epoch)

    def idle(self) -> bool:
        return True

    def drain(self) -> None:
        return None
