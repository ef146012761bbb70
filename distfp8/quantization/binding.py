"""A recipe that belongs to layers, and serves them wherever no autocast is active.

No autocast ends their steps of delayed scaling, so the first forward after a backward does. That is decided inside
the cast, which the compiler does not see, and so holds for any part of a model, however it is called.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8.quantization import recompute
from distfp8.quantization.slots import ScalingState, Slot, capturing
from distfp8.quantization.specs import precision_of
from distfp8.quantization.update import ScalingStep
from distfp8.recipe import DelayedScaling, Recipe


class _OpenStep(ScalingStep):
    """It outlasts its forwards, and an autocast's update may change its scales meanwhile. So it copies them."""

    def __init__(self, recipe: DelayedScaling, slots: list[Slot], device: torch.device) -> None:
        super().__init__(recipe, trains=True)
        self.start, self.enclosed = recompute.first_running_number(), False
        self._places = {slot: i for i, slot in enumerate(slots)}
        views = [slot.views(device, recipe.amax_history_len) for slot in slots]
        self._scales = torch.stack([each.scale for each in views])

    def close(self, updated: Sequence[Slot] = ()) -> None:
        self._captured, self.end = capturing(), recompute.first_running_number()
        if updated:
            self._update(updated)

    def covers(self, slot: Slot) -> bool:
        return slot in self._places and (slot.touched or slot not in self.warming)

    def _stored_scale(self, slot: Slot) -> Tensor:
        return self._scales[self._places[slot]]


class Binding:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.precision = recipe, precision_of(recipe)
        self.due = False  # a backward has run since the last update
        self._slots: dict[Slot, None] = {}
        self._step: _OpenStep | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Copied layers join the copy."""
        return Binding, (self.recipe,)

    def join(self, slots: ScalingState, device: torch.device) -> None:
        """Gives them their state now, so that a state dict has its final shape."""
        for slot in slots:
            slot.binding = self
            if isinstance(self.recipe, DelayedScaling):
                slot.adopt(self.recipe, torch.device("cpu") if device.type == "meta" else device)
                self._slots[slot] = None

    def forget_step(self) -> None:
        """For a state that was loaded, which says itself whether an update is due."""
        if self._step is not None:
            self._step.close()
        self._step = None

    def step(self, slot: Slot, device: torch.device, trains: bool) -> tuple[Any, DelayedScaling]:
        """For a forward. Only one that trains gets a step."""
        recipe, step = self.recipe, self._step
        assert isinstance(recipe, DelayedScaling)
        if not trains:
            return None, recipe
        # Gradients are on only outside an autograd Function, so in a frozen layer that no backward will reach.
        unreached = slot.touched and torch.is_grad_enabled() and recompute.saving_hook() is None
        if step is not None and not self.due and not unreached and step.covers(slot):
            return step, recipe
        slots = [each for each in self._slots if each.alive and each.binding is self]
        forward = [each for each in slots if not each.gradient]
        if step is None:
            self.due = any(each.touched for each in slots if each.gradient)
            step = _OpenStep(recipe, forward, device)
        step.close([each for each in slots if each.touched] if self.due or unreached else ())
        self._step, self.due = _OpenStep(recipe, forward, device), False
        return self._step, recipe
