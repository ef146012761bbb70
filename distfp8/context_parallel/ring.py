"""Each rank keeps its queries, and the keys and values that they see come to it, a step ahead of the math."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8 import settings
from distfp8.context_parallel.schedule import RingStep, Schedule
from distfp8.kernels.attention.merge import Partial, accumulator_dtype, added, partial_dtype
from distfp8.kernels.attention.primitive import AnySegments, attend_backward_onto, attend_onto, completed
from distfp8.kernels.attention.task import Gradients, Softmax, Window
from userbuffers.transports import Messages, Pending, Room, Transport


def blank(like: Tensor, tokens: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty((len(like), tokens, *like.shape[2:]), dtype=dtype)


def bytes_of(like: Tensor, tokens: int, heads: int, dtype: torch.dtype | None = None) -> int:
    """The room that a message of so many tokens and heads takes."""
    return -(-len(like) * tokens * heads * like.shape[3] * (dtype or like.dtype).itemsize // 16) * 16


def exchange(transport: Transport, sends: Messages, receives: Messages, room: Room) -> Pending[None]:
    """Collective, even with nothing to send or receive."""
    outgoing = [(peer, tensor.contiguous()) for peer, tensor in sends if tensor.numel()]
    incoming = [(peer, tensor) for peer, tensor in receives if tensor.numel()]
    return transport.exchange(outgoing, incoming, room, settings.BATCH_MHA_P2P_COMM() is not False)


class Ring(NamedTuple):
    schedule: Schedule
    transport: Transport | None  # None for a rank that is alone

    @staticmethod
    def alone(segments: AnySegments, window: Window) -> "Ring":
        return Ring(Schedule(window, segments, [], False), None)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, softmax: Softmax) -> Partial:
        window, blocks = self.schedule.window, self._blocks([k, v])
        next(blocks)
        own, softmax = self._softmaxes(softmax)
        total = attend_onto(None, q, k, v, self.schedule.own, window, own)
        for number, (step, (keys, values)) in enumerate(zip(self.schedule.steps, blocks)):
            total = attend_onto(total, q, keys, values, step.segments, window, softmax.forked(f"step {number}"))
        return total or Partial.empty(q, v)

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Partial, softmax: Softmax) -> Gradients:
        """A block's gradients go home during the next step, and are added there in FP32, in the order of the steps."""
        window, blocks = self.schedule.window, self._blocks([k, v])
        next(blocks)
        own, softmax = self._softmaxes(softmax)
        dq, *first = attend_backward_onto((None,) * 3, grad, q, k, v, result, self.schedule.own, window, own)
        # A block of all ranks' keys takes several calls, so its gradients are sums already.
        dtype = accumulator_dtype(k) if self.schedule.at_once else partial_dtype(k, softmax)
        returning = Pending(lambda: first)
        for number, (step, (keys, values)) in enumerate(zip(self.schedule.steps, blocks)):
            dq, *shares = attend_backward_onto(
                (dq, None, None), grad, q, keys, values, result, step.segments, window, softmax.forked(f"step {number}")
            )
            returning = self._send_home(step, shares, returning.wait(), [k, v], dtype)
        dk, dv = returning.wait()
        return completed((dq, dk, dv), q, k, v)

    def _softmaxes(self, softmax: Softmax) -> tuple[Softmax, Softmax]:
        return softmax.among_steps() if self.schedule.steps else (softmax, softmax)

    def _blocks(self, own: list[Tensor]) -> Iterator[Sequence[Tensor]]:
        """This rank's tensors, then each step's. The next are on their way while the caller computes."""
        block: Sequence[Tensor] = own
        for step in self.schedule.steps:
            arriving = self._fetch(step, own)
            yield block
            block = arriving.wait()
        yield block

    def _room(self, own: list[Tensor], dtype: torch.dtype | None = None) -> Room:
        most = self.schedule.most_keys
        return Room(sum(bytes_of(each, most, each.shape[2], dtype) for each in own), not self.schedule.at_once)

    def _fetch(self, step: RingStep, own: list[Tensor]) -> Pending[Sequence[Tensor]]:
        """What the tensors hold is no concern of the exchange. Dimension 1 is their tokens."""
        assert self.transport is not None
        incoming = [[blank(tensor, rows.count) for tensor in own] for _, rows in step.receives]
        transfer = exchange(
            self.transport,
            [(peer, rows.take(tensor)) for peer, rows in step.sends for tensor in own],
            [(peer, tensor) for (peer, _), tensors in zip(step.receives, incoming) for tensor in tensors],
            self._room(own),
        )

        def finish() -> Sequence[Tensor]:
            transfer.wait()
            if len(incoming) == 1:
                return incoming[0]
            block = [blank(tensor, sum(rows.count for _, rows in step.receives)) for tensor in own]
            for (_, rows), tensors in zip(step.receives, incoming):
                for whole, part in zip(block, tensors):
                    rows.put(whole, part)
            return block

        return Pending(finish)

    def _send_home(
        self,
        step: RingStep,
        shares: list[Tensor | None],
        sums: list[Tensor | None],
        own: list[Tensor],
        dtype: torch.dtype,
    ) -> Pending[list[Tensor | None]]:
        assert self.transport is not None
        incoming = [(peer, i, rows, blank(own[i], rows.count, dtype)) for peer, rows in step.sends for i in range(2)]
        transfer = exchange(
            self.transport,
            [
                (peer, rows.take(share).to(dtype))
                for peer, rows in step.receives
                for share in shares
                if share is not None
            ],
            [(peer, part) for peer, _, _, part in incoming],
            self._room(own, dtype),
        )

        def finish() -> list[Tensor | None]:
            transfer.wait()
            for _, i, rows, part in incoming:
                sums[i] = added(sums[i], part, rows, own[i])
            return sums

        return Pending(finish)
