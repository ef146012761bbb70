"""Memory shared by the processes of one host, and waiting on it.

It has no name in any file system: peers open it through /proc, which only the same user may, and it is gone with
the last process that maps it.
"""

import contextlib
import mmap
import os
import struct
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from userbuffers.errors import Unavailable
from userbuffers.peer.layout import Region

AllGather = Callable[[bytes], list[bytes]]

_OFFER = struct.Struct("ii16s")  # process, descriptor, and a random name that proves the file is the right one
_REASON_BYTES = 120

_fence_lock = threading.Lock()


def fence() -> None:
    """Python has no memory fence, but a lock's release followed by its acquire acts as a full one."""
    for _ in range(2):
        with _fence_lock:
            pass


def spin(ready: Callable[[], bool], seconds: float, hopeless: Callable[[], bool] = lambda: False) -> bool:
    """False at the deadline. There may be more ranks than cores, so it gives its own up as it waits."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited < 2e-3:
            os.sched_yield()
        elif waited > seconds or hopeless():
            return ready()
        else:
            time.sleep(min(waited / 20, 0.01))
    fence()
    return True


def all_succeed(all_gather: AllGather, failure: str | None) -> None:
    """Raise the first rank's failure on every rank."""
    reasons = all_gather((failure or "").encode()[:_REASON_BYTES].ljust(_REASON_BYTES))
    for rank, reason in enumerate(reasons):
        if reason.strip():
            raise Unavailable(f"on rank {rank} of the group, {reason.strip().decode(errors='replace')}")


class SharedMemory(NamedTuple):
    region: Region
    paths: list[str]  # each exists for as long as its rank lives and holds the memory


def share_host_memory(nbytes: int, rank: int, all_gather: AllGather) -> SharedMemory:
    """Collective. The memory starts as zeros."""
    name, descriptor, failure = os.urandom(8).hex(), -1, None
    try:
        descriptor = os.memfd_create(name)
        os.posix_fallocate(descriptor, 0, nbytes)  # a shortage shows here, and not as a SIGBUS later
    except (OSError, AttributeError) as error:
        failure = f"{nbytes} bytes of shared memory could not be had: {error}"
    offers = [_OFFER.unpack(offer) for offer in all_gather(_OFFER.pack(os.getpid(), descriptor, name.encode()))]
    paths = [f"/proc/{process}/fd/{number}" for process, number, _ in offers]
    mapped: list[torch.Tensor] = []

    def free() -> None:
        mapped.clear()
        with contextlib.suppress(OSError):
            os.close(descriptor)

    try:
        for path, (_, number, expected) in zip(paths, offers):
            if failure is None and number >= 0 and expected.decode() not in os.readlink(path):
                raise FileNotFoundError(path)
            if failure is None and number >= 0:
                with open(path, "r+b") as file, torch.inference_mode(False):
                    mapped.append(torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=torch.uint8))
    except (OSError, ValueError):
        failure = "a peer's memory is out of reach, as it is on another host or in another container"
    try:
        all_succeed(all_gather, failure)
    except Unavailable:
        free()
        raise
    return SharedMemory(Region(mapped[rank], [tensor.data_ptr() for tensor in mapped], free), paths)
