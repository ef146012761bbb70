"""UB_TIMEOUT for NCCL, whose kernels have no deadline, while the host that queued them may be waiting for the GPU.

A stream counts in pinned memory as it begins and ends each wait, also under graph replay. Threads read the counts,
and abort the group's communicators once a wait is overdue. An aborted kernel leaves anything in its output, so the
stream then fills that with NaN. The threads make no other CUDA call, which could end a graph capture.
"""

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from userbuffers import native, settings
from userbuffers.bootstrap.torch_group import TorchGroup
from userbuffers.errors import PeerError

_POLL_SECONDS = 0.2
# An aborted kernel may pass its garbage on, and so complete a peer's. That peer must have given up by then.
_NOTICE_SECONDS = 1.0
_GIVEN_UP = "userbuffers/ranks that gave up"


class _Words(ctypes.Structure):
    """As `Watch` in csrc/userbuffers/watch.cu."""

    _fields_ = (("begun", ctypes.c_uint64), ("ended", ctypes.c_uint64), ("given_up", ctypes.c_uint64))


def _in_background(function: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="userbuffers watch", daemon=True)
    thread.start()
    return thread


class Watch:
    def __init__(self, group: Any, device: torch.device, blame: Callable[[Exception], Exception]) -> None:
        backend = group._get_backend(device)
        self._nccl, self._store = getattr(backend, "wrapped_pg", backend), group.get_group_store()
        self._earlier = self._store.add(_GIVEN_UP, 0)  # of a destroyed group with the same name
        self._device, self._blame = device, blame
        self._address = native.kernels.new_watch(device.index)
        self._words = _Words.from_address(self._address)
        self._cause: str | None = None
        self._lock, self._over = threading.Lock(), threading.Event()
        # Apart, since the store's host may be the rank that has stalled.
        self._guards = [_in_background(self._keep_deadline), _in_background(self._listen, TorchGroup(group).ended)]

    def over(self, outputs: Sequence[Tensor]) -> contextlib.AbstractContextManager[None]:
        """Call it before queueing the transfers that fill `outputs`, and enter it around the stream's wait for them."""
        # A graph may run its branches in turn, and a count beside a kernel that never ends would then never be made.
        if capturing := torch.cuda.is_current_stream_capturing():
            native.kernels.begin_wait(self._address, native.queue(self._device.index))
        return self._waiting(outputs, begun=capturing)

    @contextlib.contextmanager
    def _waiting(self, outputs: Sequence[Tensor], begun: bool) -> Iterator[None]:
        queue = native.queue(self._device.index)
        if not begun:
            native.kernels.begin_wait(self._address, queue)
        try:
            yield
        finally:
            native.kernels.end_wait(self._address, [(output.data_ptr(), output.nbytes) for output in outputs], queue)

    def _keep_deadline(self) -> None:
        waited_for, since = None, 0.0
        while not self._over.wait(_POLL_SECONDS):
            ended = self._words.ended
            if self._words.begun == ended:
                waited_for = None
            elif waited_for != ended:
                waited_for, since = ended, time.monotonic()
            # torch's watchdog ends the process a minute after it has seen an error, whatever UB_TIMEOUT says.
            elif (error := self._nccl.get_error().name) != "SUCCESS":
                self.give_up(f"the process group reports {error}")
            elif time.monotonic() - since > settings.TIMEOUT():  # read here, since a replay runs no Python
                self.give_up("NCCL did not finish it")

    def _listen(self, destroyed: Callable[[], bool]) -> None:
        """Between waits too: a rank that comes late would find an aborted peer's garbage ready, and not wait at all."""
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            while not self._over.wait(_POLL_SECONDS) and not destroyed():
                if self._store.add(_GIVEN_UP, 0) > self._earlier:
                    self.give_up("another rank gave up waiting for NCCL")

    def give_up(self, cause: str) -> None:
        with self._lock:
            if self._over.is_set():
                return
            self._cause, self._words.given_up = cause, 1
            self._over.set()
        _in_background(self._tell)
        _in_background(self._abort)

    def _abort(self) -> None:
        time.sleep(_NOTICE_SECONDS)
        self._nccl.abort()  # frees the GPU at once, but may then wait for a lost peer, or for graphs to be deleted

    def _tell(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.add(_GIVEN_UP, 1)

    def check(self) -> None:
        if self._cause is not None:
            raise self._blame(PeerError(self._cause))

    def drain(self) -> None:
        torch.cuda.synchronize(self._device)

    def close(self) -> None:
        """The words stay, since queued kernels and graphs hold their address."""
        self._over.set()
        for guard in self._guards:  # one that destroyed the group as the interpreter ends would abort the process
            guard.join(_NOTICE_SECONDS)


watches: dict[dist.ProcessGroup | None, Watch] = {}  # a workspace closes its group's


def watch_for(group: dist.ProcessGroup, device: torch.device, blame: Callable[[Exception], Exception]) -> Watch | None:
    """Local. None unless NCCL carries this device's tensors, and our kernels run there."""
    if device.type != "cuda" or "cuda:nccl" not in dist.get_backend_config(group):
        return None
    if group not in watches and native.missing(device.index) is None:
        watches[group] = Watch(group, device, blame)
    return watches.get(group)
