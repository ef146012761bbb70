"""The transport that always works: NCCL or gloo, through torch.distributed."""

import contextlib
import copy
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from userbuffers import plan
from userbuffers._torch import all_gather_of
from userbuffers.bootstrap.gloo import time_left
from userbuffers.channel import HostChannel
from userbuffers.peer.layout import Push
from userbuffers.transports import AT_ONCE, Levels, Messages, Pending, Room, T, maximum_by_sharing, ranks_after
from userbuffers.transports.watch import watch_for


def _bytes(tensor: Tensor) -> Tensor:
    """gloo refuses FP8 dtypes, and no backend needs to know what it carries."""
    return tensor.view(-1).view(torch.uint8)


class Calls:
    """Calls of a process group, which end within its timeout, if need be in an error that names the rank at fault.

    gloo's are given the deadline. NCCL's are watched instead, since a wait with one would block the host.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, channel: HostChannel) -> None:
        self._group: Any = group
        self._blame, self._timeout, self._watch = channel.blame, channel.timeout, watch_for(group, device, channel)
        self.by_gloo = f"{device.type}:gloo" in dist.get_backend_config(group)

    def _timed(self, options: Any) -> Any:
        if self.by_gloo:  # or its thread would go on waiting, and hold the process up as it exits
            options.timeout = time_left(time.monotonic() + self._timeout())
        return options

    def _blaming(self, call: Callable[[], T]) -> T:
        if self._watch is not None:
            self._watch.check()  # its communicators must not be used while they are aborted
        try:
            return call()
        except RuntimeError as error:
            if not (self.by_gloo or isinstance(error, dist.DistError)):
                raise
            if self._watch is not None:
                self._watch.give_up(str(error))
            raise self._blame(error) from error

    def _watched(self, outputs: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._watch is None else self._watch.over(outputs)

    def _await(self, wait: Callable[[], object], watched: contextlib.AbstractContextManager[None]) -> None:
        with watched:
            self._blaming(wait)

    def start(self, call: Callable[[], list[Any]], inputs: Sequence[Tensor], outputs: list[Tensor]) -> Pending[None]:
        """`call` returns its works. The tensors are kept out of the allocator's hands until those are over."""
        watched = self._watched(outputs)
        works = self._blaming(call)

        def wait(_held: object = inputs) -> None:
            deadline = time.monotonic() + self._timeout()
            for work in works:
                work.wait(time_left(deadline)) if self.by_gloo else work.wait()

        return Pending(lambda: self._await(wait, watched))

    def all_gather(self, out: Tensor, shard: Tensor) -> Pending[None]:
        options = self._timed(dist.distributed_c10d.AllgatherOptions())
        return self.start(lambda: [all_gather_of(self._group)(_bytes(out), _bytes(shard), options)], [shard], [out])

    def all_reduce_(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> None:
        """In the values' own dtype."""
        if not self.by_gloo:
            return self._await(lambda: dist.all_reduce(values, operation, self._group), self._watched([values]))
        options = self._timed(dist.AllreduceOptions())
        options.reduceOp = operation
        real = torch.view_as_real(values) if values.is_complex() else values
        self.start(lambda: [self._group.allreduce([real], options)], [], [values]).wait()


class ProcessGroupTransport:
    name = "process_group"
    levels: Levels | None = None

    def __init__(self, group: dist.ProcessGroup, device: torch.device, channel: HostChannel) -> None:
        self._group, self.device, self._calls = group, device, Calls(group, device, channel)
        self.rank, self.size = group.rank(), group.size()
        # NCCL connects at its first call, which needs every rank.
        self.all_gather(torch.empty(self.size, device=device), torch.zeros(1, device=device)).wait()

    def exchange(
        self, sends: Messages, receives: Messages, room: Room | None = None, batched: bool = True
    ) -> Pending[None]:
        started: list[Pending[None]] = []  # by the run of a plan that is under way
        plan.call(lambda *messages: started.append(self._start(*messages)), sends, receives, batched)
        return Pending(lambda: plan.call(lambda *_held: started.pop().wait(), sends, receives))

    def _start(self, sends: Messages, receives: Messages, batched: bool) -> Pending[None]:
        if self._calls.by_gloo and any(tensor.is_cuda for _, tensor in (*sends, *receives)):
            return self._exchange_through_host(sends, receives)
        outgoing = [(dist.isend, peer, _bytes(tensor)) for peer, tensor in sends if tensor.numel()]
        incoming = [(dist.irecv, peer, _bytes(tensor)) for peer, tensor in receives if tensor.numel()]
        calls: list[Any] = sorted(outgoing + incoming, key=lambda call: self._turn(call[1], call[0] is dist.isend))
        tensors = [data for *_, data in outgoing], [data for *_, data in incoming]
        if batched and calls:
            operations = [dist.P2POp(call, data, group=self._group, group_peer=peer) for call, peer, data in calls]
            return self._calls.start(lambda: dist.batch_isend_irecv(operations), *tensors)
        group = self._group
        return self._calls.start(
            lambda: [call(data, dist.get_global_rank(group, peer), group) for call, peer, data in calls], *tensors
        )

    def _turn(self, peer: int, sending: bool) -> tuple[int, ...]:
        """Unbatched NCCL calls block, so all ranks take messages in one order. In it, half of a ring sends at once."""
        source, target = (self.rank, peer) if sending else (peer, self.rank)
        distance = (target - source) % self.size
        return distance, source // distance % 2, source

    def _exchange_through_host(self, sends: Messages, receives: Messages) -> Pending[None]:
        """gloo's point-to-point calls read host memory only."""
        staged = [(peer, torch.empty_like(tensor, device="cpu")) for peer, tensor in receives]
        arriving = self.exchange([(peer, tensor.cpu()) for peer, tensor in sends], staged)

        def finish() -> None:
            arriving.wait()
            for (_, tensor), (_, arrived) in zip(receives, staged):
                tensor.copy_(arrived)

        return Pending(finish)

    def open(self, shape: Sequence[int], dtype: torch.dtype, how: Push = AT_ONCE) -> "ProcessGroupRound":
        return ProcessGroupRound(self, plan.empty((self.size, *shape), dtype, self.device))

    def all_gather(self, out: Tensor, shard: Tensor) -> Pending[None]:
        return self._calls.all_gather(out, shard) if shard.numel() else Pending(lambda: None)

    def maximum_(self, values: Tensor) -> None:
        plan.call(self._calls.all_reduce_, values, dist.ReduceOp.MAX)


class Subgroup:
    """Some ranks of a group, by messages in pairs: only the whole job could make them a process group of their own."""

    name = "process_group"
    levels: Levels | None = None

    def __init__(self, whole: ProcessGroupTransport, members: Sequence[int]) -> None:
        self._whole, self._members = copy.copy(whole), members  # which will hold this, and a cycle would keep memory
        self.rank, self.size = members.index(whole.rank), len(members)

    def exchange(
        self, sends: Messages, receives: Messages, room: Room | None = None, batched: bool = True
    ) -> Pending[None]:
        sends, receives = ([(self._members[peer], tensor) for peer, tensor in side] for side in (sends, receives))
        return self._whole.exchange(sends, receives, room, batched)

    def open(self, shape: Sequence[int], dtype: torch.dtype, how: Push = AT_ONCE) -> "ProcessGroupRound":
        return ProcessGroupRound(self, plan.empty((self.size, *shape), dtype, self._whole.device))

    def all_gather(self, out: Tensor, shard: Tensor) -> Pending[None]:
        out[self.rank], peers = shard, ranks_after(self)
        return self.exchange([(peer, shard) for peer in peers], [(peer, out[peer]) for peer in peers])

    def maximum_(self, values: Tensor) -> None:
        maximum_by_sharing(self, values)


class _Arrivals:
    """What a round has in flight. It holds no slots, so a plan can keep it for all its runs."""

    def __init__(self, transport: ProcessGroupTransport | Subgroup) -> None:
        self._transport, self._pending = transport, dict[int, Pending[None]]()

    def gather(self, slots: Tensor, shard: Tensor) -> None:
        self._pending = dict.fromkeys(range(len(slots)), self._transport.all_gather(slots, shard))

    def exchange(self, sends: Messages, receives: Messages) -> None:
        self._pending |= dict.fromkeys((source for source, _ in receives), self._transport.exchange(sends, receives))

    def wait(self, sources: Iterable[int]) -> None:
        for source in sources:
            self._pending[source].wait()

    def close(self) -> None:
        self.wait(self._pending)  # for the sends
        self._pending = {}


class ProcessGroupRound:
    def __init__(self, transport: ProcessGroupTransport | Subgroup, slots: Tensor) -> None:
        self._transport, self.slots, self._arrivals = transport, slots, _Arrivals(transport)

    def share(self, shard: Tensor, in_order: bool = False) -> None:
        if not in_order and self._transport.size > 1:  # with no peer, nothing would wait for the gather
            return plan.call(self._arrivals.gather, self.slots, shard)
        for peer in ranks_after(self._transport, -1):
            self.deliver([(peer, shard)])
        self.slots[self._transport.rank] = shard

    def deliver(self, messages: Messages) -> None:
        sources = [(2 * self._transport.rank - peer) % self._transport.size for peer, _ in messages]
        plan.call(self._arrivals.exchange, messages, [(source, self.slots[source]) for source in sources])

    def wait(self, sources: Iterable[int]) -> None:
        plan.call(self._arrivals.wait, list(sources))

    def close(self) -> None:
        plan.call(self._arrivals.close)
