"""One step of delayed scaling: the layers that ran under it, and the update that ends it.

The update folds in this forward's amaxes together with those that gradients left since the last one. The
backward comes after it, so it sees every earlier gradient, and both directions share one collective.
"""

import functools
import itertools
from collections import defaultdict, deque

import torch
from torch import Tensor

from distfp8.ops.update_scales import SCALE, Entry, Rule, ScaleUpdate
from distfp8.recipe import DelayedScaling
from distfp8.scaling import reduction
from distfp8.scaling.recompute import Origin, maybe_checkpointed, sequence_number
from distfp8.scaling.slots import Slot, table
from userbuffers.workspace import Workspace

KEPT_STEPS = 2048  # a recompute may come this many updates after its forward

_SPARE_ROW = KEPT_STEPS  # for the updates of a rank that ran nothing, which no recompute reads

_steps: deque["Step"] = deque(maxlen=KEPT_STEPS)
_rings: dict[torch.device, Tensor] = {}  # each step has a row, for the scales that its update replaced
_rows = itertools.cycle(range(KEPT_STEPS))


def _rule(recipe: DelayedScaling) -> Rule:
    custom = recipe.scaling_factor_compute_algo
    scale = None if custom is None else lambda amax, old, fp8_max: custom(amax, old, fp8_max, recipe)
    return Rule(recipe.amax_history_len, recipe.fp8_format.value, recipe.margin, recipe.amax_compute_algo, scale)


_Part = tuple[reduction.Segment | None, list[Slot]]  # None for the slots that are not reduced


class _Batch:
    """The slots on one device as one vector."""

    def __init__(self, parts: list[_Part], device: torch.device, default: DelayedScaling) -> None:
        self._parts = parts
        self.positions = {slot: i for i, slot in enumerate(slot for _, slots in parts for slot in slots)}
        self._pending = [slot.pending(device, default) for slot in self.positions]
        by_recipe: dict[DelayedScaling, list[Entry]] = defaultdict(list)
        for slot, position in self.positions.items():
            if (state := slot.state) is not None:
                by_recipe[slot.recipe or default].append(Entry(state, position, slot.gradient))
        self._updates = [ScaleUpdate(entries, _rule(recipe)) for recipe, entries in by_recipe.items()]
        if device not in _rings or _rings[device].shape[1] < len(self.positions):
            width = 1 << (len(self.positions) - 1).bit_length()
            _rings[device] = torch.empty(_SPARE_ROW + 1, width, dtype=torch.float32, device=device)
        self.old_scales = _rings[device]

    def run(self, row: int) -> None:
        amaxes, start = torch.cat(self._pending), 0
        for segment, slots in self._parts:
            if segment is not None:
                segment.reduce_(amaxes[start : start + len(slots)])
            start += len(slots)
        for update in self._updates:
            update(amaxes, self.old_scales[row])
        for slot in self.positions:
            slot.steps += slot.touched
            slot.touched = False


@functools.lru_cache(maxsize=8)
def _batches(
    segments: tuple[reduction.Segment, ...], local: frozenset[DelayedScaling], default: DelayedScaling, version: int
) -> list[_Batch]:
    """Slots that need no reduction are added if their recipe is in `local`. The others wait for a step of theirs."""
    parts: dict[torch.device, list[_Part]] = defaultdict(list)
    for segment in segments:
        parts[segment.device()].append((segment, segment.vector()))
    by_device, reduced = defaultdict(list), {slot for segment in segments for slot in segment.vector()}
    for slot in table.slots if local else ():
        state, recipe = slot.state, slot.recipe
        if state is not None and recipe in local and not (slot in reduced or (slot.groups and recipe.reduce_amax)):
            by_device[state.device].append(slot)
    for device, slots in by_device.items():
        parts[device].append((None, slots))
    with torch.inference_mode(False):
        return [_Batch(on_device, device, default) for device, on_device in parts.items()]


class Step:
    """Lasts as long as an outermost autocast with delayed scaling."""

    def __init__(self, recipe: DelayedScaling, trains: bool) -> None:
        self._recipe, self._trains = recipe, trains
        self.start, self.end = sequence_number(), 0
        self.enclosed = maybe_checkpointed()
        self.recipes: set[DelayedScaling] = set()  # of its own region and the nested ones
        self.explicit_groups: list[Workspace] = []
        self.warming: dict[Slot, bool] = {}  # the forward slots that ran, and whether they used current scaling
        self._batches: list[_Batch] = []
        self._row = 0
        _steps.append(self)

    def finish(self, update: bool) -> None:
        self.end = sequence_number()
        if len(_steps) > 1 and _steps[-2].warming == self.warming:
            self.warming = _steps[-2].warming  # one dictionary serves a whole run of like steps
        if not self.warming:
            _steps.pop()  # an evaluation must not push out a forward that awaits its backward
        if update and (self.warming or (self._trains and self.explicit_groups)):
            with torch.no_grad():
                self._update()

    def _update(self) -> None:
        if self.explicit_groups:
            segments = reduction.explicit_segments(self.warming, self.explicit_groups, self._recipe)
        else:
            segments = reduction.default_segments(self.warming)
        local = frozenset(() if self.explicit_groups else self.recipes)
        self._batches = _batches(tuple(segments), local, self._recipe, table.version)
        if self.warming:
            self._row = next(_rows)
        for batch in self._batches:
            batch.run(self._row if self.warming else _SPARE_ROW)

    def scale_of(self, slot: Slot) -> Tensor | None:
        """The scale that `slot` had in this step, or None if it used current scaling."""
        if self.warming[slot]:
            return None
        for batch in self._batches:
            if slot in batch.positions:
                return batch.old_scales[self._row, batch.positions[slot]]
        assert slot.state is not None
        return slot.state[SCALE]


def replayed_step(slot: Slot, origin: Origin) -> Step:
    """The step in which `slot` ran the forward now being recomputed.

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
    return found
