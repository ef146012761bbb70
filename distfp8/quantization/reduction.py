"""Which slots' amaxes are reduced together, and over which groups.

Every rank of a group sends one vector of the layers that any of them ran, in construction order, with zeros for
those that it did not run.
"""

import functools
import gc
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8._torch import foreach_copy_
from distfp8.quantization.agreement import alike, device_of, merged, state
from distfp8.quantization.slots import Slot, table
from distfp8.quantization.specs import described
from distfp8.recipe import DelayedScaling
from userbuffers.workspace import Workspace

_SAME_LAYERS = (
    "Under delayed scaling, the ranks of an amax reduction group must build the same layers in the same order, "
    "and enter autocast together, with one recipe."
)
_IDLE, _GROWING = -1, 2**32  # below and above any checksum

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
        self._numbers: dict[Slot, int] = {}
        self._settled: set[Slot] = set()  # numbered or passed over
        self._device: torch.device | None = None

    def agree(self, ran: Sequence[Slot], recipe: DelayedScaling) -> tuple[Slot, ...]:
        """Collective: the vector, of the slots that any rank ran."""
        largest = functools.partial(self._largest, f"an update of scales {described(recipe)}")
        news, numbers = set(ran) - self._settled, self._numbers_of(ran)
        own = _GROWING if news else zlib.crc32(array("q", numbers)) if numbers else _IDLE
        status = largest(own)
        if status == _IDLE:
            return ()
        if status == _GROWING:
            self._number(news, largest)
            numbers = self._union(self._numbers_of(ran))
        elif largest(int(own != status)):
            numbers = self._union(numbers)
        self._device = next((slot.state.device for slot in ran if slot.state is not None), self._device)
        # A slot whose layer has moved to other groups leaves a gap, since the peers may not know.
        slots = (self._numbered[number] for number in numbers)
        return tuple(slot if self._owns(slot) else Slot("", gradient=False, alive=False) for slot in slots)

    def _numbers_of(self, slots: Iterable[Slot]) -> list[int]:
        return sorted([self._numbers[slot] for slot in slots if slot in self._numbers])

    def _union(self, numbers: list[int]) -> list[int]:
        """Over the ranks, which send a bit for each numbered slot."""
        bits = bytearray(len(self._numbered) // 8 + 1)
        for number in numbers:
            bits[number // 8] |= 1 << number % 8
        anywhere = int.from_bytes(merged(bits, self.workspaces), "little")
        return [one.start() for one in re.finditer("1", f"{anywhere:b}"[::-1])]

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
        self._numbers.update({slot: number for number, slot in enumerate(fresh, len(self._numbered))})
        self._numbered += fresh
        self._settled.update(fresh)

    def _owns(self, slot: Slot) -> bool:
        return self._owners in (None, slot.groups)

    def _largest(self, statement: str, number: int) -> int:
        for workspace in self.workspaces:
            number = state(workspace, statement, _SAME_LAYERS, number)
        return number

    def device(self) -> torch.device:
        """Where the vector is kept, even by a rank that has run nothing."""
        return device_of(self.workspaces[0]) if self._device is None else self._device

    def reduce_(self, amaxes: Tensor) -> None:
        for workspace in self.workspaces:
            workspace.transport(amaxes.device).maximum_(amaxes)


class Part(NamedTuple):
    """Of an update's vector."""

    segment: Segment | None  # None for slots that are not reduced
    slots: tuple[Slot, ...]


_segment = functools.cache(Segment)


def _default_segment(groups: tuple[int, ...]) -> Segment:
    return _segment(groups, (_joint[groups],) if groups in _joint else groups)


def default_parts(ran: Sequence[Slot], default: DelayedScaling) -> tuple[list[Part], list[Slot]]:
    """The reductions over the layers' own groups, and the slots that need none."""
    by_groups: dict[tuple[int, ...], list[Slot]] = defaultdict(list)
    for slot in ran:
        by_groups[slot.groups if (slot.recipe or default).reduce_amax else ()].append(slot)
    local = by_groups.pop((), [])
    segments = [(_default_segment(groups), by_groups[groups]) for groups in sorted(by_groups)]
    return [Part(segment, segment.agree(slots, default)) for segment, slots in segments], local


def explicit_parts(ran: Sequence[Slot], explicit: list[Workspace], default: DelayedScaling) -> list[Part]:
    """The reduction over the groups that the user named."""
    segment = _segment(None, tuple(workspace.handle for workspace in explicit))
    slots = segment.agree(ran, default)
    # Gathered tensors need one scale across their tensor-parallel group, even if the named group cuts across it.
    for groups in sorted({slot.groups for slot in slots}):
        workspaces = [Workspace.from_handle(handle) for handle in groups]
        if any(workspace.ended() for workspace in workspaces):
            continue
        ranks = {rank for workspace in workspaces for rank in workspace.ranks}
        if not any(ranks <= set(workspace.ranks) for workspace in explicit):
            _share_pending(_default_segment(groups), [slot for slot in slots if slot.groups == groups], default)
    return [Part(segment, slots)] if slots else []


def _share_pending(segment: Segment, slots: list[Slot], default: DelayedScaling) -> None:
    pending = [slot.pending(segment.device(), default) for slot in segment.agree(slots, default)]
    amaxes = torch.cat(pending)
    segment.reduce_(amaxes)
    foreach_copy_(pending, amaxes.split(1))
