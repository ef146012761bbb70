"""Which slots' amaxes are reduced together, and over which groups.

Every rank of a group sends one vector, in construction order, with zeros for the layers it did not run.
"""

import functools
import zlib

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.scaling.slots import Slot, table
from userbuffers.workspace import Workspace

_SAME_LAYERS = (
    "Under delayed scaling, the ranks of an amax reduction group must build the same layers in the same order, "
    "and enter autocast together."
)

_joint: dict[tuple[int, ...], int] = {}


def declare_joint_group(parts: list[dist.ProcessGroup], whole: dist.ProcessGroup) -> None:
    """Let one reduction over `whole` stand for one over each of `parts`, which are the dimensions of its grid."""
    _joint[tuple(Workspace.of(part).handle for part in parts)] = Workspace.of(whole).handle


class Segment:
    """The slots with the same default groups or, where `owners` is None, all slots."""

    def __init__(self, owners: tuple[int, ...] | None, groups: tuple[int, ...]) -> None:
        self._owners = owners
        self.workspaces = [Workspace.from_handle(handle) for handle in groups]
        self.reach = 0  # the slots from here on have never run on any rank, so ranks may differ in them
        self._members: list[Slot] = []
        self._version, self._own_reach = -1, 0

    def agree(self, active: bool) -> bool:
        """Settle how many slots take part. Returns whether any rank ran a layer."""
        if self._version != table.version:
            self._members = [slot for slot in table.slots if self._owners in (None, slot.groups)]
            self._own_reach = max((i + 1 for i, slot in enumerate(self._members) if slot.recipe is not None), default=0)
            self._version = table.version
        reach = self._own_reach if active else 0
        for workspace in self.workspaces:
            reach = workspace.agree("an update of delayed scales", _SAME_LAYERS, reach)
        if reach > self.reach:
            labels = [slot.label for slot in self._members[:reach]]
            statement = f"{len(labels)} amax slots with checksum {zlib.crc32(repr(labels).encode()):08x}"
            for workspace in self.workspaces:
                workspace.agree(statement, _SAME_LAYERS)
            self.reach = reach
        return reach > 0

    def slots(self) -> list[Slot]:
        if not self.workspaces:
            return [slot for slot in self._members if slot.state is not None]
        return self._members[: self.reach]

    def idle_device(self) -> torch.device:
        """Where a rank that has run nothing keeps the vector."""
        if "nccl" in dist.get_backend_config(self.workspaces[0].group):
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def reduce_(self, amaxes: Tensor) -> None:
        for workspace in self.workspaces:
            workspace.transport.maximum_(amaxes)


_segment = functools.cache(Segment)


def segments(owners: dict[tuple[int, ...], bool], explicit: list[Workspace]) -> list[Segment]:
    """`owners` maps the default groups of the layers that ran to whether their recipe reduces amaxes."""
    if not explicit:
        return [_segment(own, _merged(own) if reduces else ()) for own, reduces in sorted(owners.items())]
    # Gathered tensors need one scale across their tensor-parallel group, whatever group the user names.
    own = {handle for groups, reduces in owners.items() if reduces for handle in groups}
    outside = [h for h in sorted(own) if not any({*Workspace.from_handle(h).ranks} <= {*w.ranks} for w in explicit)]
    return [_segment(None, (*outside, *(workspace.handle for workspace in explicit)))]


def _merged(groups: tuple[int, ...]) -> tuple[int, ...]:
    return (_joint[groups],) if groups in _joint else groups
