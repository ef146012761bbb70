"""Starting NVSHMEM, which a process does once, with every rank that it will ever reach.

NVSHMEM's own collectives have no deadline. So the ranks first agree that each is fit to start, and then watch the
start from outside. It is never finalised, since that would wait for ranks that may have died.
"""

import collections
import contextlib
import ctypes
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from userbuffers import build, native, settings
from userbuffers.bootstrap import Bootstrap
from userbuffers.bootstrap.mpi import MpiGroup
from userbuffers.channel import HostChannel
from userbuffers.errors import Unavailable
from userbuffers.peer.arena import Arena
from userbuffers.peer.cuda import gpus_of
from userbuffers.peer.nvshmem import NvshmemHeap
from userbuffers.peer.shared_memory import AllGather, all_succeed, spin
from userbuffers.timeout import NO_GROUP, Timeout

_UNIQUE_ID_BYTES = 128
_OWN_BYTES = 1 << 26  # of the symmetric heap, for NVSHMEM itself
_SHARED_MEMORY = Path("/dev/shm")


class Started(NamedTuple):
    arena: Arena
    job: bytes  # equal on the ranks that started together
    origin: str


_started: Started | None = None
_entered = False  # NVSHMEM cannot be tried twice


def watched(what: str, call: Callable[[], object], all_gather: AllGather, timeout: Timeout = NO_GROUP) -> None:
    """Collective. Raises on every rank once `call` has failed on one, or outlasted `timeout`, or a rank has gone."""
    outcome: list[str | None] = []

    def run() -> None:
        try:
            call()
            outcome.append(None)
        except Exception as error:
            outcome.append(f"{what} failed: {error}")

    thread, seconds, began = threading.Thread(target=run, daemon=True), timeout(), time.monotonic()
    thread.start()
    while True:
        thread.join(0.05)
        ended, late = bool(outcome), time.monotonic() - began > seconds
        overdue = f"{what} did not end within {timeout}" if late else None
        all_succeed(all_gather, outcome[0] if ended else overdue)
        if all(each[0] for each in all_gather(bytes([ended]))):
            return


def _check_hosts(hosts: Sequence[int]) -> None:
    """NVSHMEM finds this out only once it has been entered, and it cannot be tried twice."""
    counts = list(collections.Counter(hosts).values())
    if len(set(counts)) > 1:
        raise Unavailable(
            f"NVSHMEM needs equally many ranks on every host, but the hosts have {', '.join(map(str, counts))}. "
            "Start the same number on each, or use another transport"
        )


def _obstacle(device: torch.device) -> str | None:
    if missing := build.nvshmem_missing():
        return missing
    if _started is not None:
        return "NVSHMEM has already started among other ranks, and a process starts it only once"
    if _entered:
        return "NVSHMEM has already failed to start, and a process can try only once"
    if build.nvshmem().init_status():
        return "other code in this process has already started NVSHMEM"
    if device.type != "cuda":
        return "NVSHMEM needs a GPU"
    torch.cuda.empty_cache()
    if (free := torch.cuda.mem_get_info(device)[0]) < settings.NVSHMEM_BYTES() + _OWN_BYTES:
        return f"{settings.NVSHMEM_BYTES.name}={settings.NVSHMEM_BYTES()} is too much for the GPU's {free} free bytes"
    return native.missing(device.index)


