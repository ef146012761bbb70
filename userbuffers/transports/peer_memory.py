"""The transports that write straight into a peer's buffer: `cuda_ipc`, `nvshmem` and `host`.

A lane is a buffer on every rank with its control words, and a round leases one. All ranks open and close rounds
in one order, so each picks the same free lane without asking.
"""

import ctypes
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from userbuffers import plan
from userbuffers.errors import PeerError, Unavailable
from userbuffers.peer import layout
from userbuffers.peer.arena import PAGE, Heap
from userbuffers.peer.cuda import CudaEngine
from userbuffers.peer.layout import (
    MAX_LANES,
    MAX_RANKS,
    WHOLE,
    Control,
    Engine,
    Lane,
    Lease,
    Part,
    Push,
    Region,
    Sender,
    Sends,
    Transfer,
)
from userbuffers.peer.puts import Puts, outbox_bytes
from userbuffers.peer.shared_memory import AllGather, spin
from userbuffers.timeout import NO_GROUP, Timeout
from userbuffers.transports import AT_ONCE, BESIDE, Levels, Messages, Pending, Room, maximum_by_sharing, ranks_after
from userbuffers.transports.matching import agreed_sizes, padded_bytes

_GRANULE = 1 << 21
_OUTBOX = -(-ctypes.sizeof(Control) // PAGE) * PAGE  # where it follows the control words
_LINGER_SECONDS = 10.0
_MOST_FOR_ONE_WARP = 128  # values, of which it takes 32 at a time from each peer in turn
_FAULTS = {
    layout.NEVER_SENT: "Rank {peer} did not send its data within {timeout}",
    layout.OTHER_SHAPE: "Rank {peer} sent another shape than this rank expected",
    layout.NEVER_FREED: "Rank {peer} did not finish its previous call within {timeout}",
    layout.NEVER_PRODUCED: "This rank's GEMM did not finish rank {peer}'s rows within {timeout}",
    layout.GAVE_UP: "Rank {peer} gave up waiting for this rank",
    layout.EXITED: "Rank {peer} has exited in the middle of a transfer",
}


Gemm = Callable[[Sends | None, int], object]  # queues one that makes these sends, and leaves so many SMs free


class Peers(NamedTuple):
    """Who the ranks are, and how they set memory up."""

    rank: int
    names: Sequence[int]  # their global ranks, for errors
    allocate: Callable[[int], Region]
    all_gather: AllGather
    aliases: Sequence[int] | None = None  # what each takes this rank to be; only an emulation needs them to differ
    blame: Callable[[PeerError], PeerError] | None = None  # finds a fault's cause, where it may lie beyond these ranks
    heap: Heap | None = None  # puts into the memory that is not mapped, if any rank has such a peer
    timeout: Timeout = NO_GROUP


@dataclass
class _Lane:
    offset: int  # within the control words
    credits: list[int]
    region: Region | None = None
    busy: bool = False
    captured: bool = False  # a graph holds the region's addresses


class PeerTransport:
    levels: Levels | None = None
    longest_wait = 1e9  # seconds, whatever the timeout

    def __init__(self, name: str, engine: Engine, peers: Peers) -> None:
        self.name, self.engine, self._peers, self.timeout = name, engine, peers, peers.timeout
        self.rank, self.size = peers.rank, len(peers.names)
        self.aliases = peers.aliases or [self.rank] * self.size
        heap = peers.heap
        self._control = peers.allocate(ctypes.sizeof(Control) if heap is None else _OUTBOX + outbox_bytes(heap))
        self.controls = self._control.addresses
        self.sender: Sender = engine if heap is None else Puts(engine, heap, self.controls[self.rank] + _OUTBOX)
        self._lanes: list[_Lane] = []
        self._retired: list[Region] = []
        engine.attach(self._control)

    def _regions(self) -> list[Region]:
        return [self._control, *self._retired, *(lane.region for lane in self._lanes if lane.region is not None)]

    def nbytes(self) -> int:
        return sum(len(region.local) for region in self._regions())

    def in_flight(self) -> bool:
        return any(lane.busy for lane in self._lanes)

    def check(self) -> None:
        if fault := self.engine.fault():
            cause = _FAULTS[fault >> 8].format(peer=self._peers.names[fault & 0xFF], timeout=self.timeout)
            if self._peers.blame is not None:
                raise self._peers.blame(PeerError(cause))
            raise PeerError(f"{cause}. Results since then are not sound; userbuffers.free() on every rank resets this.")

    def _quiesce(self) -> None:
        self.sender.drain()
        self._peers.all_gather(b"0")

    def free(self) -> None:
        self._quiesce()
        self.abandon()

    def abandon(self) -> None:
        """Without waiting for the peers, which only the host's memory allows."""
        plan.forget_all()
        for region in self._regions():
            region.free()

    def words(self) -> Control:
        return Control.from_buffer_copy(self._control.local[: ctypes.sizeof(Control)].cpu().numpy().tobytes())

    def _has_every_credit(self) -> bool:
        return all(lane.credits[peer] >= lane.epoch for lane in self.words().lanes for peer in ranks_after(self))

    def linger(self) -> None:
        """Before an exit, for a short while: a network fails the rank whose last credit finds this one gone."""
        if self._peers.heap is not None and not self.engine.fault():
            seconds = min(self.timeout(), _LINGER_SECONDS)
            if spin(lambda: self.engine.idle() and self._has_every_credit(), seconds):
                self._peers.heap.quiet()
                spin(self.engine.idle, seconds)

    def _grow(self, lane: _Lane, nbytes: int) -> None:
        plan.needs_tensors()
        plan.forget_all()
        old, lane.region = lane.region, None
        self._quiesce()
        if old is not None:
            nbytes = max(nbytes, len(old.local) * 5 // 4)
            self._retired.append(old) if lane.captured else old.free()
        try:
            lane.region, lane.captured = self._peers.allocate(max(1, -(-nbytes // _GRANULE)) * _GRANULE), False
        except Unavailable as error:
            remedy = "Free some memory, or set USERBUFFERS_TRANSPORT=process_group"
            raise Unavailable(f"The workspace cannot grow: {error}. {remedy}.") from error

    def _free_lane(self) -> int:
        index = next((i for i, lane in enumerate(self._lanes) if not lane.busy), len(self._lanes))
        if index == MAX_LANES:
            raise RuntimeError(f"{MAX_LANES} transfers are in flight at once. Wait for some before starting more.")
        if index == len(self._lanes):
            offset = Control.lanes.offset + index * ctypes.sizeof(Lane)
            words = [self.controls[p] + offset + Lane.credits.offset + 8 * self.aliases[p] for p in ranks_after(self)]
            self._lanes.append(_Lane(offset, words))
        return index

    def _busy_lanes(self) -> list[int]:
        return [i for i, lane in enumerate(self._lanes) if lane.busy]

    def _lease(self, nbytes: int) -> _Lane:
        self.check()
        plan.guarded(self._busy_lanes)
        index = self._free_lane()
        lane, capturing = self._lanes[index], self.engine.enter(self._lanes[index].offset)
        if lane.region is None or len(lane.region.local) < nbytes:
            if capturing:
                raise RuntimeError(
                    "The workspace cannot grow during graph capture. Run this size once before capturing."
                )
            self._grow(lane, nbytes)
        lane.busy, lane.captured = True, lane.captured or capturing
        plan.after_build(lambda: setattr(lane, "busy", False))
        return lane

    def reserve(self, nbytes: int) -> None:
        """Grow the next lane now, in one step, rather than as sizes come."""
        self._lease(nbytes).busy = False

    def open(self, shape: Sequence[int], dtype: torch.dtype, how: Push = AT_ONCE) -> "PeerRound":
        nbytes = self.size * math.prod(shape) * dtype.itemsize
        return PeerRound(self, self._lease(nbytes), (self.size, *shape), dtype, how)

    def maximum_(self, values: Tensor) -> None:
        plan.run(PeerTransport._maximum, self, (values,))

    def _maximum(self, tensors: tuple[Tensor]) -> tuple[()]:
        (values,), engine = tensors, self.sender
        few = values.dtype == torch.float32 and values.numel() <= _MOST_FOR_ONE_WARP
        if not (isinstance(engine, CudaEngine) and self.size > 1 and few):
            maximum_by_sharing(self, values)
            return ()
        lane = self._lease(self.size * values.nbytes)
        round = PeerRound(self, lane, (self.size, *values.shape), values.dtype, AT_ONCE)
        transfers = [round.transfer(peer, values, self.aliases[peer] * values.nbytes) for peer in ranks_after(self)]
        engine.maximum(round.lease, transfers, values, round.slots.data_ptr(), lane.credits)
        lane.busy = False
        return ()

    def exchange(
        self, sends: Messages, receives: Messages, room: Room | None = None, batched: bool = True
    ) -> Pending[None]:
        """Each rank's buffer holds what it receives, source by source."""
        starts, total = self._arrange(sends, receives, room)
        round = PeerRound(self, self._lease(total), (total,), torch.uint8, BESIDE)
        last, ends = {peer: i for i, (peer, _) in enumerate(sends)}, [start[self.rank] for start in starts]
        transfers = []
        # Each rank starts with its next neighbour, or all would share one GPU's inbound link.
        for i, (peer, tensor) in sorted(enumerate(sends), key=lambda each: (each[1][0] - self.rank) % self.size):
            transfers.append(round.transfer(peer, tensor, ends[peer], flagged=last[peer] == i))
            ends[peer] += padded_bytes(tensor)
            assert room is None or ends[peer] <= starts[peer][self.rank] + room.nbytes
        round.push(transfers)

        def finish() -> None:
            round.settle()
            round.wait({peer for peer, _ in receives})
            places = list(starts[self.rank])
            for peer, tensor in receives:
                tensor.view(-1).view(torch.uint8).copy_(round.slots[places[peer] : places[peer] + tensor.nbytes])
                places[peer] += padded_bytes(tensor)
            round.close()

        return Pending(finish)

    def _arrange(self, sends: Messages, receives: Messages, room: Room | None) -> tuple[list[list[int]], int]:
        """Where each source's messages start in each rank's buffer, and the largest buffer."""
        if room is not None:
            places = [0 if room.one_source else source * room.nbytes for source in range(self.size)]
            return [places] * self.size, places[-1] + room.nbytes
        lists = agreed_sizes(sends, receives, self._peers.names, self._peers.all_gather)
        starts = [list(itertools.accumulate(sizes, initial=0)) for sizes in lists]
        return starts, max(start[-1] for start in starts)


class PeerRound:
    def __init__(
        self, transport: PeerTransport, lane: _Lane, shape: Sequence[int], dtype: torch.dtype, how: Push
    ) -> None:
        assert lane.region is not None
        self._transport, self._engine, self._lane, self._how = transport, transport.engine, lane, how
        self._buffers, control = lane.region.addresses, transport.controls[transport.rank]
        self.slots = plan.fixed(lane.region.local)[: math.prod(shape) * dtype.itemsize].view(dtype).view(*shape)
        tag = zlib.crc32(f"{tuple(shape)}{dtype}".encode()) & 0xFFFF
        seconds = min(plan.guarded(transport.timeout), transport.longest_wait)
        self.lease = Lease(control + lane.offset, control, tag, int(seconds * 1e9))
        self._held: list[Tensor] = []
        self._last_push: object = None

    def transfer(self, peer: int, tensor: Tensor, offset: int, flagged: bool = True, awaited: int = 0) -> Transfer:
        alias, control = self._transport.aliases[peer], self._transport.controls[peer]
        flag = control + self._lane.offset + Lane.arrived.offset + 8 * alias if flagged else 0
        self._held.append(tensor)
        return tensor.data_ptr(), self._buffers[peer] + offset, tensor.nbytes, alias, peer, flag, control, awaited

    def push(self, transfers: list[Transfer], after: object = None, parts: int = 1, part_stride: int = 0) -> None:
        for first in range(0, len(transfers), MAX_RANKS):
            batch = transfers[first : first + MAX_RANKS]
            self._last_push = self._transport.sender.push(self.lease, batch, self._how, after, parts, part_stride)

    def _into_slots(self, messages: Messages) -> list[Transfer]:
        return [self.transfer(peer, t, self._transport.aliases[peer] * t.nbytes) for peer, t in messages]

    def deliver(self, messages: Messages) -> None:
        self.push(self._into_slots(messages))

    def deliver_as_counted(self, pieces: Tensor, gemm: Gemm, after: object) -> None:
        """Send each of `pieces`, [parts, owners, ...], once `gemm` has counted it. `after` marks the present point."""
        first, aliases, peers = pieces[0].unbind(), self._transport.aliases, ranks_after(self._transport)
        transfers = [
            self.transfer(p, first[p], aliases[p] * len(pieces) * first[p].nbytes, awaited=first[p].numel())
            for p in peers
        ]
        parts = len(pieces), pieces.nbytes // len(pieces)
        sends = self._transport.sender.for_gemm(transfers, self._how, *parts)
        gemm(sends, self._engine.sm_margin(self._how) if sends is None else 0)
        if sends is None:  # queued after what it waits for, since streams may share a hardware queue
            self._engine.hold_link(self.lease, peers[0], after)
            self.push(transfers, after, *parts)

    def share(self, shard: Tensor, in_order: bool = False) -> None:
        self.deliver([(peer, shard) for peer in ranks_after(self._transport, -1)])
        self.slots[self._transport.rank] = shard

    def share_by_gemm(self, shard: Tensor) -> Sends | None:
        """As `share`, but the next GEMM must make the sends, unless there are none because it could not. Otherwise it
        might take every SM before a push has any."""
        transfers = self._into_slots([(peer, shard) for peer in ranks_after(self._transport, -1)])
        if (sends := self._transport.sender.for_gemm(transfers, self._how._replace(copy_engine=False), 1, 0)) is None:
            self.push(transfers)
        self.slots[self._transport.rank] = shard
        return sends

    def wait(self, sources: Iterable[int], part: Part = WHOLE) -> None:
        if mask := sum(1 << source for source in sources):
            if mask.bit_count() == self._transport.size - 1 and self._engine.may_reorder():
                self._engine.join(self._last_push)  # so that not even a graph can queue this wait ahead of our sends
            self._engine.await_messages(self.lease, mask, part, self.slots.data_ptr(), self.slots.nbytes)

    def settle(self) -> None:
        """Order the current stream after the opening one and the pushes, which read the epoch and our tensors."""
        self._engine.enter(self._lane.offset)
        self._engine.join(self._last_push)
        self._last_push = None

    def close(self) -> None:
        self.settle()
        self._transport.sender.release(self.lease, self._lane.credits)
        self._held.clear()
        self._lane.busy = False
