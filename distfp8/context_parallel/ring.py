"""Each rank keeps its queries, and the keys and values that they see come to it, a step ahead of the math."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8 import settings
from distfp8.context_parallel.schedule import RingStep, Route, Schedule
from distfp8.kernels.attention.merge import Partial, accumulator_dtype, added, partial_dtype
from distfp8.kernels.attention.primitive import AnySegments, attend_backward_onto, attend_onto, completed
from distfp8.kernels.attention.task import Gradients, Softmax, Window
from userbuffers.transports import Messages, Pending, Room, Transport

Sums = list[Tensor | None]  # of the keys' and the values' gradients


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

    def _swap(
        self, sends: Route, given: Sequence[Any], receives: Route, own: list[Tensor], dtype: torch.dtype | None = None
    ) -> tuple[Pending[None], list[list[Tensor]]]:
        """Sends rows of `given`, in `dtype` if there is one. For each of `receives`, tensors like `own` arrive.

        What the tensors hold is no concern of the exchange. Dimension 1 is their tokens.
        """
        assert self.transport is not None
        incoming = [[blank(tensor, rows.count, dtype) for tensor in own] for _, rows in receives]
        taken = ((peer, rows.take(tensor)) for peer, rows in sends for tensor in given if tensor is not None)
        outgoing = [(peer, part if dtype is None else part.to(dtype)) for peer, part in taken]
        places = [(peer, part) for (peer, _), parts in zip(receives, incoming) for part in parts]
        nbytes = sum(bytes_of(each, self.schedule.most_keys, each.shape[2], dtype) for each in own)
        return exchange(self.transport, outgoing, places, Room(nbytes, not self.schedule.at_once)), incoming

    def _fetch(self, step: RingStep, own: list[Tensor]) -> Pending[Sequence[Tensor]]:
        transfer, incoming = self._swap(step.sends, own, step.receives, own)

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
        self, step: RingStep, shares: Sums, sums: Sums, own: list[Tensor], dtype: torch.dtype
    ) -> Pending[Sums]:
        transfer, incoming = self._swap(step.receives, shares, step.sends, own, dtype)

        def finish() -> Sums:
            transfer.wait()
            for (_, rows), parts in zip(step.sends, incoming):
                for i, part in enumerate(parts):
                    sums[i] = added(sums[i], part, rows, own[i])
            return sums

        return Pending(finish)