def _set_defaults(channel: HostChannel, gpus: list[bytes]) -> None:
    """We use none of NVSHMEM's collectives or waits, so what serves them need not take memory or a core."""
    defaults = {"DISABLE_NCCL": "1", "DISABLE_NVLS": "1", "DISABLE_LOCAL_ONLY_PROXY": "1"}
    defaults["SYMMETRIC_SIZE"] = str(settings.NVSHMEM_BYTES() + _OWN_BYTES)
    if max(channel.hosts) == 0 or len(set(gpus)) == 1:
        defaults["BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"
    if len(set(gpus)) == 1:
        defaults["REMOTE_TRANSPORT"] = "none"
    for name, value in defaults.items():
        os.environ.setdefault(f"NVSHMEM_{name}", value)


@contextlib.contextmanager
def _alone_on_this_host(seconds: float) -> Iterator[None]:
    """Ranks that share a GPU meet in a file whose name is the same in every job. It is needed only while they start."""
    folder = os.open(_SHARED_MEMORY, os.O_RDONLY)

    def locked() -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    try:
        spin(locked, seconds / 2)  # the peers are waiting
        yield
    finally:
        os.close(folder)


def _unlink_meeting_file(pe: int) -> None:
    path = _SHARED_MEMORY / f"mps_shm_{pe}"
    if f"{path}\n" in Path("/proc/self/maps").read_text():
        path.unlink(missing_ok=True)


def _mpi_handle(bootstrap: Bootstrap) -> int:
    """0 unless NVSHMEM's plugin can use the communicator: it is built for Open MPI, and runs in another thread."""
    if not isinstance(bootstrap, MpiGroup) or not any(build.nvshmem_library().parent.glob("nvshmem_bootstrap_mpi.*")):
        return 0
    mpi = build.mpi("Starting NVSHMEM")
    suits = mpi.get_vendor()[0] == "Open MPI" and mpi.Query_thread() == mpi.THREAD_MULTIPLE
    return bootstrap.communicator.handle if suits else 0


def _introduce(nvshmem: Any, bootstrap: Bootstrap, channel: HostChannel) -> tuple[str, Callable[[], None]]:
    """Collective. How the ranks will meet, and the call that starts NVSHMEM so."""
    attributes, handle = nvshmem.InitAttr(), ctypes.c_void_p(_mpi_handle(bootstrap))
    ctypes.memset(attributes.ptr, 0, attributes._data.nbytes)
    unique = ctypes.create_string_buffer(_UNIQUE_ID_BYTES)
    by_mpi = all(each[0] for each in channel.all_gather(bytes([bool(handle)])))
    if not by_mpi:
        failure = None
        try:
            if channel.rank == 0:
                nvshmem.get_uniqueid(ctypes.addressof(unique))
        except Exception as error:
            failure = f"NVSHMEM made no unique id ({error}). Set NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME to an interface"
        all_succeed(channel.all_gather, failure)
        unique.raw = channel.all_gather(unique.raw)[0]

    def initialise() -> None:
        if by_mpi:
            nvshmem.set_attr_mpi_comm_args(ctypes.addressof(handle), attributes.ptr)
        else:
            nvshmem.set_attr_uniqueid_args(channel.rank, len(channel.names), ctypes.addressof(unique), attributes.ptr)
        flags = nvshmem.Flags.INIT_WITH_MPI_COMM if by_mpi else nvshmem.Flags.INIT_WITH_UNIQUEID
        nvshmem.hostlib_init_attr(flags, attributes.ptr)
        # It reports success once the ranks have met, whatever follows.
        if nvshmem.init_status() < nvshmem.Init_status.STATUS_IS_INITIALIZED:
            raise RuntimeError("it could not set up the GPU or reach every peer; NVSHMEM_DEBUG=INFO shows why")

    return "MPI" if by_mpi else "a unique id", initialise


def _allocate(nbytes: int) -> int:
    """The binding would hold the GIL, and so stop the thread that watches."""
    malloc = ctypes.CDLL(None).nvshmem_malloc
    malloc.restype, malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    if not (base := malloc(nbytes)):
        raise RuntimeError(f"there is no room. Lower {settings.NVSHMEM_BYTES.name}, or raise NVSHMEM_SYMMETRIC_SIZE")
    return base


def _start(bootstrap: Bootstrap, channel: HostChannel, device: torch.device) -> Started:
    global _entered
    gather, nbytes, bases = channel.all_gather, settings.NVSHMEM_BYTES(), []
    channel.agree(f"{settings.NVSHMEM_BYTES.name}={nbytes}", "Set it alike on every rank.")
    _check_hosts(channel.hosts)
    all_succeed(gather, _obstacle(device))
    nvshmem, gpus = build.nvshmem(), gpus_of(device, gather)
    _set_defaults(channel, gpus)

    def on_device(call: Callable[[], object]) -> None:
        torch.cuda.set_device(device)
        torch.cuda.synchronize()  # gives the new thread its context
        call()

    timeout, takes_turns = channel.timeout, channel.rank == 0 and len(set(gpus)) < len(gpus)
    with _alone_on_this_host(timeout()) if takes_turns else contextlib.nullcontext():
        origin, initialise = _introduce(nvshmem, bootstrap, channel)
        _entered = True
        try:
            watched("starting NVSHMEM", lambda: on_device(initialise), gather, timeout)
        finally:
            _unlink_meeting_file(channel.rank)
    watched("allocating NVSHMEM's arena", lambda: on_device(lambda: bases.append(_allocate(nbytes))), gather, timeout)
    return Started(Arena(NvshmemHeap(nvshmem, bases[0], nbytes, device)), gather(os.urandom(8))[0], origin)


def running(channel: HostChannel) -> Started | None:
    """Collective. None unless all of these ranks have started NVSHMEM together."""
    jobs = channel.all_gather(bytes(8) if _started is None else _started.job)
    return _started if len(set(jobs)) == 1 else None


def start(bootstrap: Bootstrap, channel: HostChannel, device: torch.device) -> Started:
    """Collective. Among these ranks, unless it runs among them already. Raises `Unavailable` on all or on none."""
    global _started
    if (started := running(channel)) is None:
        started = _started = _start(bootstrap, channel, device)
    return started


def started_for(bootstrap: Bootstrap, channel: HostChannel, device: torch.device) -> Started:
    """At a group's first transfer. A part of the job must not start it, since that would shut the rest out."""
    whole = bootstrap.job_size() if isinstance(bootstrap, MpiGroup) else torch.distributed.get_world_size()
    started = start(bootstrap, channel, device) if len(channel.names) == whole else running(channel)
    if started is None:
        raise Unavailable(
            f"NVSHMEM has not started among ranks {list(channel.names)}, which are only a part of the job. "
            "First call userbuffers.start_nvshmem() on every rank, as distfp8.init_distributed does"
        )
    own = started.arena.heap.device
    all_succeed(channel.all_gather, None if own == device else f"NVSHMEM runs on {own}, and the tensor is on {device}")
    return started
