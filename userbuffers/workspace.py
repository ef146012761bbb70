"""What userbuffers keeps for each process group."""

import atexit
import functools
import itertools

import torch.distributed as dist

from userbuffers import settings
from userbuffers.channel import HostChannel
from userbuffers.transports import Transport
from userbuffers.transports.process_group import ProcessGroupTransport

_SAME_CALLS = "Every rank must make the same calls, with equal shapes."

_handles = itertools.count()
_by_handle: dict[int, "Workspace"] = {}
_by_group: dict[dist.ProcessGroup, "Workspace"] = {}


class Workspace:
    """One group's transport and host channel. Making it is local; the first use of either is collective."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.rank, self.size = group.rank(), group.size()
        self.ranks = tuple(dist.get_process_group_ranks(group))
        self.handle = next(_handles)  # stands for this workspace among an operation's arguments
        self.transport: Transport = ProcessGroupTransport(group)
        self._settings_compared = False

    @staticmethod
    def of(group: dist.ProcessGroup) -> "Workspace":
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
        if not self._settings_compared:
            shared = [setting for _, setting in sorted(settings.REGISTRY.items()) if setting.collective]
            values = " ".join(f"{setting.name}={setting()}" for setting in shared)
            self.channel.agree(values, "Set these variables alike on every rank.")
            self._settings_compared = True
        return self.channel.agree(statement, remedy, number)

    def __deepcopy__(self, memo: dict[int, object]) -> "Workspace":
        return self


@atexit.register
def _release() -> None:
    """A gloo connection that outlives the interpreter's threads aborts the process."""
    for workspace in _by_handle.values():
        vars(workspace).clear()
    _by_handle.clear()
    _by_group.clear()
