"""Casting a linear's operand in the precision of its call: FP8 under a recipe, or else the activations' dtype.

Delayed scaling's bookkeeping comes first, in `begin`, at every call. The cast itself is part of a pass's plan.
Recording an amax is a maximum, so the compiler may repeat or merge passes, and a backward needs nothing of its
forward's scales but the scale_inv that the casts returned.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from distfp8.kernels.gemm_quantize import Deferred, gemm_quantize
from distfp8.kernels.matrix import QuantizedMatrix, first_scale
from distfp8.kernels.quantize import amax, quantize
from distfp8.kernels.quantizer import Cast, Prologue, Quantizer, Wanted, written
from distfp8.quantization import recompute
from distfp8.quantization.first_steps import CURRENT, Scale, agree_if_fitted, is_fitted, provisional_scale
from distfp8.quantization.slots import GRADIENT, INPUT, Slot
from distfp8.quantization.stack import active_step, autocast_depth, replayed_scale, stated_recipe
from userbuffers import plan
from userbuffers.workspace import Workspace


def _provisional(slot: Slot, device: torch.device, group: int | None) -> Tensor | None:
    """None once the stored scale can be taken as it is."""
    if is_fitted(slot) if group is None else agree_if_fitted([slot], [Workspace.from_handle(group)], stated_recipe()):
        return None
    return provisional_scale(slot, device)


def begin(slots: tuple[Slot, ...], role: int, device: torch.device, trains: bool, group: int | None = None) -> Scale:
    """Notes one cast under delayed scaling. The ranks of `group` will gather its rows."""
    slot, replays = slots[role], role != GRADIENT and recompute.in_backward()
    if role == INPUT and trains and not replays:
        slot.dry = recompute.in_shape_inference()
    if trains and slots[INPUT].dry:
        return CURRENT
    if replays:
        return replayed_scale(slot)
    if role == GRADIENT:
        assert slot.recipe is not None
        step, recipe = None, slot.recipe
        if slot.binding is not None:
            slot.binding.due = True
    else:
        step, recipe = (
            active_step() if slot.binding is None or autocast_depth() else slot.binding.step(slot, device, trains)
        )
        if group is not None and not recipe.reduce_amax:
            raise ValueError("reduce_amax=False cannot serve sequence parallelism, whose ranks must share a scale.")
        if trains and role == INPUT:
            step.check_capture()
        if trains and slot.recipe is not recipe:
            # The input's slot speaks for all three, so it comes last.
            for sibling in reversed(slots) if role == INPUT else (slot,):
                sibling.adopt(recipe, device)
    warming, steady = slot.warming(recipe), slot.fitted if group is None else slot.agreed
    provisional = None if steady or warming else _provisional(slot, device, group)
    if role != GRADIENT and not trains:
        return CURRENT if warming else Scale(slot.scale(device) if provisional is None else None, provisional)
    if step is not None:
        step.add(slot, warming)
        if provisional is not None:
            step.provisional[slot] = provisional
    views, slot.touched = slot.views(device, recipe.amax_history_len), True
    return Scale(views.scale if provisional is None and not warming else None, provisional, views.pending)


def _shared(largest: Tensor, group: int | None) -> Tensor:
    if group is not None and not largest.is_meta:
        Workspace.from_handle(group).transport(largest.device).maximum_(largest)
    return largest


def calibrate(scale: Scale, measure: Callable[[], Tensor]) -> None:
    """Records what a cast would."""
    if scale.record is not None:
        plan.call(lambda record, largest: torch.maximum(record, largest, out=record), scale.record, measure())


def _column_sums(x: Tensor) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return plan.produce(lambda: x.new_empty(x.shape[1], dtype=dtype), lambda given: given.sum(0, dtype=dtype), x)


def unquantized(x: Tensor, dtype: torch.dtype, prologue: Prologue, wanted: Wanted, scale: Scale = CURRENT) -> Cast:
    """As `cast`, outside FP8."""
    x, statistics = written(x, prologue)
    x = x.to(dtype)
    calibrate(scale, lambda: amax(x))
    return Cast(QuantizedMatrix(x), QuantizedMatrix(x.t()), _column_sums(x) if wanted.sums else None, statistics)


def scaled(quantizer: Quantizer, measure: Callable[[], Tensor], scale: Scale, group: int | None = None) -> Quantizer:
    """For one cast, whose amax `measure` finds. The ranks of `group` will gather the rows, so they share a scale
    unless each row has its own."""
    stored, largest = scale.stored, None
    if group is not None:
        quantizer = quantizer.for_gather()
    if (provisional := scale.provisional) is not None:
        found = provisional, _shared(measure(), group), quantizer.dtype
        stored = plan.produce(lambda: provisional.new_empty(()), _first_scale, *found)
    elif group is not None and stored is None and not quantizer.block_height:
        largest = _shared(measure(), group)
    if scale is not CURRENT or largest is not None:
        quantizer = quantizer._replace(scale=stored, amax=largest, record=scale.record)
    return quantizer


def cast(
    x: Tensor, quantizer: Quantizer, prologue: Prologue, wanted: Wanted, scale: Scale, group: int | None = None
) -> Cast:
    return quantize(x, scaled(quantizer, lambda: amax(x, prologue), scale, group), prologue, wanted)


def _first_scale(stored: Tensor, largest: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(stored > 0, stored, first_scale(largest, dtype))


def cast_after_gemm(
    deferred: Deferred, quantizer: Quantizer, wanted: Wanted, scale: Scale
) -> tuple[Cast, Tensor | None]:
    """As `cast`, with the results of `gemm_quantize`."""
    if scale.provisional is None:
        return gemm_quantize(deferred, quantizer._replace(scale=scale.stored, record=scale.record), wanted)
    x, prologue = deferred.source(out := deferred.product.of(deferred.a))
    return cast(x, quantizer, prologue, wanted, scale), out if deferred.y is None else None
