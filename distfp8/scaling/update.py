"""One step of delayed scaling: the layers that ran under it, and the update that ends it.

The update folds in this forward's amaxes together with those that gradients left since the last one. The
backward comes after it, so it sees every earlier gradient, and both directions share one collective.
"""

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Collection

import torch
from torch import Tensor

from distfp8.ops.update_scales import SCALE, Entry, Rule, ScaleUpdate
from distfp8.recipe import DelayedScaling
from distfp8.scaling import reduction
from distfp8.scaling.recompute import Origin, maybe_checkpointed, sequence_number
from distfp8.scaling.slots import Slot, capturing, table
from userbuffers.workspace import Workspace

KEPT_STEPS = 2048  # a recompute may come this many updates after its forward

_SPARE_ROW = KEPT_STEPS  # for the updates of a rank that ran nothing, which no recompute reads

_steps: deque["Step"] = deque(maxlen=KEPT_STEPS)
_rings: dict[torch.device, Tensor] = {}  # each step has a row, for the scales that its update replaced
_rows = itertools.cycle(range(KEPT_STEPS))
_held_by_graphs: set["_Batch"] = set()  # with the tensors whose addresses their updates use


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
        self.sources = {slot: (slot.state, slot.recipe) for slot in self.positions}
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


class _Plan:
    """Slots that need no reduction are added if their recipe is in `local`. The others wait for a step of theirs."""

    def __init__(
        self, segments: tuple[reduction.Segment, ...], local: frozenset[DelayedScaling], default: DelayedScaling
    ) -> None:
        self._segments, self._local, self._default = segments, local, default
        self._version, self._lengths = -1, list[int]()
        self._batches: list[_Batch] = []

    def batches(self) -> list[_Batch]:
        if self._version != table.version:
            self._version, self._lengths, self._batches = table.version, self._segment_lengths(), self._build()
        return self._batches

    def captured_batches(self, ran: Collection[Slot]) -> list[_Batch]:
        """A capture cannot send the GPU a new table, and needs none if only other layers have come or gone."""
        sources = {slot: source for batch in self._batches for slot, source in batch.sources.items()}
        covered = (
            slot in sources and sources[slot][0] is slot.state and sources[slot][1] == slot.recipe for slot in ran
        )
        if self._lengths != self._segment_lengths() or not all(covered):
            raise RuntimeError(
                "A CUDA graph can capture the update of delayed scales only if it has run before, with these layers "
                "and this autocast. Take one step eagerly before the capture."
            )
        _held_by_graphs.update(self._batches)
        for slot in ran:
            slot.graphed = True
        return self._batches

    def _segment_lengths(self) -> list[int]:
        return [len(segment.slots) for segment in self._segments]

    def _build(self) -> list[_Batch]:
        parts: dict[torch.device, list[_Part]] = defaultdict(list)
        for segment in self._segments:
            parts[segment.device()].append((segment, segment.vector()))
        local, reduced = self._local, {slot for segment in self._segments for slot in segment.vector()}
        by_device = defaultdict(list)
        for slot in table.slots if local else ():
            state, recipe = slot.state, slot.recipe
            if state is not None and recipe in local and not (slot in reduced or (slot.groups and recipe.reduce_amax)):
                by_device[state.device].append(slot)
        for device, slots in by_device.items():
            parts[device].append((None, slots))
        with torch.inference_mode(False):
            return [_Batch(on_device, device, self._default) for device, on_device in parts.items()]


_plan = functools.lru_cache(maxsize=8)(_Plan)


class Step:
    """Lasts as long as an outermost autocast with delayed scaling."""

    def __init__(self, recipe: DelayedScaling, trains: bool) -> None:
        self._recipe, self._trains = recipe, trains
        self.start, self.end = sequence_number(), 0
        self.enclosed, self._captured = maybe_checkpointed(), capturing()
        self.recipes: set[DelayedScaling] = set()  # of its own region and the nested ones
        self.explicit_groups: list[Workspace] = []
        self.warming: dict[Slot, bool] = {}  # the forward slots that ran, and whether they used current scaling
        self._batches: list[_Batch] = []
        self._row = 0
        _steps.append(self)

    def check_capture(self) -> None:
        if self._captured != capturing():
            raise RuntimeError(
                "Delayed scales are updated on leaving autocast, so a CUDA graph must hold the whole autocast region, "
                "or its replays would keep stale scales. Enter autocast inside the capture, or use "
                'distfp8.make_graphed_callables. With torch.compile, leave out mode="reduce-overhead".'
            )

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
        self.check_capture()
        if self.explicit_groups:
            segments = reduction.explicit_segments(self.warming, self.explicit_groups, self._recipe)
        else:
            segments = reduction.default_segments(self.warming, self._recipe)
        local = frozenset(() if self.explicit_groups else self.recipes)
        plan = _plan(tuple(segments), local, self._recipe)
        self._batches = plan.captured_batches(self.warming) if self._captured else plan.batches()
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


class RehearsedStep(Step):
    """A forward that is run for a graph's sake. The steps in which the graph is replayed will make the updates."""

    def __init__(self, recipe: DelayedScaling) -> None:
        super().__init__(recipe, trains=False)
        self._scales: dict[Slot, Tensor] = {}

    def finish(self, update: bool) -> None:
        """An update will come between a replayed forward and a recompute in its backward, so the scales are copied."""
        self.end = sequence_number()
        if update and self.warming:
            scales = torch.stack([slot.state[SCALE] for slot in self.warming if slot.state is not None])
            self._scales = dict(zip(self.warming, scales))

    def scale_of(self, slot: Slot) -> Tensor | None:
        return self._scales[slot]

    def forget(self) -> None:
        """After its backward."""
        self._scales = {}
        if self in _steps:
            _steps.remove(self)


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
