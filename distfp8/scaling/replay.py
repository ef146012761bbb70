"""Delayed scaling around graphs that hold a module's forward or backward, but not the update of its scales.

Warm-up and capture run on states of their own, so they leave no trace. Before a replay, each slot's real state
moves into the tensor whose address the graph holds, and the host notes what the eager pass would have noted.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from distfp8.ops.update_scales import HISTORY, SCALE
from distfp8.recipe import DelayedScaling, Recipe
from distfp8.scaling.autocast import active_step, autocast_as
from distfp8.scaling.slots import Slot, table
from distfp8.scaling.update import RehearsedStep

_PAST_ANY_WARMUP = 2**62


@contextmanager
def rehearsing() -> Iterator[None]:
    """Inside, every slot is new, but for being past its warm-up."""
    saved = {slot: dict(vars(slot)) for slot in table.slots if slot.alive}
    for slot in saved:
        slot.assign(state=None, recipe=None, steps=_PAST_ANY_WARMUP, touched=False, cache=None, graphed=False)
    try:
        yield
    finally:
        for slot, fields in saved.items():
            if slot.alive:
                slot.assign(**fields)


class Footprint:
    """What one forward and its backward do to a module's slots. Fill it in while `rehearsing`."""

    def __init__(self, slots: Sequence[Slot], recipe: Recipe | None, device: torch.device) -> None:
        self._slots, self._recipe, self._device, self._trains = slots, recipe, device, torch.is_grad_enabled()
        self._states: dict[Slot, Tensor] = {}
        self._adopted: dict[Slot, DelayedScaling] = {}
        self._forward: list[Slot] = []
        self._backward: list[Slot] = []
        self._warmups: list[tuple[Slot, int]] = []
        if isinstance(recipe, DelayedScaling):
            for slot in slots:
                if slot.state is None:
                    slot.prepare(device, recipe.amax_history_len)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Stands for the caller's autocast."""
        recipe = self._recipe
        step = self._step = RehearsedStep(recipe if isinstance(recipe, DelayedScaling) else DelayedScaling())
        try:
            with autocast_as(step, recipe):
                yield
            if step.recipes and not isinstance(recipe, DelayedScaling):
                raise ValueError(
                    "A graphed module enters an autocast with delayed scaling, whose update its graphs cannot hold. "
                    "Give that recipe to make_graphed_callables, and call the module inside the autocast."
                )
        except BaseException:
            step.forget()
            raise
        if isinstance(recipe, DelayedScaling):
            self._forward, slots = list(step.warming), (*self._slots, *step.warming)
            self._states = {slot: slot.state for slot in slots if slot.state is not None}
            self._adopted = {slot: slot.recipe for slot in slots if slot.recipe is not None}
            self._watch(self._forward if self._trains else [slot for slot in slots if not slot.gradient], recipe)

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Must follow each forward, even one with no gradients."""
        gradients = [slot for slot in self._adopted if slot.gradient]
        for slot in gradients:
            slot.touched = False
        try:
            yield
        finally:
            self._step.forget()
        self._backward = [slot for slot in gradients if slot.touched]
        if isinstance(self._recipe, DelayedScaling):
            self._watch(self._backward, self._recipe)

    def _watch(self, slots: list[Slot], default: DelayedScaling) -> None:
        self._warmups += [(slot, steps) for slot in slots if (steps := (slot.recipe or default).warmup_steps)]

    def warming(self) -> bool:
        """Whether an eager pass might still use current scaling, which the graphs do not."""
        return any(slot.steps < steps for slot, steps in self._warmups)

    def replay_forward(self) -> None:
        if not self._states:
            return
        if not self._trains:  # an evaluation leaves no trace, so its graph gets copies
            scales = [slot.scale(self._device) for slot in self._states]
            torch._foreach_copy_([state[SCALE] for state in self._states.values()], scales)
            return
        step, _ = active_step()
        step.recipes |= self._step.recipes
        step.explicit_groups += [group for group in self._step.explicit_groups if group not in step.explicit_groups]
        for slot, recipe in self._adopted.items():
            self._move_in(slot)
            if slot.recipe is not recipe and slot.recipe != recipe:
                slot.assign(recipe=recipe)
        for slot in self._forward:
            step.warming[slot], slot.touched = False, True

    def replay_backward(self) -> None:
        for slot in self._backward:
            self._move_in(slot)
            slot.touched = True

    def _move_in(self, slot: Slot) -> None:
        if slot.state is not (state := self._states[slot]):
            slot.assign(state=state.copy_(slot.prepare(state.device, len(state) - HISTORY)))
