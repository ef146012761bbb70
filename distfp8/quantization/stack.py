"""The autocast stack, and what it tells a layer to do, in a forward and in its recompute."""

import bisect
import functools
import operator
import sys
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distfp8._torch import guard_scalar, outside_compiler
from distfp8.quantization import recompute
from distfp8.quantization.first_steps import Scale
from distfp8.quantization.slots import Slot
from distfp8.quantization.specs import Precision, checked_recipe, described, precision_of
from distfp8.quantization.update import ScalingStep, replayed_step
from distfp8.recipe import DelayedScaling, Recipe
from userbuffers.workspace import Workspace

KEPT_REGIONS = 2**17  # a recompute may come this many regions after its forward


class Mode(NamedTuple):
    precision: Precision | None  # None outside FP8
    checkpointed: bool  # gradients are off, but this is training: a reentrant checkpoint will run it again
    outside: bool = False  # of any autocast, so that a layer's own recipe applies
    calibrating: bool = False  # delayed amaxes are recorded, even outside FP8 or with gradients off


@functools.lru_cache(maxsize=64)
def _modes(precision: Precision | None, calibrating: bool) -> tuple[Mode, Mode]:
    """By whether a reentrant checkpoint is running."""
    return Mode(precision, False, False, calibrating), Mode(precision, True, False, calibrating)


class Region:
    """One entry into an autocast. It covers the autograd nodes numbered from `start` up to `end`. Many are kept, so
    it is small, and lets go of all that a recompute does not need when it is left."""

    __slots__ = (
        "checkpointed_layers",
        "delayed",
        "description",
        "end",
        "hook",
        "modes",
        "parent",
        "recipe",
        "start",
        "step",
    )

    def __init__(self, recipe: Recipe | None, parent: "Region | None", calibrated: DelayedScaling | None) -> None:
        self.recipe, self.parent = recipe, parent
        self.modes = _modes(None if recipe is None else precision_of(recipe), calibrated is not None)
        self.delayed = recipe if isinstance(recipe, DelayedScaling) else calibrated
        self.step: ScalingStep | None = None if parent is None else parent.step
        self.description: str | None = None  # of the recipe, once ranks have compared it
        self.start, self.end = recompute.sequence_number(), sys.maxsize
        # A region that is entered inside a checkpoint is entered again by the recompute. It then needs finding
        # only for the layers that a further checkpoint, begun inside it, will recompute.
        hook = recompute.saving_hook()
        self.hook = None if hook is None else id(hook)
        self.checkpointed_layers: set[int | None] | None = None

    def leave(self) -> None:
        self.end = recompute.sequence_number()
        self.recipe = self.delayed = self.step = None

    def add_checkpointed(self, layer: int | None) -> None:
        self.checkpointed_layers = self.checkpointed_layers or set()
        self.checkpointed_layers.add(layer)

    def serves_recompute_of(self, layer: int | None) -> bool:
        return self.hook is None or layer in (self.checkpointed_layers or ())


def keep(regions: list[Region], left: Region) -> None:
    """Add to a list that is in order of exit."""
    if regions and left.end < regions[-1].end:  # another thread has taken over, and counts its nodes from 0
        regions.clear()
    regions.append(left)
    if len(regions) > KEPT_REGIONS + KEPT_REGIONS // 8:
        del regions[:-KEPT_REGIONS]


def enclosing(region: Region | None, number: int) -> Region | None:
    """`region` ends after that node. It, or else the innermost of those around it, that also starts before."""
    while region is not None and region.start > number:
        region = region.parent
    return region


def innermost(regions: list[Region], number: int) -> Region | None:
    """Of those around a node. Regions nest, so all of them are around the first that was left after it."""
    place = bisect.bisect_right(regions, number, key=operator.attrgetter("end"))
    found = enclosing(regions[place], number) if place < len(regions) else None
    if found is None and place == 0 and len(regions) >= KEPT_REGIONS:
        raise RuntimeError(f"A forward is being recomputed more than {KEPT_REGIONS} autocast regions after it ran.")
    return found


_OUTSIDE = Mode(None, False, outside=True), Mode(None, True, outside=True)

_stack: list[Region] = []
_replay_stack: list[Region] = []  # entered by the code that a backward is recomputing
_past: list[Region] = []  # in order of exit
_replayed: dict[tuple[Any, ...], dict[Slot, Region]] = {}  # for the latest recompute, where each slot ran


