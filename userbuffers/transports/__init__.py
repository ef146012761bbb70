"""The ways that bytes travel between ranks, behind one interface."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")
Messages = Sequence[tuple[int, Tensor]]  # (rank within the group, contiguous tensor of any dtype)


class Pending(Generic[T]):
    """A transfer in flight. `wait` orders the current stream after it, and may be called again."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        if self._finish is not None:
            self._result, self._finish = self._finish(), None
        return self._result


class Transport(Protocol):
    """Transfers start after the work already on the current stream, and run beside what follows."""

    name: str

    def exchange(self, sends: Messages, receives: Messages, *, batched: bool = True) -> Pending[None]:
        """Messages between two ranks match in order. Leave the tensors alone until `wait`."""

    def all_gather(self, out: Tensor, shard: Tensor) -> Pending[None]:
        """Fill `out` with every rank's shard, in rank order."""

    def maximum_(self, values: Tensor) -> None:
        """Replace FP32 values, which hold no NaN, by their maximum over the ranks."""
