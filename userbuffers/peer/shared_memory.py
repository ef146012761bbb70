"""Memory shared by the processes of one host, and waiting on it.

It has no name in any file system: peers open it through /proc, which only the same user may, and it is gone with
the last process that maps it.
"""

import errno
import hashlib
import mmap
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from userbuffers import settings
from userbuffers.errors import Unavailable
from userbuffers.peer.layout import Region

AllGather = Callable[[bytes], list[bytes]]

_OFFER = struct.Struct("ii16s")  # process, descriptor, and a random name that proves the file is the right one
_REASON_BYTES = 2000  # one may end with the command to rebuild

_fence_lock = threading.Lock()


def fence() -> None:
    """Python has no memory fence, but a lock's release followed by its acquire acts as a full one."""
    with _fence_lock:
        pass
    with _fence_lock:
        pass


def spin(ready: Callable[[], bool], seconds: float, hopeless: Callable[[], object] = lambda: False) -> bool:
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
    if not any(failed[0] for failed in all_gather(bytes([failure is not None]))):
        return
    reasons = all_gather((failure or "").encode()[:_REASON_BYTES].ljust(_REASON_BYTES))
    for rank, reason in enumerate(reasons):
        if reason.strip():
            raise Unavailable(f"on rank {rank} of the group, {reason.strip().decode(errors='replace')}")


def host_identity() -> bytes:
    """Equal for the processes that can see each other in /proc."""
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        machine = os.uname().nodename
    return hashlib.sha256(os.fsencode(f"{machine} {settings.HOST_ID()}")).digest()[:16]


def _map(path: str, name: str, nbytes: int) -> torch.Tensor:
    if name not in os.readlink(path):
        raise FileNotFoundError(errno.ENOENT, "it is on another host or in another container")
    with open(path, "r+b") as file, torch.inference_mode(False):
        return torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=torch.uint8)


def share_host_memory(nbytes: int, rank: int, node_ranks: Sequence[int], all_gather: AllGather) -> Region:
    """Collective over the group, whose ranks each map their own node's memory. It starts as zeros."""
    name, descriptors, failure = os.urandom(8).hex(), [], None
    try:
        descriptors.append(os.memfd_create(name))
        os.posix_fallocate(descriptors[0], 0, nbytes)  # a shortage shows here, and not as a SIGBUS later
    except (OSError, AttributeError) as error:
        failure = f"{nbytes} bytes of shared memory could not be had: {error}"
    mapped: list[torch.Tensor] = []

    def free() -> None:
        mapped.clear()
        while descriptors:
            os.close(descriptors.pop())

    try:
        everyone = all_gather(_OFFER.pack(os.getpid(), -1 if failure else descriptors[0], name.encode()))
        offers = [_OFFER.unpack(everyone[member]) for member in node_ranks]
        paths = [f"/proc/{process}/fd/{number}" for process, number, _ in offers]
        if all(number >= 0 for _, number, _ in offers):
            try:
                mapped += [_map(path, expected.decode(), nbytes) for path, (_, _, expected) in zip(paths, offers)]
            except OSError as error:
                failure = f"a peer's shared memory could not be mapped: {error.strerror}"
        all_succeed(all_gather, failure)
    except BaseException:
        free()
        raise

    def exited(member: int) -> bool:
        return not os.path.exists(paths[member])

    return Region(mapped[node_ranks.index(rank)], [tensor.data_ptr() for tensor in mapped], free, exited)
