"""The control words, as csrc/common/flags.cuh lays them out, and the interface of what acts on them."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

MAX_RANKS = 32
MAX_PARTS = 8
MAX_LANES = 64
ONE_PART = 1 << 16  # what each part that lands adds to a stamp

_Word = ctypes.c_uint64


class Lane(ctypes.Structure):
    _fields_ = (
        ("epoch", _Word),
        ("stamp", _Word),
        ("arrived", _Word * MAX_RANKS),
        ("credits", _Word * MAX_RANKS),
        ("produced", _Word * MAX_RANKS * MAX_PARTS),
        ("pushed", _Word * MAX_RANKS * MAX_PARTS),
    )


class Health(ctypes.Structure):
    _fields_ = (("fault", _Word), ("host_copy", _Word), ("link_free", _Word))


class Control(ctypes.Structure):
    _fields_ = (("health", Health), ("lanes", Lane * MAX_LANES))


NEVER_SENT, OTHER_SHAPE, NEVER_FREED, NEVER_PRODUCED, GAVE_UP, EXITED = range(1, 7)  # no kernel can see the last


class Lease(NamedTuple):
    lane: int
    health: int
    tag: int
    timeout_ns: int


# As in csrc/common/types.h: from, to, bytes, sender, peer, flag, the peer's health, awaited elements.
Transfer = tuple[int, int, int, int, int, int, int, int]


class Sends(NamedTuple):
    """What a kernel sends. Its `Sending` in csrc/common/types.h is: parts, their stride, blocks, bytes per ns."""

    transfers: list[Transfer]
    sending: tuple[int, int, int, float]


class Part(NamedTuple):
    """One of the parts of a message, and the elements of it that this rank's GEMM must have written for itself."""

    number: int = 0
    parts: int = 1
    own: int = 0
    awaited: int = 0


WHOLE = Part()


class Region(NamedTuple):
    """An allocation of the same size on every rank."""

    local: Tensor  # bytes
    addresses: list[int]  # of each rank's, in this process; see arena.py for one that is not mapped
    free: Callable[[], None]  # collective, unless it is the host's memory
    exited: Callable[[int], bool] = lambda rank: False  # or has given its part up, where that can be seen


class Push(NamedTuple):
    """How messages travel."""

    beside: bool = False  # the math on the current stream, and so in order; otherwise all at once, on that stream
    copy_engine: bool | None = None  # for those that travel beside; None follows NVTE_AG_P2P_MULTI_ATOMIC
    blocks: int | None = None  # of a kernel that pushes


class Sender(Protocol):
    """The steps that write to a peer."""

    def by_kernel(self, how: Push) -> bool:
        """Whether such a push can send its messages in parts."""

    def push(
        self, lease: Lease, transfers: list[Transfer], how: Push, after: object, parts: int, part_stride: int
    ) -> object:
        """Returns what `join` takes."""

    def for_gemm(self, transfers: list[Transfer], how: Push, parts: int, part_stride: int) -> Sends | None:
        """In place of that push, if a GEMM's own kernel can make it."""

    def release(self, lease: Lease, credits: list[int]) -> None: ...

    def drain(self) -> None:
        """Wait until the device is idle, and all that it has sent has landed."""


class Engine(Sender, Protocol):
    """Runs the protocol's steps on one device. All but `fault`, `idle` and `drain` are in stream order."""

    device: torch.device

    def attach(self, control: Region) -> None: ...

    def fault(self) -> int:
        """The health word, as last seen."""

    def enter(self, lane: int) -> bool:
        """Order the current stream after the lane's last use. Returns whether a graph is being captured."""

    def mark(self) -> object:
        """The present point of the stream, for a push that must not wait for what follows it."""

    def on_link(self, after: object) -> AbstractContextManager[None]:
        """What is queued inside follows mark `after`, or the present point, on the stream of the pushes beside."""

    def announce(self, lease: Lease, peer: int, awaited: int) -> None:
        """Wait as a transfer does, then set the lane's `stamp` one part short of this lease's; after a fault, to 0."""

    def hold_link(self, lease: Lease, chunk: int, after: object) -> None:
        """Later pushes beside the math start once the GEMM that follows mark `after` counts `chunk`."""

    def beside_gemm(self, lease: Lease, chunk: int, after: object) -> AbstractContextManager[None]:
        """What is queued inside runs beside the GEMM that follows mark `after`, once that counts `chunk`."""

    def may_reorder(self) -> bool:
        """Whether streams might run in another order than they were filled in, as the branches of a graph do."""

    def sm_margin(self, how: Push) -> int:
        """The SMs that a kernel beside such pushes must leave free."""

    def await_messages(self, lease: Lease, sources: int, part: Part, buffer: int, nbytes: int) -> None: ...

    def add_produced(self, lease: Lease, part: int, chunk: int, elements: int) -> None:
        """For a GEMM that runs on the host. The kernel counts by itself."""

    def join(self, push: object) -> None:
        """Order the current stream after that push, and those before it."""

    def idle(self) -> bool:
        """Whether all that was queued has run."""
