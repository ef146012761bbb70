"""The ways that bytes travel between ranks, behind one interface."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from userbuffers import plan
from userbuffers.peer.layout import Push

T = TypeVar("T")
Messages = Sequence[tuple[int, Tensor]]  # (rank within the group, contiguous tensor of any dtype)

AT_ONCE, BESIDE = Push(), Push(beside=True)


class Pending(Generic[T]):
    """A transfer in flight. `wait` orders the current stream after it, and may be called again."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


class Room(NamedTuple):
    """What all ranks know of an exchange beforehand, so that they need not compare their messages."""

    nbytes: int  # that any rank sends to any other at most, with each message rounded up to 16
    one_source: bool = False  # no rank receives from two


class Round(Protocol):
    """Each rank sends each other one message, which lands in the slot of its sender.

    All ranks make the same calls, each with peers at the same distances from itself.
    """

    slots: Tensor  # [ranks, ...]; it may be used until `close`

    def share(self, shard: Tensor, in_order: bool = False) -> None:
        """Send one tensor to every rank, this one included. In order, the next rank's comes first."""

    def deliver(self, messages: Messages) -> None: ...

    def wait(self, sources: Iterable[int]) -> None:
        """Order the current stream after these ranks' messages."""

    def close(self) -> None:
        """Call it after the last use of `slots` is queued. Every message must have been waited for."""


class Transport(Protocol):
    """Transfers start after the work already on the current stream. Every call is collective."""

    name: str
    rank: int
    size: int
    levels: "Levels | None"

    def open(self, shape: Sequence[int], dtype: torch.dtype, how: Push = AT_ONCE) -> Round:
        """`shape` is one slot's, and is the same on every rank."""

    def exchange(
        self, sends: Messages, receives: Messages, room: Room | None = None, batched: bool = True
    ) -> Pending[None]:
        """Any messages, beside what follows. Two ranks' match in order. Leave the tensors alone until `wait`.
        In a plan it needs a `room`."""

    def maximum_(self, values: Tensor) -> None:
        """Replace contiguous FP32 values, which hold no NaN, by their maximum over the ranks."""


class Levels(NamedTuple):
    """A group on several hosts, as equal nodes that each share memory."""

    inside: Transport  # this rank's node
    between: Transport  # the ranks that have this one's place in their nodes


def maximum_by_sharing(transport: Transport, values: Tensor) -> None:
    round = transport.open(values.shape, values.dtype)
    round.share(values)
    round.wait(ranks_after(transport))
    plan.call(lambda slots, out: torch.amax(slots, 0, out=out), round.slots, values)
    round.close()


def ranks_after(transport: Transport, step: int = 1) -> list[int]:
    """The other ranks, going round from this one."""
    return [(transport.rank + step * distance) % transport.size for distance in range(1, transport.size)]
