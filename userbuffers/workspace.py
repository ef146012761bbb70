"""What userbuffers keeps for each group."""

import atexit
import contextlib
import functools
import itertools
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from userbuffers import plan, settings
from userbuffers._torch import default_group
from userbuffers.bootstrap import Bootstrap, mpi, nvshmem
from userbuffers.bootstrap.torch_group import TorchGroup
from userbuffers.channel import HostChannel
from userbuffers.errors import PeerError
from userbuffers.transports import Transport
from userbuffers.transports.choice import Chosen, choose_transport
from userbuffers.transports.peer_memory import PeerTransport
from userbuffers.transports.process_group import Calls
from userbuffers.transports.watch import Watch, watches

Group = Any  # a process group, an mpi4py communicator, or None for torch.distributed's world

_GRACE_SECONDS = 0.1
_SAME_CALLS = "Every rank must make the same calls, with equal shapes."

_handles = itertools.count()
_by_handle: dict[int, "Workspace"] = {}
_by_group: dict[dist.ProcessGroup, "Workspace"] = {}
_open: list["Workspace"] = []


class Workspace:
    """One group's transports and host channel. Making it is local; the first use of either is collective."""

    def __init__(self, bootstrap: Bootstrap) -> None:
        _close_ended()
        self.rank, self.size, self.ranks = bootstrap.rank, len(bootstrap.names), bootstrap.names
        self.handle = next(_handles)  # stands for this workspace among an operation's arguments
        self._bootstrap: Bootstrap | None = bootstrap
        self._channel = HostChannel(self.rank, self.ranks, bootstrap.timeout)
        self._transports: dict[tuple[torch.device, str], Chosen] = {}
        self._peers: list[PeerTransport] = []
        self._settings_compared = False
        _by_handle[self.handle] = self
        _open.append(self)

    @staticmethod
    def of(group: dist.ProcessGroup | None) -> "Workspace":
        group = default_group() if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"Expected a process group that this rank belongs to, not {group!r}. "
                "From a DeviceMesh, take one with mesh.get_group(name)."
            )
        if group not in _by_group:
            _by_group[group] = Workspace(TorchGroup(group))
        return _by_group[group]

    @staticmethod
    def of_any(group: Group) -> "Workspace":
        if not mpi.is_communicator(group):
            return Workspace.of(group)
        if (workspace := group.Get_attr(mpi.attribute_key())) is None:
            group.Set_attr(mpi.attribute_key(), workspace := Workspace(mpi.MpiGroup(group)))
        return workspace

    @staticmethod
    def from_handle(handle: int) -> "Workspace":
        return _by_handle[handle]

    def ended(self) -> bool:
        """Whether the user has destroyed its group."""
        return self._bootstrap is None or self._bootstrap.ended()

    def _living(self) -> Bootstrap:
        if self._bootstrap is None:
            raise PeerError(f"The group of ranks {list(self.ranks)} has been destroyed.")
        return self._bootstrap

    @property
    def group(self) -> dist.ProcessGroup:
        group = self._living().group
        assert group is not None
        return group

    @functools.cached_property
    def channel(self) -> HostChannel:
        self._channel.connect(self._living())
        return self._channel

    def _watch(self) -> Watch | None:
        return None if self._bootstrap is None else watches.get(self._bootstrap.group)

    def raise_if_faulted(self) -> None:
        """As far as the host has seen."""
        if watch := self._watch():
            watch.check()
        for transport in self._peers:
            transport.check()

    def agree(self, statement: str, remedy: str = _SAME_CALLS, number: int = 0, count: int = 0) -> int:
        """Check that all ranks are about to do the same thing: unequal sizes would abort gloo and hang NCCL.

        Returns the largest `number` among the ranks. If only `count` differs, it raises `UnequalCounts`.
        """
        self.raise_if_faulted()
        if not self._settings_compared:
            shared = [setting for _, setting in sorted(settings.REGISTRY.items()) if setting.collective]
            self.channel.agree(f"{len(shared)} settings", "Import the same packages on every rank.")
            for setting in shared:
                self.channel.agree(f"{setting.name}={setting()}", "Set it alike on every rank.")
            self._settings_compared = True
        return self.channel.agree(statement, remedy, number, count)

    def chosen(self, device: torch.device) -> Chosen:
        key = (device, settings.TRANSPORT())
        if key not in self._transports:
            plan.needs_tensors()
            self.agree(f"its first transfer on {device.type} with USERBUFFERS_TRANSPORT={key[1]}")
            chosen = self._transports[key] = choose_transport(self._living(), self.channel, device)
            self._peers += filter(None, [chosen.peer_memory()])
        return self._transports[key]

    def transport(self, device: torch.device) -> Transport:
        """`device` is a tensor's, with its index."""
        return self.chosen(device).transport

    def choices(self) -> list[Chosen]:
        """Those made so far."""
        return list(self._transports.values())

    def sum_(self, values: Tensor) -> None:
        """By the process group's own all-reduce, which needs no workspace."""
        Calls(self.group, values.device, self.channel).all_reduce_(values)

    def gathered(self, shard: Tensor) -> Tensor:
        """By the process group's own all-gather, for what is too large and rare for a lane, which never shrinks."""
        self.agree(f"a gather of {shard.dtype} {list(shard.shape)}")
        out = shard.new_empty(self.size * len(shard), *shard.shape[1:])
        Calls(self.group, shard.device, self.channel).all_gather(out, shard.contiguous()).wait()
        return out

    def _take_peers(self) -> list[PeerTransport]:
        plan.forget_all()
        peers, self._peers, self._transports = self._peers, [], {}
        return peers

    def _still_needed(self) -> bool:
        """By a transfer that is yet to be waited for, or by `free`, which alone can give a GPU's memory back."""
        return any(transport.in_flight() or transport.engine.device.type != "cpu" for transport in self._peers)

    def _close(self) -> None:
        """Local. Peers may still map a GPU's memory, so that is left to the end of the process."""
        for transport in self._take_peers():
            if transport.engine.device.type == "cpu":
                transport.abandon()
        if self._watch():
            watches.pop(self.group).close()
        self._channel.close()
        self._bootstrap = None
        _open.remove(self)
        for group in [group for group, workspace in _by_group.items() if workspace is self]:
            del _by_group[group]

    def __deepcopy__(self, memo: dict[int, object]) -> "Workspace":
        return self


