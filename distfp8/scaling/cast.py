"""Quantizing a tensor under a recipe: choose its scale, cast it, and record its amax.

The slots are read and written behind their handle. Recording is a maximum, so the compiler may repeat or
merge these calls, and a backward needs nothing but the scale_inv that they return.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8.ops.library import operation
from distfp8.ops.quantize import amax, empty_quantized, quantize
from distfp8.ops.scales import FromAmax
from distfp8.ops.source import Source
from distfp8.ops.update_scales import PENDING, SCALE
from distfp8.scaling import recompute
from distfp8.scaling.autocast import active_step, replayed_scale
from distfp8.scaling.slots import GRADIENT, INPUT, table
from userbuffers.workspace import Workspace


def _delayed_scale(
    first: int, role: int, device: torch.device, trains: bool, shared: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The stored scale, or None during warm-up; and where to record the amax, if anywhere."""
    slot = table.slots[first + role]
    if role != GRADIENT:
        if recompute.in_backward():
            return replayed_scale(slot), None
        step, recipe = active_step()
        if shared and not recipe.reduce_amax:
            raise ValueError("reduce_amax=False cannot serve sequence parallelism, whose ranks must share a scale.")
        if not trains:
            return None if slot.steps < recipe.warmup_steps else slot.scale(device), None
        step.warming[slot] = slot.steps < recipe.warmup_steps
        for sibling in table.slots[first : first + GRADIENT + 1] if role == INPUT else (slot,):
            sibling.adopt(recipe, device)
    assert slot.recipe is not None
    state, slot.touched = slot.prepare(device, slot.recipe.amax_history_len), True
    return None if slot.steps < slot.recipe.warmup_steps else state[SCALE], state[PENDING]


def _fake(x: Tensor, dtype: torch.dtype, rows: bool, columns: bool, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return empty_quantized(Source(x), dtype, FromAmax(), rows, columns)[:3]


@operation(_fake)
def cast(
    x: Tensor,
    dtype: torch.dtype,
    rows: bool,
    columns: bool,
    power_of_two: bool,
    epsilon: float,
    slots: Tensor | None,
    role: int,
    trains: bool,
    group: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns as `quantize` does. `slots` selects delayed scaling; all ranks of `group` get one scale."""
    stored, record = None, None
    if slots is not None:
        stored, record = _delayed_scale(int(slots), role, x.device, trains, group is not None)
    if stored is not None:
        return quantize(Source(x), dtype, stored, rows, columns, record)[:3]
    largest = amax(Source(x))
    if group is not None:
        workspace = Workspace.from_handle(group)
        workspace.agree(f"{len(x)} tokens of {x.shape[1]} features to scale for {dtype}")
        workspace.transport(x.device).maximum_(largest)
    return quantize(Source(x), dtype, FromAmax(largest, epsilon, power_of_two), rows, columns, record)[:3]
