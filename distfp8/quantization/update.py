"""One step of delayed scaling: the layers that ran under it, and the update of those layers that ends it.

The update folds in this forward's amaxes together with those that the layers' gradients left since their last one. The
backward comes after it, so it sees every earlier gradient, and both directions share one collective.

An update takes one reduction and one launch for each device. Its cost depends on no slot but its own.
"""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8._torch import sequence_number
from distfp8.kernels.update_scales import SCALE, Entry, Rule, ScaleUpdate
from distfp8.quantization import first_steps, reduction
from distfp8.quantization.first_steps import CURRENT, Scale
from distfp8.quantization.recompute import Origin, maybe_checkpointed
from distfp8.quantization.reduction import Part
from distfp8.quantization.slots import Slot, capturing, table
from distfp8.recipe import DelayedScaling
from userbuffers.workspace import Workspace

KEPT_STEPS = 2048  # a recompute may come this many updates of all layers after its forward

_KEPT_BATCHES = 8  # of all layers, or as many more as they are smaller

KEPT_OWN_STEPS = 256  # of each layer, however many steps of other layers lie between them

_numbers = itertools.count(1)


class _Ring:
    """Room for the scales that updates replace. Each takes the next stretch, of at most `width`."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.width, self.length, self._taken = width, (KEPT_STEPS + 2) * width, 0
        self.values = torch.empty(self.length, dtype=torch.float32, device=device)

    def take(self, count: int) -> int:
        left = -self._taken % self.length
        self._taken += count if count <= left else left + count
        return self._taken - count

    def holds(self, start: int) -> bool:
        return self._taken - start <= self.length


_rings: dict[torch.device, _Ring] = {}


def _ring_for(count: int, device: torch.device) -> _Ring:
    width = 1 << (max(count, table.alive) - 1).bit_length()
    if device not in _rings or _rings[device].width < width:
        _rings[device] = _Ring(width, device)
    return _rings[device]


class OldScales(NamedTuple):
    """Those that one update replaced on one device."""

    positions: dict[Slot, int]
    ring: _Ring
    start: int

    def of(self, slot: Slot) -> Tensor | None:
        """None once later updates have taken its place."""
        ring = self.ring
        return ring.values[self.start % ring.length + self.positions[slot]] if ring.holds(self.start) else None


def _rule(recipe: DelayedScaling) -> Rule:
    custom = recipe.scaling_factor_compute_algo
    scale = None if custom is None else lambda amax, old, fp8_max: custom(amax, old, fp8_max, recipe)
    return Rule(recipe.amax_history_len, recipe.fp8_format.value, recipe.margin, recipe.amax_compute_algo, scale)


class _Batch:
    """Slots on one device as one vector."""

    def __init__(self, parts: Sequence[Part], device: torch.device, default: DelayedScaling) -> None:
        self._parts = parts
        self.positions = {slot: i for i, slot in enumerate(slot for part in parts for slot in part.slots)}
        self._pending = [slot.pending(device, default) for slot in self.positions]
        self._sources = [(slot, slot.state, slot.recipe) for slot in self.positions]
        by_recipe: dict[DelayedScaling, list[Entry]] = defaultdict(list)
        for slot, position in self.positions.items():
            if (state := slot.state) is not None:
                by_recipe[slot.recipe or default].append(Entry(state, position, slot.gradient))
        self._updates = [ScaleUpdate(entries, _rule(recipe)) for recipe, entries in by_recipe.items()]
        self._ring, self._version = _ring_for(len(self.positions), device), table.version

    def is_current(self) -> bool:
        if self._version != table.version:
            if not all(slot.state is state and slot.recipe == recipe for slot, state, recipe in self._sources):
                return False
            self._version = table.version
        return True

    def run(self, captured: bool) -> OldScales:
        amaxes, done = torch.cat(self._pending) if self._parts[0].segment is not None else None, 0
        for segment, slots in self._parts:
            if segment is not None and amaxes is not None:
                segment.reduce_(amaxes if len(self._parts) == 1 else amaxes[done : done + len(slots)])
            done += len(slots)
        start = self._ring.take(done)
        for update in self._updates:
            update(amaxes, self._ring.values, start % self._ring.length)
        if not captured and (young := [slot for slot in self.positions if slot.touched and not slot.fitted]):
            first_steps.report(young)
        for slot in self.positions:
            slot.steps += slot.touched
            slot.touched = False
        return OldScales(self.positions, self._ring, start)


class _Batches:
    """The latest ones, since making one sends the GPU a table."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Any, _Batch] = OrderedDict()
        self._slots = 0
        self._held_by_graphs: set[_Batch] = set()  # with the tensors whose addresses their updates use

    def get(self, parts: tuple[Part, ...], device: torch.device, default: DelayedScaling, captured: bool) -> _Batch:
        batch = self._kept.get(key := (parts, device, default))
        if batch is None or not batch.is_current():
            if captured:
                raise RuntimeError(
                    "A CUDA graph can capture the update of delayed scales only if it has run before, with these "
                    "layers and this autocast. Take one step eagerly before the capture."
                )
            with torch.inference_mode(False):
                made = self._kept[key] = _Batch(parts, device, default)
            self._slots += len(made.positions) if batch is None else 0
            batch = made
        self._kept.move_to_end(key)
        while self._slots > _KEPT_BATCHES * max(table.alive, len(batch.positions)):
            self._slots -= len(self._kept.popitem(last=False)[1].positions)
        if captured:
            self._held_by_graphs.add(batch)
            for slot in batch.positions:
                slot.graphed = True
        return batch


