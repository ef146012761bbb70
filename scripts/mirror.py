"""One full-size rank of a larger group on one GPU, over an emulated link.

Its peers are its mirror images: what it sends to the rank d places on comes back as the message from the rank
d places before. The product's own schedules, flags and kernels run, and every byte is really read and written.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from userbuffers import settings
from userbuffers.peer.cuda import CudaEngine
from userbuffers.peer.host import HostEngine
from userbuffers.peer.layout import MAX_RANKS, Region
from userbuffers.peer.mailbox import Mailboxes
from userbuffers.transports.choice import Chosen
from userbuffers.transports.peer_memory import Peers, PeerTransport
from userbuffers.workspace import Workspace


def mirrored_rank(size: int, gigabytes_per_second: float = 0, on_gpu: bool = True) -> PeerTransport:
    """A paced link is a kernel push, which holds each flag back until its bytes could have arrived."""
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def allocate(nbytes: int) -> Region:
        local = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        return Region(local, [local.data_ptr()] * size, lambda: None)

    peers = Peers(0, range(size), allocate, lambda value: [value] * size, [-peer % size for peer in range(size)])
    engine = CudaEngine(device, bytes_per_ns=gigabytes_per_second) if on_gpu else HostEngine()
    return PeerTransport("emulated", engine, peers)


def silent_group(size: int) -> dist.ProcessGroup:
    """Its collectives return at once, and move nothing."""
    if not dist.is_initialized():
        dist.init_process_group("fake", rank=0, world_size=MAX_RANKS, store=FakeStore())
    return dist.new_group(list(range(size)))


def group_over(transport: Any, device: torch.device) -> dist.ProcessGroup:
    """For layers. The hosts' comparisons run too, through real mailboxes, but no peer is ever late."""
    workspace, size = Workspace.of(group := silent_group(transport.size)), transport.size
    workspace._channel._use(Mailboxes(0, size, lambda value: [value] * size))
    vars(workspace).update(channel=workspace._channel, rank=transport.rank)
    workspace._transports[device, settings.TRANSPORT()] = Chosen(transport, "a benchmark", False)
    return group


def mirrored_group(size: int, gigabytes_per_second: float, on_gpu: bool = True) -> dist.ProcessGroup:
    """A rate of 0 leaves the link unpaced, so that the copy engine's calls are made."""
    transport = mirrored_rank(size, gigabytes_per_second, on_gpu)
    Workspace.of(group := group_over(transport, transport.engine.device))._peers.append(transport)
    return group
