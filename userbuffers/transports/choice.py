"""Choosing a group's transport by trying it. All ranks reach the same outcome."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist

from userbuffers import native, settings
from userbuffers.channel import HostChannel
from userbuffers.errors import Unavailable
from userbuffers.peer.cuda import CudaEngine, share_device_memory
from userbuffers.peer.host import HostEngine
from userbuffers.peer.layout import MAX_RANKS
from userbuffers.peer.shared_memory import all_succeed, share_host_memory
from userbuffers.transports import Transport
from userbuffers.transports.peer_memory import Peers, PeerTransport
from userbuffers.transports.process_group import ProcessGroupTransport

PEER_MEMORY = {"cuda": "cuda_ipc", "cpu": "host"}


class Chosen(NamedTuple):
    transport: Transport
    why: str
    shares_gpu: bool  # with another rank, so that timings mean nothing


def _peer_transport(group: dist.ProcessGroup, channel: HostChannel, device: torch.device) -> PeerTransport:
    rank, names, gather = group.rank(), dist.get_process_group_ranks(group), channel.all_gather
    if len(names) > MAX_RANKS:
        raise Unavailable(f"it serves at most {MAX_RANKS} ranks")
    if device.type == "cpu":
        peers = Peers(rank, names, lambda nbytes: share_host_memory(nbytes, rank, gather).region, gather)
        return PeerTransport("host", HostEngine(), peers)
    share_host_memory(1, rank, gather).region.free()  # a handle from another host must not even be tried
    all_succeed(gather, native.missing(device.index))
    allocate = functools.partial(share_device_memory, rank=rank, all_gather=gather, device=device)
    return PeerTransport("cuda_ipc", CudaEngine(device), Peers(rank, names, allocate, gather))


def _try(group: dist.ProcessGroup, channel: HostChannel, device: torch.device) -> tuple[Transport, str]:
    setting, name = settings.TRANSPORT(), PEER_MEMORY.get(device.type)
    if setting == "process_group" or name is None or group.size() == 1:
        why = f"USERBUFFERS_TRANSPORT={setting}" if setting == "process_group" else "there is no peer memory to use"
        return ProcessGroupTransport(group, device), why
    try:
        return _peer_transport(group, channel, device), "every rank can map every other's memory"
    except Unavailable as error:
        if setting == name:
            raise RuntimeError(f"USERBUFFERS_TRANSPORT={name} cannot be used: {error}.") from None
        return ProcessGroupTransport(group, device), f"{name} is not available: {error}"


def choose_transport(group: dist.ProcessGroup, channel: HostChannel, device: torch.device) -> Chosen:
    gpus = (
        channel.all_gather(str(torch.cuda.get_device_properties(device).uuid).encode()) if device.type == "cuda" else []
    )
    return Chosen(*_try(group, channel, device), shares_gpu=len(set(gpus)) < len(gpus))
