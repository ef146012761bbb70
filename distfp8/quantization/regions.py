"""Entries into an autocast, and how a recompute finds those around its forward."""

import bisect
import functools
import operator
import sys
from typing import NamedTuple

from distfp8.quantization import recompute
from distfp8.quantization.specs import Precision, precision_of
from distfp8.quantization.update import ScalingStep
from distfp8.recipe import DelayedScaling, Recipe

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
