"""A deadline for NCCL, whose kernels have none, while the host that queued them may be waiting for the GPU.

A stream counts in pinned memory as it begins and ends each wait, also under graph replay. Threads read the counts,
and abort the group's communicators once a wait is overdue. An aborted kernel leaves anything in its output, so the
stream then fills that with NaN. The threads make no other CUDA call, which could end a graph capture.
"""

import contextlib
import ctypes
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from userbuffers import native
from userbuffers._torch import backend_of
from userbuffers.channel import HostChannel
from userbuffers.errors import PeerError
from userbuffers.transports.alarm import POLL_SECONDS, Alarm, in_background

# An aborted kernel may pass its garbage on, and so complete a peer's. That peer must have given up by then.
_NOTICE_SECONDS = 1.0


class _Words(ctypes.Structure):
    """As `Watch` in csrc/userbuffers/watch.cu."""

    _fields_ = (("begun", ctypes.c_uint64), ("ended", ctypes.c_uint64), ("given_up", ctypes.c_uint64))


class Watch:
    def __init__(self, group: Any, device: torch.device, channel: HostChannel) -> None:
        self._nccl = backend_of(group, device)
        self._device, self._blame, self._timeout = device, channel.blame, channel.timeout
        self._address = native.kernels.new_watch(device.index)
        self._words = _Words.from_address(self._address)
        self._cause: str | None = None
        self._lock, self._over = threading.Lock(), threading.Event()
        # Between waits too: a rank that comes late would find an aborted peer's garbage ready, and not wait at all.
        self._alarm = Alarm(group)
        self._alarm.listen(lambda: self.give_up("another rank gave up waiting for NCCL"))
        self._guard = in_background(self._keep_deadline)  # apart, since the store's host may be the rank that stalls

    def over(self, outputs: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        """Call it before queueing the transfers that fill `outputs`, and enter it around the stream's wait for them."""
        # A graph may run its branches in turn, and a count beside a kernel that never ends would then never be made.
        if capturing := torch.cuda.is_current_stream_capturing():
            native.kernels.begin_wait(self._address, native.stream(self._device.index))
        return self._waiting(outputs, begun=capturing)

    @contextlib.contextmanager
    def _waiting(self, outputs: Sequence[Tensor], begun: bool) -> Iterator[None]:
        stream = native.stream(self._device.index)
        if not begun:
            native.kernels.begin_wait(self._address, stream)
        try:
            yield
        finally:
            native.kernels.end_wait(self._address, [(output.data_ptr(), output.nbytes) for output in outputs], stream)

    def _keep_deadline(self) -> None:
        waited_for, since = None, 0.0
        while not self._over.wait(POLL_SECONDS):
            ended = self._words.ended
            if self._words.begun == ended:
                waited_for = None
            elif waited_for != ended:
                waited_for, since = ended, time.monotonic()
            # torch's watchdog ends the process a minute after it has seen an error, whatever our timeout.
            elif (error := self._nccl.get_error().name) != "SUCCESS":
                self.give_up(f"the process group reports {error}")
            elif time.monotonic() - since > self._timeout():  # read here, since a replay runs no Python
                self.give_up("NCCL did not finish it")

    def give_up(self, cause: str) -> None:
        with self._lock:
            if self._over.is_set():
                return
            self._cause, self._words.given_up = cause, 1
            self._over.set()
        in_background(self._alarm.sound)
        in_background(self._abort)

    def _abort(self) -> None:
        time.sleep(_NOTICE_SECONDS)
        self._nccl.abort()  # frees the GPU at once, but may then wait for a lost peer, or for graphs to be deleted

    def check(self) -> None:
        if self._cause is not None:
            raise self._blame(PeerError(self._cause))

    def drain(self) -> None:
        torch.cuda.synchronize(self._device)

    def close(self) -> None:
        """The words stay, since queued kernels and graphs hold their address."""
        self._over.set()
        # A thread that destroyed the group as the interpreter ends would abort the process.
        self._guard.join(_NOTICE_SECONDS)
        self._alarm.close()


watches: dict[dist.ProcessGroup | None, Watch] = {}  # a workspace closes its group's


def watch_for(group: dist.ProcessGroup, device: torch.device, channel: HostChannel) -> Watch | None:
    """Local. None unless NCCL carries this device's tensors, and our kernels run there."""
    if device.type != "cuda" or "cuda:nccl" not in dist.get_backend_config(group):
        return None
    if group not in watches and native.missing(device.index) is None:
        watches[group] = Watch(group, device, channel)
    return watches.get(group)
