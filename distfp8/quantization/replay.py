"""Delayed scaling around graphs that hold a module's forward or backward, but not the update of its scales.

Warm-up and capture run on states of their own, so they leave no trace. Before a replay, each slot's real state
moves into the tensor whose address the graph holds, and the host notes what the eager pass would have noted.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from distfp8._torch import foreach_copy_
from distfp8.kernels.update_scales import HISTORY, SCALE
from distfp8.quantization.first_steps import agree_if_fitted, is_fitted, provisional_scale
from distfp8.quantization.slots import Slot, table
from distfp8.quantization.stack import active_step, autocast_as
from distfp8.quantization.update import RehearsedStep
from distfp8.recipe import DelayedScaling, Recipe
from userbuffers.workspace import Workspace

_PAST_ANY_WARMUP = 2**62


@contextmanager
def rehearsing() -> Iterator[None]:
    """Inside, every slot is new, but for being past its warm-up and, if it trains, its first steps.

    A slot that is only read might never leave those. Its casts stay provisional, unless an evaluation finds it fitted.
    """
    saved = {slot: dict(vars(slot)) for slot in table.slots if slot.alive}
    for slot in saved:
        slot.assign(state=None, recipe=None, steps=_PAST_ANY_WARMUP, touched=False, cache=None, graphed=False)
        slot.past, slot.forgotten, slot.rehearsed = deque(), 0, True
        slot.fitted = slot.agreed = is_fitted(slot) and not torch.is_grad_enabled()
        slot.report = None
    try:
        yield
    finally:
        for slot, fields in saved.items():
            if slot.alive:
                slot.assign(**fields)


class Footprint:
    """What one forward and its backward do to a module's slots. Fill it in while `rehearsing`.

    The module communicates over `workspaces`, whose ranks must all replay it or all run it eagerly.
    """

    def __init__(
        self, slots: Sequence[Slot], workspaces: Sequence[Workspace], recipe: Recipe | None, device: torch.device
    ) -> None:
        self._workspaces = workspaces
        self._slots, self._recipe, self._device, self._trains = slots, recipe, device, torch.is_grad_enabled()
        self._states: dict[Slot, Tensor] = {}
        self._adopted: dict[Slot, DelayedScaling] = {}
        self._forward: list[Slot] = []
        self._backward: list[Slot] = []
        self._read: list[Slot] = []  # the forward slots that do not train
        self._warmups: list[tuple[Slot, int]] = []
        self._fitted: list[Slot] = []  # those whose stored scale the graphs take as it is
        if isinstance(recipe, DelayedScaling):
            for slot in slots:
                if slot.state is None:
                    # With a history, a provisional cast goes by the scale alone, which is all that a replay sets.
                    slot.prepare(device, recipe.amax_history_len)[HISTORY].fill_(1)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Stands for the caller's autocast."""
        recipe = self._recipe
        step = self._step = RehearsedStep(recipe if isinstance(recipe, DelayedScaling) else DelayedScaling())
        try:
            with autocast_as(step, recipe):
                yield
            if step.entered and not isinstance(recipe, DelayedScaling):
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
            self._read = [slot for slot in self._states if not slot.gradient and slot not in self._adopted]
            self._watch(self._forward if self._trains else self._read, recipe)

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
        self._fitted += [slot for slot in slots if slot.fitted]

    def warming(self) -> bool:
        """Collective at first: whether an eager pass might take a scale from the tensor, where the graphs do not."""
        if any(slot.steps < steps for slot, steps in self._warmups):
            return True
        if all(slot.agreed for slot in self._fitted):
            return False
        return not agree_if_fitted(self._fitted, self._workspaces, "of a graphed module")

    def replay_forward(self) -> None:
        if self._read:  # an evaluation leaves no trace, so its graph gets copies
            scales = [self._scale_of(slot) for slot in self._read]
            foreach_copy_([self._states[slot][SCALE] for slot in self._read], scales)
        if not self._adopted:
            return
        step, _ = active_step()
        step.explicit_groups += [group for group in self._step.explicit_groups if group not in step.explicit_groups]
        for slot, recipe in self._adopted.items():
            self._move_in(slot)
            if slot.recipe is not recipe and slot.recipe != recipe:
                slot.assign(recipe=recipe)
        for slot in self._forward:
            step.add(slot, warming=False)
            slot.touched = True

    def replay_backward(self) -> None:
        for slot in self._backward:
            self._move_in(slot)
            slot.touched = True

    def _scale_of(self, slot: Slot) -> Tensor:
        return slot.scale(self._device) if is_fitted(slot) else provisional_scale(slot, self._device)

    def _move_in(self, slot: Slot) -> None:
        if slot.state is not (state := self._states[slot]):
            slot.assign(state=state.copy_(slot.prepare(state.device, len(state) - HISTORY)))
