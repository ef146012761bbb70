"""Choosing a group's transport by trying it. All ranks reach the same outcome."""

import collections
import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from userbuffers import build, native, settings
from userbuffers.bootstrap import Bootstrap, nvshmem
from userbuffers.channel import HostChannel
from userbuffers.errors import Unavailable
from userbuffers.notices import say_once
from userbuffers.peer import access
from userbuffers.peer.cuda import CudaEngine, gpus_of, share_device_memory
from userbuffers.peer.host import HostEngine
from userbuffers.peer.layout import MAX_RANKS, Engine, Region
from userbuffers.peer.shared_memory import all_succeed, share_host_memory
from userbuffers.transports import Levels, Transport
from userbuffers.transports.peer_memory import Peers, PeerTransport
from userbuffers.transports.process_group import ProcessGroupTransport, Subgroup
from userbuffers.transports.symmetric import symmetric_transport
from userbuffers.transports.trial import try_out, try_out_peers

PEER_MEMORY = {"cuda": "cuda_ipc", "cpu": "host"}


class Chosen(NamedTuple):
    transport: Transport
    why: str
    shares_gpu: bool  # with another rank, so that timings mean nothing

    def peer_memory(self) -> PeerTransport | None:
        """The transport itself, or what it uses inside a host."""
        inner = self.transport if self.transport.levels is None else self.transport.levels.inside
        return inner if isinstance(inner, PeerTransport) else None


def nodes(hosts: Sequence[int]) -> list[list[int]]:
    """The ranks of each node: the largest sets of one size that each lie on one host, and that peer memory serves."""
    residents = collections.defaultdict(list)
    for rank, host in enumerate(hosts):
        residents[host].append(rank)
    common = math.gcd(*map(len, residents.values()))
    size = max(size for size in range(1, MAX_RANKS + 1) if common % size == 0)
    return [ranks[first : first + size] for ranks in residents.values() for first in range(0, len(ranks), size)]


def _peer_transport(
    channel: HostChannel, node_ranks: Sequence[int], device: torch.device, optional: bool
) -> PeerTransport:
    """Every node of the group makes its own at once, and grows it at once.

    If `optional`, it is also passed over where the GPUs could map each other's memory, but should not.
    """
    rank, gather = channel.rank, channel.all_gather
    engine: Engine
    if device.type == "cpu":
        engine = HostEngine()
    else:
        all_succeed(gather, native.missing(device.index))
        if optional:
            gpus = gpus_of(device, gather)
            all_succeed(gather, access.obstacle(device.index, gpus[rank], [gpus[member] for member in node_ranks]))
        engine = CudaEngine(device)

    def allocate(nbytes: int) -> Region:
        if device.type == "cpu":
            return share_host_memory(nbytes, rank, node_ranks, gather)
        return share_device_memory(nbytes, rank, node_ranks, gather, device)

    def gather_in_node(value: bytes) -> list[bytes]:
        values = gather(value)
        return [values[member] for member in node_ranks]

    names = [channel.names[member] for member in node_ranks]
    blame = channel.blame if len(node_ranks) < len(channel.names) else None
    peers = Peers(node_ranks.index(rank), names, allocate, gather_in_node, blame=blame, timeout=channel.timeout)
    transport = PeerTransport(PEER_MEMORY[device.type], engine, peers)
    try_out_peers(transport, device, gather)
    return transport


def _process_group(
    group: dist.ProcessGroup | None, channel: HostChannel, device: torch.device, why: str
) -> ProcessGroupTransport:
    if group is None:
        raise RuntimeError(
            f"A group given as an MPI communicator has only peer memory, but {why}. Pass a torch.distributed group."
        )
    transport = ProcessGroupTransport(group, device, channel)
    try:
        try_out(transport, device, channel.all_gather)
    except Unavailable as error:
        raise RuntimeError(f"The process group of ranks {list(channel.names)} does not work: {error}.") from None
    return transport


def _nvshmem(bootstrap: Bootstrap, channel: HostChannel, device: torch.device) -> tuple[Transport, str, int] | None:
    """As `_try`. None for CPU tensors, and for a group that peer memory cannot serve."""
    try:
        all_succeed(channel.all_gather, build.nvshmem_missing())
        if device.type != "cuda" or not 1 < len(channel.names) <= MAX_RANKS:
            return None
        started = nvshmem.started_for(bootstrap, channel, device)
        transport = symmetric_transport(started.arena, CudaEngine(device), channel)
    except Unavailable as error:
        raise RuntimeError(f"USERBUFFERS_TRANSPORT=nvshmem cannot be used: {error}") from None
    how = "every peer is mapped" if transport.sender is transport.engine else "puts reach the peers that are not mapped"
    return transport, f"USERBUFFERS_TRANSPORT=nvshmem, started from {started.origin}; {how}", logging.INFO


def _try(group: dist.ProcessGroup | None, channel: HostChannel, device: torch.device) -> tuple[Transport, str, int]:
    """The transport, why it was taken, and the level at which to log that."""
    setting, name, size = settings.TRANSPORT(), PEER_MEMORY.get(device.type), len(channel.names)
    if setting == "process_group" or name is None or (size == 1 and group is not None):
        why = f"USERBUFFERS_TRANSPORT={setting}" if setting == "process_group" else "there is no peer memory to use"
        return _process_group(group, channel, device, why), why, logging.INFO
    everyone, hosts = nodes(channel.hosts), max(channel.hosts) + 1
    node_ranks = next(ranks for ranks in everyone if channel.rank in ranks)
    inside, level = None, logging.INFO
    cause = f"the ranks are on {hosts} hosts" if hosts > 1 else f"it serves at most {MAX_RANKS} ranks"
    if len(node_ranks) == size or (len(node_ranks) > 1 and group is not None and setting != name):
        try:
            inside = _peer_transport(channel, node_ranks, device, optional=setting != name and group is not None)
        except Unavailable as error:
            cause, level = str(error), logging.WARNING
    if inside is not None and len(node_ranks) == size:
        return inside, "every rank can map every other's memory", level
    if setting == name:
        raise RuntimeError(f"USERBUFFERS_TRANSPORT={name} cannot be used: {cause}.")
    why = f"{name} is not available: {cause}"
    transport = _process_group(group, channel, device, why)
    if inside is not None:
        transport.levels = Levels(inside, Subgroup(transport, [other[inside.rank] for other in everyone]))
        why = f"{cause}; an all-reduce can use {name} within nodes of {len(node_ranks)}"
    return transport, why, level


def choose_transport(bootstrap: Bootstrap, channel: HostChannel, device: torch.device) -> Chosen:
    gpus = gpus_of(device, channel.all_gather) if device.type == "cuda" else []
    # Only on request: NVSHMEM may end the process rather than fail, and then there is no falling back.
    asked = _nvshmem(bootstrap, channel, device) if settings.TRANSPORT() == "nvshmem" else None
    transport, why, level = asked or _try(bootstrap.group, channel, device)
    if channel.rank == 0:
        say_once(level, f"ranks {list(channel.names)} use {transport.name} for {device.type} tensors ({why}).")
    return Chosen(transport, why, shares_gpu=len(set(gpus)) < len(gpus))
