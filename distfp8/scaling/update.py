"""One step of delayed scaling: the layers that ran under it, and the update that ends it.

The update folds in this forward's amaxes together with those that gradients left since the last one. The
backward comes after it, so it sees every earlier gradient, and both directions share one collective.
"""

import functools
import itertools
from collections import defaultdict, deque

import torch
from torch import Tensor

from distfp8.ops.update_scales import PENDING, SCALE, Entry, Rule, ScaleUpdate
from distfp8.recipe import DelayedScaling
from distfp8.scaling import reduction
from distfp8.scaling.recompute import Origin, sequence_number
from distfp8.scaling.slots import Slot, table
from userbuffers.workspace import Workspace

KEPT_STEPS = 2048  # a recompute may come this many updates after its forward

_steps: deque["Step"] = deque(maxlen=KEPT_STEPS)
_rings: dict[torch.device, Tensor] = {}  # each step has a row, for the scales that its update replaced
_rows = itertools.cycle(range(KEPT_STEPS))


def _rule(recipe: DelayedScaling) -> Rule:
    custom = recipe.scaling_factor_compute_algo
    scale = None if custom is None else lambda amax, old, fp8_max: custom(amax, old, fp8_max, recipe)
    return Rule(recipe.amax_history_len, recipe.fp8_format.value, recipe.margin, recipe.amax_compute_algo, scale)


class _Batch:
    """The slots on one device as one vector."""

    def __init__(
        self, parts: list[tuple[reduction.Segment, list[Slot]]], device: torch.device, default: DelayedScaling
    ) -> None:
        self._parts = parts
        self.positions = {slot: i for i, slot in enumerate(slot for _, slots in parts for slot in slots)}
        self._pending = [torch.zeros(1, dtype=torch.float32, device=device)] * len(self.positions)
        by_recipe: dict[DelayedScaling, list[Entry]] = defaultdict(list)
        for slot, position in self.positions.items():
            if slot.alive:
                recipe = slot.recipe or default
                state = slot.prepare(device, recipe.amax_history_len)
                self._pending[position] = state[PENDING : PENDING + 1]
                by_recipe[recipe].append(Entry(state, position, slot.gradient))
        self._updates = [ScaleUpdate(entries, _rule(recipe)) for recipe, entries in by_recipe.items()]
        if device not in _rings or _rings[device].shape[1] < len(self.positions):
            width = 1 << (len(self.positions) - 1).bit_length()
            _rings[device] = torch.empty(KEPT_STEPS, width, dtype=torch.float32, device=device)
        self.old_scales = _rings[device]

    def run(self, row: int) -> None:
        amaxes, start = torch.cat(self._pending), 0
        for segment, slots in self._parts:
            segment.reduce_(amaxes[start : start + len(slots)])
            start += len(slots)
        for update in self._updates:
            update(amaxes, self.old_scales[row])
        for slot in self.positions:
            slot.steps += slot.touched
            slot.touched = False


@functools.lru_cache(maxsize=8)
def _batches(
    segments: tuple[tuple[reduction.Segment, int], ...], default: DelayedScaling, version: int
) -> list[_Batch]:
    parts: dict[torch.device, list[tuple[reduction.Segment, list[Slot]]]] = defaultdict(list)
    for segment, _ in segments:
        slots = segment.slots()
        if segment.workspaces:
            ran = [slot.state.device for slot in slots if slot.state is not None and slot.recipe is not None]
            parts[ran[-1] if ran else segment.idle_device()].append((segment, slots))
        else:
            by_device = defaultdict(list)
            for slot in slots:
                if (state := slot.state) is not None:
                    by_device[state.device].append(slot)
            for device, local in by_device.items():
                parts[device].append((segment, local))
    with torch.inference_mode(False):
        return [_Batch(on_device, device, default) for device, on_device in parts.items()]


class Step:
    """Lasts as long as an outermost autocast with delayed scaling."""

    def __init__(self, recipe: DelayedScaling) -> None:
        self._recipe = recipe
        self.start, self.end = sequence_number(), 0
        self.explicit_groups: list[Workspace] = []
        self.warming: dict[Slot, bool] = {}  # the forward slots that ran, and whether they used current scaling
        self._owners: dict[tuple[int, ...], bool] = {}
        self._batches: list[_Batch] = []
        self._row = 0
        _steps.append(self)

    def note(self, slot: Slot, recipe: DelayedScaling, warming: bool) -> None:
        self.warming[slot] = warming
        self._owners[slot.groups] = recipe.reduce_amax or self._owners.get(slot.groups, False)

    def finish(self, update: bool) -> None:
        self.end = sequence_number()
        if len(_steps) > 1 and _steps[-2].warming == self.warming:
            self.warming = _steps[-2].warming  # one dictionary serves a whole run of like steps
        segments = reduction.segments(self._owners, self.explicit_groups) if update else []
        agreed = tuple((segment, segment.reach) for segment in segments if segment.agree(bool(self.warming)))
        if agreed:
            self._batches = _batches(agreed, self._recipe, table.version)
            self._row = next(_rows)
            with torch.no_grad():
                for batch in self._batches:
                    batch.run(self._row)
        elif not self.warming:
            _steps.pop()  # an evaluation must not push out a forward that awaits its backward

    def scale_of(self, slot: Slot) -> Tensor:
        for batch in self._batches:
            if slot in batch.positions:
                return batch.old_scales[self._row, batch.positions[slot]]
        assert slot.state is not None
        return slot.state[SCALE]


def replayed_scale(slot: Slot, origin: Origin) -> Tensor | None:
    """The scale that `slot` had in the forward now being recomputed, or None if that used current scaling.

    A reentrant checkpoint's node is made before its region runs. Any other node that starts a recompute lies
    at the end of its region.
    """
    found, certain = None, len(_steps) < KEPT_STEPS
    for step in reversed(_steps):
        if origin.reentrant and 0 < step.end <= origin.number:
            certain = True
            break
        if slot in step.warming and (origin.reentrant or step.start <= origin.number):
            found = step
            if step.start <= origin.number:
                certain = True
                break
    if found is None or not certain:
        raise RuntimeError(
            f"{slot.label} runs under delayed scaling inside a backward, but its forward is not among the last "
            f"{KEPT_STEPS} autocast regions. Enter autocast once for the whole model, in the forward's thread."
        )
    return None if found.warming[slot] else found.scale_of(slot)
