"""Groups on the `nvshmem` transport. CPU ranks, which NVSHMEM cannot serve, run its code over shared memory."""

import ctypes
import functools
import os

import torch
import torch.distributed as dist

import userbuffers
from userbuffers import settings
from userbuffers.peer.arena import Arena, place_of
from userbuffers.peer.host import HostEngine
from userbuffers.peer.shared_memory import fence, share_host_memory
from userbuffers.transports.choice import Chosen
from userbuffers.transports.symmetric import symmetric_transport
from userbuffers.workspace import Workspace

MIB = 1 << 20
ARENA = 96 * MIB


class SharedHeap:
    """It holds callers to a network's rules: both ends of a put lie in the symmetric memory."""

    device, nbytes = torch.device("cpu"), ARENA

    def __init__(self, channel):
        self.pe = channel.rank
        self._region = share_host_memory(ARENA, self.pe, range(len(channel.names)), channel.all_gather)

    def _address(self, far, nbytes):
        pe, offset = place_of(far)
        assert pe != self.pe and offset + nbytes <= ARENA
        return self.mapping(pe) + offset

    def zeroed(self, offset, nbytes):
        memory = (ctypes.c_char * nbytes).from_address(self.mapping(self.pe) + offset)
        return torch.frombuffer(memory, dtype=torch.uint8).zero_()

    def mapping(self, pe):
        return self._region.addresses[pe]

    def put(self, target, source, nbytes):
        assert 0 <= source - self.mapping(self.pe) <= ARENA - nbytes
        ctypes.memmove(self._address(target, nbytes), source, nbytes)

    def put_with_signal(self, target, source, nbytes, word, addend):
        self.put(target, source, nbytes)
        self.signal(word, addend)

    def signal(self, word, addend):
        fence()
        ctypes.c_uint64.from_address(self._address(word, 8)).value += addend

    def quiet(self):
        fence()


@functools.cache
def shared_arena():
    return Arena(SharedHeap(Workspace.of(None).channel))


def new_groups(device, hosts, *memberships):
    """Collective over all the workers, whose pretended hosts decide which peers are reached by puts."""
    if device == "cuda":
        os.environ.update(USERBUFFERS_TRANSPORT="nvshmem", USERBUFFERS_NVSHMEM_BYTES=str(ARENA))
        userbuffers.start_nvshmem()
    else:
        os.environ["USERBUFFERS_TRANSPORT"] = "auto"
        shared_arena()
    os.environ["USERBUFFERS_HOST_ID"] = hosts[dist.get_rank()]
    groups = [dist.new_group(list(members)) for members in memberships]
    return [group if dist.get_rank() in members else None for group, members in zip(groups, memberships)]


def transport_of(group, device):
    """Collective over the group."""
    workspace, device = Workspace.of(group), torch.empty(0, device=device).device
    if device.type == "cpu" and not workspace.choices():
        transport = symmetric_transport(shared_arena(), HostEngine(), workspace.channel)
        workspace._transports[device, settings.TRANSPORT()] = Chosen(transport, "a test asks for it", False)
        workspace._peers.append(transport)
    return workspace.transport(device)


def on_nvshmem(world, device, hosts, function, *args):
    """Call `function(group, device, *args)` on a rank for each letter of `hosts`."""
    (group,) = new_groups(device, hosts.ljust(world.size(), "z"), range(len(hosts)))
    if group is not None:
        transport = transport_of(group, device)
        assert transport.name == "nvshmem" and (transport.sender is transport.engine) == (len(set(hosts)) == 1)
        function(group, device, *args)
        userbuffers.check(group)
        userbuffers.free(group)
