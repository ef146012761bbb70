"""Which launcher started this process, where it put it, and how its ranks find each other."""

import os
import re
import socket
import sys
import uuid
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from userbuffers import build
from userbuffers.peer.shared_memory import spin
from userbuffers.timeout import NO_GROUP

# What only an mpirun sets, and the variable in which it counts the ranks: Open MPI, MPICH and Intel MPI, MVAPICH.
_MPIRUNS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "MPI_LOCALNRANKS": "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE": "MV2_COMM_WORLD_SIZE",
}
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch script and its interactive shell from here
_PORTS = range(20000, 32000)  # below those that Linux hands out by itself


class Place(NamedTuple):
    launcher: str
    rank: int = 0
    world: int = 1
    local_rank: int = 0
    single_host: bool = True
    meet: Callable[[], dist.Store] = dist.HashStore

    def command(self, ranks: int) -> str:
        """How this user would start that many."""
        own = self.launcher in ("mpirun", "srun")
        return f"{self.launcher} -n {ranks}" if own else f"torchrun --nproc-per-node {ranks}"


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{name}={text!r} is not valid. Expected an integer from 0 up.")
    return int(text) if text else default


def _store(host: str, port: int, serves: bool) -> dist.TCPStore:
    deadline = timedelta(seconds=min(NO_GROUP(), 1e6))
    try:
        store = dist.TCPStore(host, port, None, serves, deadline, wait_for_workers=False)
    except RuntimeError as error:
        what = f"listen on port {port}" if serves else f"reach rank 0 at {host}:{port}"
        raise ConnectionError(
            f"This rank could not {what}. Set MASTER_ADDR to an address of rank 0's host that all ranks reach, or "
            f"MASTER_PORT to a free port. ({str(error).splitlines()[0]})"
        ) from error
    store.set_timeout(dist.default_pg_timeout)  # as under torchrun
    return store


def this_attempt(store: dist.Store, rank: int, world: int) -> dist.Store:
    """Collective. A part of the store that holds no key of ranks that were there before a restart.

    Rank 0 names it. Each other rank draws a number that was never drawn before, so it cannot read an old answer.
    """
    store = dist.PrefixStore("distfp8", store)
    if rank > 0:
        name = store.get(f"answer/{store.add('questions', 1)}").decode()
        store.add(f"{name}/answered", 1)
        return dist.PrefixStore(name, store)
    name, answers = uuid.uuid4().hex, 0

    def all_answered() -> bool:
        nonlocal answers
        questions = store.add("questions", 0)
        while answers < questions:
            answers += 1
            store.set(f"answer/{answers}", name)
        return store.add(f"{name}/answered", 0) == world - 1

    if not spin(all_answered, seconds := dist.default_pg_timeout.total_seconds()):
        raise ConnectionError(
            f"Not all {world} ranks called init_distributed within {seconds:g} seconds. Call it on every rank."
        )
    return dist.PrefixStore(name, store)


def _torchrun() -> Place | None:
    """Or any script that exports its variables."""
    world = _number("WORLD_SIZE", 1)
    if "RANK" not in os.environ:
        return None
    rank = _number("RANK", 0)

    def meet() -> dist.Store:
        store, _, _ = next(dist.rendezvous("env://", rank, world))
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # which outlives the ranks
            store = this_attempt(store, rank, world)
        return dist.PrefixStore("default_pg", store)  # as torch has it, since others may use that store too

    return Place("torchrun", rank, world, _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", 1) == world, meet)


def _mpirun() -> Place | None:
    counted = next((_number(size, 1) for sign, size in _MPIRUNS.items() if sign in os.environ), 1)
    if counted == 1:
        return None
    mpi = build.mpi("Starting under mpirun")
    world = mpi.COMM_WORLD
    if world.size != counted:
        raise RuntimeError(
            f"mpirun started {counted} ranks, but the MPI library sees {world.size}, so they are of different "
            f"installations. Use the mpirun of {build.recorded().mpi_library}, or rebuild with this one:\n"
            f"    {build.rebuild_command(MPI_HOME='')}"
        )
    host = world.Split_type(mpi.COMM_TYPE_SHARED, key=world.rank)
    local_rank, single_host = host.rank, host.size == world.size
    host.Free()

    def meet() -> dist.Store:
        if world.rank > 0:
            address, port = world.bcast(None)
            return _store(address, port, serves=False)
        address = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if single_host else socket.gethostname())
        store = _store(address, _number("MASTER_PORT", 0), serves=True)
        world.bcast((address, store.port))
        return store

    return Place("mpirun", world.rank, world.size, local_rank, single_host, meet)


def first_host(hosts: str) -> str:
    """Of a Slurm host list, such as gpu[03-05,09],login."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def _srun() -> Place | None:
    """A batch script has Slurm's variables too, and so has the shell of `srun --pty`, but neither has peers."""
    step, world = _number("SLURM_STEP_ID", _FIRST_SPECIAL_STEP), _number("SLURM_STEP_NUM_TASKS", 1)
    if step >= _FIRST_SPECIAL_STEP or world == 1 or "SLURM_PTY_PORT" in os.environ:
        return None
    rank, single_host = _number("SLURM_PROCID", 0), _number("SLURM_STEP_NUM_NODES", 1) == 1
    name = f"{os.environ.get('SLURM_JOB_ID')}.{step}"

    def meet() -> dist.Store:
        first = "127.0.0.1" if single_host else first_host(os.environ.get("SLURM_STEP_NODELIST", ""))
        port = _number("MASTER_PORT", _PORTS[zlib.crc32(name.encode()) % len(_PORTS)])
        # Should another job have the port, rank 0 says so, and the others leave that job's keys alone.
        return dist.PrefixStore(name, _store(os.environ.get("MASTER_ADDR") or first, port, serves=rank == 0))

    return Place("srun", rank, world, _number("SLURM_LOCALID", 0), single_host, meet)


def find_place() -> Place:
    """The innermost launcher counts: srun may start an mpirun, and either a torchrun."""
    place = _torchrun() or _mpirun() or _srun()
    if place is None and (world := _number("WORLD_SIZE", 1)) > 1:
        raise ValueError(f"WORLD_SIZE={world} is set, but RANK is not. Launch with torchrun, mpirun or srun.")
    return place or Place("python")


def abort_at_exit() -> None:
    """MPI's orderly end waits for every rank, and the others may be waiting for this one."""
    if "mpi4py.MPI" in sys.modules:
        from mpi4py.run import set_abort_status

        set_abort_status(1)