_batches = _Batches()


def update(reduced: list[Part], local: list[Slot], default: DelayedScaling, captured: bool) -> list[OldScales]:
    """`default` serves the slots that only peers ran."""
    parts: dict[torch.device, list[Part]] = defaultdict(list)
    for part in reduced:
        assert part.segment is not None
        parts[part.segment.device()].append(part)
    by_device: dict[torch.device, list[Slot]] = defaultdict(list)
    for slot in local:
        if slot.state is not None:
            by_device[slot.state.device].append(slot)
    for device, slots in by_device.items():
        parts[device].append(Part(None, tuple(slots)))
    return [_batches.get(tuple(own), device, default, captured).run(captured) for device, own in parts.items()]


class ScalingStep:
    """Lasts as long as an outermost autocast with delayed scaling."""

    def __init__(self, recipe: DelayedScaling, trains: bool) -> None:
        self._recipe, self._trains = recipe, trains
        self.start, self.end = sequence_number(), 0
        self.enclosed, self._captured = maybe_checkpointed(), capturing()
        self.entered = False  # by an autocast with delayed scaling
        self.explicit_groups: list[Workspace] = []
        self.warming: dict[Slot, bool] = {}  # the forward slots that ran, and whether they used current scaling
        self.provisional: dict[Slot, Tensor] = {}
        self._old_scales: list[OldScales] = []
        self._number = 0  # given at the first cast, so that an evaluation pushes out no forward

    def check_capture(self) -> None:
        if self._captured != capturing():
            raise RuntimeError(
                "Delayed scales are updated on leaving autocast, so a CUDA graph must hold the whole autocast region, "
                "or its replays would keep stale scales. Enter autocast inside the capture, or use "
                'distfp8.make_graphed_callables. With torch.compile, leave out mode="reduce-overhead".'
            )

    def add(self, slot: Slot, warming: bool) -> None:
        """For each cast in a forward that trains."""
        if slot not in self.warming:
            past, self._number = slot.past, self._number or next(_numbers)
            past.append(self)
            while len(past) > KEPT_OWN_STEPS and past[0]._number <= self._number - KEPT_STEPS:
                slot.forgotten = past.popleft().end
        self.warming[slot] = warming

    def finish(self, update: bool) -> None:
        self.end = sequence_number()
        if self.warming and len(past := next(iter(self.warming)).past) > 1 and past[-2].warming == self.warming:
            self.warming = past[-2].warming  # one dictionary serves a whole run of like steps
        if update and (self.warming or (self._trains and self.explicit_groups)):
            self._update(self.warming)

    def _update(self, used: Iterable[Slot]) -> None:
        self.check_capture()
        linears = dict.fromkeys(slot.linear for slot in used)
        slots = [slot for linear in linears for slot in linear if slot.recipe is not None]
        with torch.no_grad():
            if self.explicit_groups:
                reduced, local = reduction.explicit_parts(slots, self.explicit_groups, self._recipe), list[Slot]()
            else:
                reduced, local = reduction.default_parts(slots, self._recipe)
            self._old_scales = update(reduced, local, self._recipe, self._captured)

    def scale_of(self, slot: Slot) -> Scale:
        """What scaled `slot` in this step."""
        if self.warming[slot]:
            return CURRENT
        return Scale(None, self.provisional[slot]) if slot in self.provisional else Scale(self._stored_scale(slot))

    def _stored_scale(self, slot: Slot) -> Tensor:
        for replaced in self._old_scales:
            if slot in replaced.positions:
                if (scale := replaced.of(slot)) is None:
                    raise _too_late(slot)
                return scale
        assert slot.state is not None
        return slot.state[SCALE]


class RehearsedStep(ScalingStep):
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

    def _stored_scale(self, slot: Slot) -> Tensor:
        return self._scales[slot]

    def forget(self) -> None:
        """After its backward."""
        self._scales = {}


def _too_late(slot: Slot) -> RuntimeError:
    return RuntimeError(
        f"{slot.label} runs under delayed scaling inside a backward, but its forward is not among the last "
        f"{KEPT_STEPS} autocast regions, nor its own last {KEPT_OWN_STEPS}. Run the backward sooner, and enter "
        "autocast in the forward's thread."
    )


def replayed_step(slot: Slot, origin: Origin) -> ScalingStep:
    """The step in which `slot` ran the forward now being recomputed.

    A reentrant checkpoint's node is made before its region runs. Any other node that starts a recompute lies
    at the end of its region.
    """
    found = None
    for step in reversed(slot.past):
        if origin.reentrant and 0 < step.end <= origin.number:
            break
        if step.start <= origin.number:
            return step
        found = step
    else:
        found = found if slot.forgotten <= origin.number else None
    if found is None or not origin.reentrant:
        raise _too_late(slot)
    return found
