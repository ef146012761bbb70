"""The transport that always works: NCCL or gloo, through torch.distributed."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from userbuffers.peer.layout import Push
from userbuffers.transports import AT_ONCE, Messages, Pending, ranks_after


def _bytes(tensor: Tensor) -> Tensor:
    """gloo refuses FP8 dtypes, and no backend needs to know what it carries."""
    return tensor.view(-1).view(torch.uint8)


def _pending(works: Iterable[Any], *held: object) -> Pending[None]:
    """`held` keeps buffers out of the allocator's hands until the transfer is over."""

    def finish(_held: object = held) -> None:
        for work in works:
            work.wait()

    return Pending(finish)


class ProcessGroupTransport:
    name = "process_group"

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device
        self.rank, self.size = group.rank(), group.size()
        self._sends_from_gpu = "cuda:gloo" not in dist.get_backend_config(group)
        # NCCL connects at its first call, which needs every rank.
        self.all_gather(torch.empty(self.size, device=device), torch.zeros(1, device=device)).wait()

    def exchange(self, sends: Messages, receives: Messages, *, batched: bool = True) -> Pending[None]:
        if not self._sends_from_gpu and any(tensor.is_cuda for _, tensor in (*sends, *receives)):
            return self._exchange_through_host(sends, receives)
        outgoing = [(dist.isend, peer, _bytes(tensor)) for peer, tensor in sends if tensor.numel()]
        incoming = [(dist.irecv, peer, _bytes(tensor)) for peer, tensor in receives if tensor.numel()]
        calls: list[Any] = sorted(outgoing + incoming, key=lambda call: self._turn(call[1], call[0] is dist.isend))
        if batched and calls:
            operations = [dist.P2POp(call, data, group=self._group, group_peer=peer) for call, peer, data in calls]
            return _pending(dist.batch_isend_irecv(operations), calls)
        works = [call(data, dist.get_global_rank(self._group, peer), self._group) for call, peer, data in calls]
        return _pending(works, calls)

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
            for (_, tensor), (_, copy) in zip(receives, staged):
                tensor.copy_(copy)

        return Pending(finish)

    def open(self, shape: Sequence[int], dtype: torch.dtype, how: Push = AT_ONCE) -> "ProcessGroupRound":
        return ProcessGroupRound(self, torch.empty((self.size, *shape), dtype=dtype, device=self._device))

    def all_gather(self, out: Tensor, shard: Tensor) -> Pending[None]:
        if not shard.numel():
            return _pending([])
        return _pending([self._group._allgather_base(_bytes(out), _bytes(shard))], out, shard)

    def maximum_(self, values: Tensor) -> None:
        dist.all_reduce(values, dist.ReduceOp.MAX, self._group)


class ProcessGroupRound:
    def __init__(self, transport: ProcessGroupTransport, slots: Tensor) -> None:
        self._transport, self.slots = transport, slots
        self._arriving: dict[int, Pending[None]] = {}

    def share(self, shard: Tensor, in_order: bool = False) -> None:
        if not in_order:
            self._arriving = dict.fromkeys(range(len(self.slots)), self._transport.all_gather(self.slots, shard))
            return
        for peer in ranks_after(self._transport, -1):
            self.deliver([(peer, shard)])
        self.slots[self._transport.rank] = shard

    def deliver(self, messages: Messages) -> None:
        sources = [(2 * self._transport.rank - peer) % self._transport.size for peer, _ in messages]
        pending = self._transport.exchange(messages, [(source, self.slots[source]) for source in sources])
        self._arriving |= dict.fromkeys(sources, pending)

    def wait(self, sources: Iterable[int]) -> None:
        for source in sources:
            self._arriving[source].wait()

    def close(self) -> None:
        self.wait(self._arriving)  # for the sends, and for a group of one
        self._arriving = {}
