"""One step of delayed scaling: the layers that ran under it, and the update of those layers that ends it.

The update folds in this forward's amaxes together with those that the layers' gradients left since their last one. The
backward comes after it, so it sees every earlier gradient, and both directions share one collective.
"""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from distfp8._torch import sequence_number
from distfp8.kernels.update_scales import SCALE
from distfp8.quantization import batches, reduction
from distfp8.quantization.batches import KEPT_STEPS, OldScales
from distfp8.quantization.first_steps import CURRENT, Scale
from distfp8.quantization.recompute import Origin, maybe_checkpointed
from distfp8.quantization.slots import Slot, capturing
from distfp8.recipe import DelayedScaling
from userbuffers.workspace import Workspace

KEPT_OWN_STEPS = 256  # of each layer, however many steps of other layers lie between them

_numbers = itertools.count(1)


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
            self._old_scales = batches.update(reduced, local, self._recipe, self._captured)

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