class autocast(ContextDecorator):
    """Run distfp8's layers in FP8. The backward needs no autocast of its own.

    `recipe` defaults to `Float8CurrentScaling()`. Under delayed scaling, amaxes are reduced over
    `amax_reduction_group`, by default over each layer's own tensor- and context-parallel groups.

    `calibrating` fits delayed scales even with `enabled=False`, where `recipe` then defaults to `DelayedScaling()`,
    and even with gradients off. The other recipes have nothing to fit.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: dist.ProcessGroup | None = None,
    ) -> None:
        if isinstance(enabled, Recipe):
            raise ValueError("autocast's first argument is `enabled`. Pass the recipe as recipe=...")
        if calibrating not in (None, False, True):
            raise ValueError(f"calibrating={calibrating!r} must be True or False. Pass a recipe as recipe=...")
        recipe = DelayedScaling() if recipe is None and calibrating and not enabled else checked_recipe(recipe)
        self._recipe = recipe if enabled else None
        self._calibrated = recipe if calibrating and isinstance(recipe, DelayedScaling) else None
        if amax_reduction_group is not None and not isinstance(amax_reduction_group, dist.ProcessGroup):
            raise ValueError(f"amax_reduction_group={amax_reduction_group!r} must be a process group of this rank.")
        self._group = amax_reduction_group

    @outside_compiler
    def __enter__(self) -> None:
        stack = _replay_stack if recompute.in_backward() else _stack
        region = Region(self._recipe, stack[-1] if stack else None, self._calibrated)
        if stack is _stack and (recipe := region.delayed) is not None:
            workspace = None if self._group is None else Workspace.of(self._group)
            trains = torch.is_grad_enabled() or self._calibrated is not None or recompute.in_reentrant_forward()
            step = region.step = region.step or ScalingStep(recipe, trains)
            step.entered = True
            if workspace and workspace.size > 1 and recipe.reduce_amax:
                step.explicit_groups += [] if workspace in step.explicit_groups else [workspace]
        stack.append(region)

    @outside_compiler
    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        _leave(failed=failure is not None)


def _leave(failed: bool) -> None:
    replaying = recompute.in_backward()
    region = (_replay_stack if replaying else _stack).pop()
    step = region.step
    region.leave()
    if replaying:
        keep(recompute.origin().replayed_regions, region)
    elif region.end > region.start:
        keep(_past, region)
    if step is not None and (region.parent is None or region.parent.step is not step):
        step.finish(update=not failed)


@contextmanager
def autocast_as(step: ScalingStep, recipe: Recipe | None) -> Iterator[None]:
    """An outermost autocast, whatever surrounds it, to whose `step` any delayed scaling inside it belongs."""
    region, failed = Region(recipe, _stack[-1] if _stack else None, None), True
    region.step = step
    _stack.append(region)
    try:
        yield
        failed = False
    finally:
        _leave(failed)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: dist.ProcessGroup | None = None,
) -> autocast:
    """`autocast`, under its older names."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def _regions_around(origin: recompute.Origin) -> Iterator[Region]:
    """Innermost first."""
    region = None if origin.inner_number is None else innermost(origin.replayed_regions, origin.inner_number)
    while region is not None:
        yield region
        region = region.parent
    region = innermost(_past, origin.number) or enclosing(_stack[-1] if _stack else None, origin.number)
    while region is not None:
        yield region
        region = region.parent


def _mode(layer: int | None) -> Mode:
    """`layer` is None for any compiled one."""
    reentrant = recompute.in_reentrant_forward()
    if recompute.in_backward() and not _replay_stack:
        region = next((each for each in _regions_around(recompute.origin()) if each.serves_recompute_of(layer)), None)
    else:
        stack = _replay_stack or _stack
        region = stack[-1] if stack else None
        if region is not None and region.hook is not None and (reentrant or id(recompute.saving_hook()) != region.hook):
            region.add_checkpointed(layer)
    return (_OUTSIDE if region is None else region.modes)[reentrant]


def __getattr__(name: str) -> Any:
    """The compiler guards on a module's attributes by reading them, so this one is recomputed at every call.

    Plain state would make a compiled layer inside a checkpoint recompute outside FP8.
    """
    if name == "guarded_mode":
        return _mode(None)
    raise AttributeError(name)


_this_module = sys.modules[__name__]


def constant(value: float) -> float:
    """Keeps the compiler from making a float symbolic, which fails once two autograd Functions share it."""
    return guard_scalar(value) if torch.compiler.is_dynamo_compiling() else value


def active_mode(layer: Any) -> Mode:
    """`layer` is any object that stands for the caller from one call to the next."""
    if torch.compiler.is_dynamo_compiling():
        return _this_module.guarded_mode
    return _mode(id(layer))


def replayed_scale(slot: Slot) -> Scale:
    """The scale that `slot` had in the forward now being recomputed."""
    step = replayed_step(slot, recompute.origin())
    if step.enclosed and _replay_stack:
        if (identity := recompute.identity()) not in _replayed:
            _replayed.clear()
        region = next((region for region in _replay_stack if region.delayed is not None), None)
        if region is not None and _replayed.setdefault(identity, {}).setdefault(slot, region) is not region:
            raise RuntimeError(
                f"{slot.label} ran in two steps of delayed scaling inside one checkpoint, and a recompute cannot "
                "tell them apart. Enter autocast once, around both calls."
            )
    return step.scale_of(slot)


def active_recipe() -> Recipe | None:
    """For a forward that is no recompute."""
    return _stack[-1].recipe if _stack else None


def stated_recipe() -> str:
    """For ranks to compare. A backward, with any recompute in it, follows a forward in which they did."""
    if recompute.in_backward():
        return "in a backward"
    if not _stack:
        return described(None)
    region = _stack[-1]
    region.description = region.description or described(region.recipe)
    return region.description


def is_calibrating() -> bool:
    """For a forward that is no recompute."""
    return bool(_stack) and _stack[-1].modes[0].calibrating


def autocast_depth() -> int:
    return len(_stack)


def active_step() -> tuple[ScalingStep, DelayedScaling]:
    """For a forward that runs under delayed scaling."""
    region = _stack[-1] if _stack else None
    if region is None or region.step is None or region.delayed is None:
        raise RuntimeError("A graph that was traced under delayed scaling must run under it too.")
    return region.step, region.delayed
