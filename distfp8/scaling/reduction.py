"""Which slots' amaxes are reduced together, and over which groups.

Every rank of a group sends one vector, in construction order, with zeros for the layers it did not run.
"""

import functools
import gc
from collections.abc import Callable, Collection

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.recipe import DelayedScaling
from distfp8.scaling.agreement import alike, state
from distfp8.scaling.slots import Slot, table
from distfp8.scaling.specs import described
from userbuffers.workspace import Workspace

_SAME_LAYERS = (
    "Under delayed scaling, the ranks of an amax reduction group must build the same layers in the same order, "
    "and enter autocast together, with one recipe."
)
_IDLE, _STEADY, _GROWING = range(3)

_joint: dict[tuple[int, ...], int] = {}


def declare_joint_group(parts: list[dist.ProcessGroup], whole: dist.ProcessGroup) -> None:
    """Let one reduction over `whole` stand for one over each of `parts`, which are the dimensions of its grid."""
    _joint[tuple(Workspace.of(part).handle for part in parts)] = Workspace.of(whole).handle


class Segment:
    """The slots with the same default groups or, where `owners` is None, all slots."""

    def __init__(self, owners: tuple[int, ...] | None, groups: tuple[int, ...]) -> None:
        self._owners = owners
        self.workspaces = [Workspace.from_handle(handle) for handle in groups]
        self._numbered: list[Slot] = []  # those that stand for the same layers on every rank
        self._settled: set[Slot] = set()  # numbered or passed over
        self.slots: dict[Slot, None] = {}  # the vector: the numbered ones that some rank has run

    def agree(self, ran: Collection[Slot], recipe: DelayedScaling) -> bool:
        """Collective: make the vector cover what any rank ran. Returns whether any rank ran a layer."""
        news = {slot for slot in ran if slot not in self.slots and self._owns(slot)}
        largest = functools.partial(self._largest, f"an update of scales {described(recipe)}")
        status = largest(_GROWING if news else _STEADY if ran else _IDLE)
        if status == _GROWING:
            self._number(news, largest)
            used = bytes(slot.recipe is not None or slot in news for slot in self._numbered)
            for workspace in self.workspaces:
                used = workspace.channel.merge(used, lambda ours, theirs: bytes(map(max, ours, theirs)))
            self.slots = dict.fromkeys(slot for slot, anywhere in zip(self._numbered, used) if anywhere)
            table.version += 1
        return status != _IDLE

    def _number(self, news: set[Slot], largest: Callable[[int], int]) -> None:
        """Pair the ranks' new slots. Where ranks built different ones, only the reachable count, as far as any ran."""
        fresh = [slot for slot in table.slots if self._owns(slot) and slot not in self._settled]
        if not alike([slot.label for slot in fresh], largest):
            gc.collect()  # so that being alive does not depend on when the collector last ran
            self._settled.update(slot for slot in fresh if not slot.alive)
            fresh = [slot for slot in fresh if slot.alive]
            last = max((i + 1 for i, slot in enumerate(fresh) if slot.recipe is not None or slot in news), default=0)
            fresh = fresh[: largest(last)]
            if not alike([slot.label for slot in fresh], largest):
                labels = "; ".join(slot.label for slot in fresh if slot.gradient)
                raise ValueError(f"{_SAME_LAYERS} Those of rank {dist.get_rank()} differ from a peer's: {labels:.400}.")
        self._numbered += fresh
        self._settled.update(fresh)

    def vector(self) -> list[Slot]:
        """A slot whose layer has moved to other groups leaves a gap, since the peers may not know."""
        gap = functools.partial(Slot, "", gradient=False, alive=False)
        return [slot if self._owns(slot) else gap() for slot in self.slots]

    def _owns(self, slot: Slot) -> bool:
        return self._owners in (None, slot.groups)

    def _largest(self, statement: str, number: int) -> int:
        for workspace in self.workspaces:
            number = state(workspace, statement, _SAME_LAYERS, number)
        return number

    def device(self) -> torch.device:
        """Where the vector is kept, even by a rank that has run nothing."""
        for slot in reversed(self.slots):
            if slot.state is not None and slot.recipe is not None:
                return slot.state.device
        if "nccl" in dist.get_backend_config(self.workspaces[0].group):
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def reduce_(self, amaxes: Tensor) -> None:
        for workspace in self.workspaces:
            workspace.transport(amaxes.device).maximum_(amaxes)


_segment = functools.cache(Segment)


def _default_segment(groups: tuple[int, ...]) -> Segment:
    return _segment(groups, (_joint[groups],) if groups in _joint else groups)


def default_segments(ran: Collection[Slot], default: DelayedScaling) -> list[Segment]:
    """The reductions over the layers' own groups."""
    shared = [slot for slot in ran if slot.groups and slot.recipe is not None and slot.recipe.reduce_amax]
    segments = [_default_segment(groups) for groups in sorted({slot.groups for slot in shared})]
    return [segment for segment in segments if segment.agree(shared, default)]


def explicit_segments(ran: Collection[Slot], explicit: list[Workspace], default: DelayedScaling) -> list[Segment]:
    """The reduction over the groups that the user named."""
    segment = _segment(None, tuple(workspace.handle for workspace in explicit))
    if not segment.agree(ran, default):
        return []
    # Gathered tensors need one scale across their tensor-parallel group, even if the named group cuts across it.
    for groups in sorted({slot.groups for slot in segment.slots}):
        workspaces = [Workspace.from_handle(handle) for handle in groups]
        if any(workspace.ended() for workspace in workspaces):  # the layers of an earlier model
            continue
        ranks = {rank for workspace in workspaces for rank in workspace.ranks}
        if not any(ranks <= set(workspace.ranks) for workspace in explicit):
            _share_pending(_default_segment(groups), [slot for slot in segment.slots if slot.groups == groups], default)
    return [segment]


def _share_pending(segment: Segment, slots: list[Slot], default: DelayedScaling) -> None:
    segment.agree(slots, default)
    device = segment.device()
    pending = [slot.pending(device, default) for slot in segment.vector()]
    amaxes = torch.cat(pending)
    segment.reduce_(amaxes)
    torch._foreach_copy_(pending, amaxes.split(1))
