"""What userbuffers keeps for each process group."""

import atexit
import functools
import itertools

import torch
import torch.distributed as dist

from userbuffers import settings
from userbuffers.channel import HostChannel
from userbuffers.transports import Transport
from userbuffers.transports.choice import Chosen, choose_transport
from userbuffers.transports.peer_memory import PeerTransport

_SAME_CALLS = "Every rank must make the same calls, with equal shapes."

_handles = itertools.count()
_by_handle: dict[int, "Workspace"] = {}
_by_group: dict[dist.ProcessGroup, "Workspace"] = {}


class Workspace:
    """One group's transports and host channel. Making it is local; the first use of either is collective."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self.ranks = tuple(dist.get_process_group_ranks(group))
        self.handle = next(_handles)  # stands for this workspace among an operation's arguments
        self._transports: dict[tuple[torch.device, str], Chosen] = {}
        self._settings_compared = False

    @staticmethod
    def of(group: dist.ProcessGroup | None) -> "Workspace":
        group = dist.distributed_c10d._get_default_group() if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"Expected a process group that this rank belongs to, not {group!r}. "
                "From a DeviceMesh, take one with mesh.get_group(name)."
            )
        if group not in _by_group:
            workspace = Workspace(group)
            _by_group[group] = _by_handle[workspace.handle] = workspace
        return _by_group[group]

    @staticmethod
    def from_handle(handle: int) -> "Workspace":
        return _by_handle[handle]

    @functools.cached_property
    def channel(self) -> HostChannel:
        return HostChannel(self.group)

    def agree(self, statement: str, remedy: str = _SAME_CALLS, number: int = 0) -> int:
        """Check that all ranks are about to do the same thing: unequal sizes would abort gloo and hang NCCL.

        Returns the largest `number` among the ranks.
        """
        for transport in self._peer_transports():
            transport.check()
        if not self._settings_compared:
            shared = [setting for _, setting in sorted(settings.REGISTRY.items()) if setting.collective]
            self.channel.agree(f"{len(shared)} settings", "Import the same packages on every rank.")
            for setting in shared:
                self.channel.agree(f"{setting.name}={setting()}", "Set it alike on every rank.")
            self._settings_compared = True
        return self.channel.agree(statement, remedy, number)

    def chosen(self, device: torch.device) -> Chosen:
        key = (device, settings.TRANSPORT())
        if key not in self._transports:
            self.agree(f"its first transfer on {device.type} with USERBUFFERS_TRANSPORT={key[1]}")
            self._transports[key] = choose_transport(self.group, self.channel, device)
        return self._transports[key]

    def transport(self, device: torch.device) -> Transport:
        """`device` is a tensor's, with its index."""
        return self.chosen(device).transport

    def choices(self) -> list[Chosen]:
        """Those made so far."""
        return list(self._transports.values())

    def _peer_transports(self) -> list[PeerTransport]:
        return [t for t, *_ in self.choices() if isinstance(t, PeerTransport)]

    def __deepcopy__(self, memo: dict[int, object]) -> "Workspace":
        return self


def _workspaces(group: dist.ProcessGroup | None) -> list[Workspace]:
    """All ranks take them in one order, so collective calls on each cannot wait in a cycle."""
    return sorted(_by_handle.values(), key=lambda w: w.ranks) if group is None else [Workspace.of(group)]


def workspace_bytes(group: dist.ProcessGroup | None = None) -> int:
    """The peer memory that this rank holds for one group, or for all."""
    return sum(transport.nbytes() for workspace in _workspaces(group) for transport in workspace._peer_transports())


def check(group: dist.ProcessGroup | None = None) -> None:
    """Wait for the device, then raise `PeerError` if a transfer of one group, or of any, has failed."""
    for workspace in _workspaces(group):
        for transport in workspace._peer_transports():
            transport.engine.drain()
            transport.check()


def free(group: dist.ProcessGroup | None = None) -> None:
    """Give back the peer memory of one group, or of all. Collective; graphs that hold its transfers become invalid."""
    for workspace in _workspaces(group):
        if transports := workspace._peer_transports():
            workspace.channel.agree("a call of userbuffers.free", _SAME_CALLS)
            workspace._transports.clear()
            for transport in transports:
                transport.free()


@atexit.register
def _release() -> None:
    """A gloo connection that outlives the interpreter's threads aborts the process."""
    for workspace in _by_handle.values():
        vars(workspace).clear()
    _by_handle.clear()
    _by_group.clear()