def _close_ended() -> None:
    for workspace in [each for each in _open if each.ended() and not each._still_needed()]:
        workspace._close()


def _workspaces(group: Group) -> list[Workspace]:
    """All ranks take them in one order, so collective calls on each cannot wait in a cycle."""
    _close_ended()
    if isinstance(group, dist.ProcessGroup) and group not in _by_group:
        return []
    if group is not None:
        return [Workspace.of_any(group)]
    return sorted(_open, key=lambda workspace: workspace.ranks)


def workspace_bytes(group: Group = None) -> int:
    """The peer memory that this rank holds for one group, or for all."""
    return sum(transport.nbytes() for workspace in _workspaces(group) for transport in workspace._peers)


def check(group: Group = None) -> None:
    """Wait for the device, then raise `PeerError` if a transfer of one group, or of any, has failed."""
    for workspace in _workspaces(group):
        if watch := workspace._watch():
            watch.drain()
        for transport in workspace._peers:
            transport.engine.drain()
        workspace.raise_if_faulted()


def free(group: Group = None) -> None:
    """Give back the peer memory of one group, or of all. Collective; graphs that hold its transfers become invalid."""
    for workspace in _workspaces(group):
        if workspace._peers:
            workspace.channel.agree("a call of userbuffers.free", _SAME_CALLS)
            for transport in workspace._take_peers():
                transport.free()


def start_nvshmem(group: Group = None) -> None:
    """Start NVSHMEM on the current GPU, so that any part of `group` can use it. Collective; later calls do nothing."""
    workspace = Workspace.of_any(group)
    workspace.agree("a call of userbuffers.start_nvshmem")
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    nvshmem.start(workspace._living(), workspace.channel, device)


@atexit.register
def _release() -> None:
    """A gloo connection that outlives the interpreter's threads aborts the process. And a peer that waits for this
    rank learns of its exit now, though MPI may keep the process until all are done."""
    if _open:
        # So does a thread of gloo's that has yet to drop its last tensors, for which it needs the interpreter.
        time.sleep(_GRACE_SECONDS)
    for workspace in list(_open):
        for transport in workspace._peers:
            with contextlib.suppress(RuntimeError):  # a GPU that has failed
                transport.linger()
        workspace._close()
