"""Quantizing a tensor under a recipe: choose its scale, cast it, and record its amax.

The slots are read and written behind their handle. Recording is a maximum, so the compiler may repeat or
merge these calls, and a backward needs nothing but the scale_inv that they return.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8.kernels.gemm import gemm
from distfp8.kernels.gemm_quantize import Deferred, gemm_quantize, source_after
from distfp8.kernels.library import operation
from distfp8.kernels.prologue import Source
from distfp8.kernels.quantize import Quantized, Recomputed, amax, empty_quantized, quantize
from distfp8.kernels.scales import Blocks, FromAmax, FromInverse, Scaling
from distfp8.quantization import recompute
from distfp8.quantization.agreement import SAME_CALLS, state
from distfp8.quantization.first_steps import Provisional, agree_if_fitted, is_fitted
from distfp8.quantization.slots import GRADIENT, INPUT, Slot, table
from distfp8.quantization.specs import parse_spec
from distfp8.quantization.stack import active_step, in_autocast, replayed_scale, stated_recipe
from userbuffers.workspace import Workspace

_Some = Tensor | None
_Eight = tuple[_Some, _Some, _Some, _Some, _Some, _Some, _Some, _Some]
_Nine = tuple[_Some, _Some, _Some, _Some, _Some, _Some, _Some, _Some, _Some]


def _provisional(slot: Slot, device: torch.device, group: int | None) -> Provisional | None:
    """None once the stored scale can be taken as it is."""
    if is_fitted(slot) if group is None else agree_if_fitted([slot], [Workspace.from_handle(group)], stated_recipe()):
        return None
    return Provisional.of(slot, device)


def _delayed_scale(
    first: Any, role: int, device: torch.device, trains: bool, group: int | None
) -> tuple[Tensor | Provisional | None, Tensor | None]:
    """The stored scale, or None during warm-up; and where to record the amax, if anywhere."""
    slot, replays = table.slots[first + role], role != GRADIENT and recompute.in_backward()
    if role == INPUT and trains and not replays:
        slot.dry = recompute.in_shape_inference()
    if trains and table.slots[first].dry:
        return None, None
    if replays:
        return replayed_scale(slot), None
    if role == GRADIENT:
        assert slot.recipe is not None
        step, recipe = None, slot.recipe
        if slot.binding is not None:
            slot.binding.due = True
    else:
        step, recipe = (
            active_step() if slot.binding is None or in_autocast() else slot.binding.step(slot, device, trains)
        )
        if group is not None and not recipe.reduce_amax:
            raise ValueError("reduce_amax=False cannot serve sequence parallelism, whose ranks must share a scale.")
        if trains and role == INPUT:
            step.check_capture()
        if trains and slot.recipe is not recipe:
            # The input's slot speaks for all three, so it comes last.
            for sibling in reversed(slot.linear) if role == INPUT else (slot,):
                sibling.adopt(recipe, device)
    warming, steady = slot.warming(recipe), slot.fitted if group is None else slot.agreed
    provisional = None if steady or warming else _provisional(slot, device, group)
    if role != GRADIENT and not trains:
        return None if warming else provisional or slot.scale(device), None
    if step is not None:
        step.add(slot, warming)
        if provisional:
            step.provisional[slot] = provisional
    views, slot.touched = slot.views(device, recipe.amax_history_len), True
    return None if warming else provisional or views.scale, views.pending


def record_amax(x: Tensor, slots: Tensor, role: int) -> None:
    """For calibration: what a cast of `x` under delayed scaling would note, without the cast."""
    if (record := _delayed_scale(slots.item(), role, x.device, True, None)[1]) is not None:
        torch.maximum(record, amax(Source(x.detach())), out=record)


@operation(lambda x, _slots, _role: x.new_empty(x.shape))
def copy_and_record_amax(x: Tensor, slots: Tensor, role: int) -> Tensor:
    """For a compiled graph, which would drop an operation whose result is unused."""
    record_amax(x, slots, role)
    return x.clone(memory_format=torch.contiguous_format)


def _as_before(spec: str, scale_inv: Tensor | None, gathered: bool = False) -> Recomputed:
    dtype, scaling = parse_spec(spec, gathered)
    if isinstance(scaling, Blocks):
        return Recomputed(dtype, scaling)
    assert scale_inv is not None
    return Recomputed(dtype, FromInverse(scale_inv))


def _scaling(
    spec: str, slots: _Some, role: int, x: Tensor, trains: bool, group: int | None
) -> tuple[Any, Scaling | Provisional, _Some]:
    """The format, its scaling, and where to record the amax, if anywhere."""
    dtype, scaling = parse_spec(spec, group is not None)
    if slots is None:
        return dtype, scaling, None
    stored, record = _delayed_scale(slots.item(), role, x.device, trains, group)
    return dtype, scaling if stored is None else stored, record


def _shared_amax(source: Source, spec: str, group: int) -> Tensor:
    x, largest, workspace = source.x, amax(source), Workspace.from_handle(group)
    state(workspace, f"{len(x)} tokens of {x.shape[1]} features to scale {stated_recipe()}, as {spec}", SAME_CALLS)
    workspace.transport(x.device).maximum_(largest)
    return largest


def _fake(*args: Any) -> Any:
    spec, rows, columns, sums, _, _, _, group, activation_spec, activation_scale = args[5:]
    recomputed = None if activation_spec is None else _as_before(activation_spec, activation_scale)
    dtype, scaling = parse_spec(spec, group is not None)
    return tuple(empty_quantized(Source(*args[:5]), dtype, scaling, rows, columns, sums, recomputed))


@operation(_fake, shows_views=False)
def cast(
    x: Tensor,
    producer: int,
    option: int,
    eps: float,
    others: Sequence[Tensor | None],
    spec: str,
    rows: bool,
    columns: bool,
    sums: bool,
    slots: Tensor | None,
    role: int,
    trains: bool,
    group: int | None,
    activation_spec: str | None,
    activation_scale: Tensor | None,
) -> _Eight:
    """From the fields of a `Source` to those of `Quantized`. `slots` selects delayed scaling, and the ranks of `group`
    will gather the rows. The last two ask for an activation's columns, as its forward cast them."""
    source = tuple.__new__(Source, (x, producer, option, eps, others))
    dtype, scaling, record = _scaling(spec, slots, role, x, trains, group)
    if isinstance(scaling, Provisional):
        scaling = scaling.scale(amax(source) if group is None else _shared_amax(source, spec, group), dtype)
    elif group is not None and isinstance(scaling, FromAmax):
        scaling = scaling._replace(amax=_shared_amax(source, spec, group))
    recomputed = None if activation_spec is None else _as_before(activation_spec, activation_scale)
    return quantize(source, dtype, scaling, rows, columns, record, sums, recomputed)


def _fake_after_gemm(*args: Any) -> Any:
    product, (option, y) = Deferred(*args[:7]), args[7:9]
    out = product.a.new_empty((product.a.shape[0], product.b.shape[0]), dtype=product.dtype)
    return *_fake(*source_after(out, option, y), *args[9:16], None, *args[16:]), out if y is None else None


@operation(_fake_after_gemm)
def cast_after_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
    option: int,
    y: Tensor | None,
    spec: str,
    rows: bool,
    columns: bool,
    sums: bool,
    slots: Tensor | None,
    role: int,
    trains: bool,
    activation_spec: str | None,
    activation_scale: Tensor | None,
) -> _Nine:
    """As `cast`, of `source_after` a `Deferred` product. The last result is the product, unless it is a gradient."""
    product = Deferred(a, a_scale, b, b_scale, bias, dtype, fast)
    cast_dtype, scaling, record = _scaling(spec, slots, role, a, trains, None)
    recomputed = None if activation_spec is None else _as_before(activation_spec, activation_scale)
    if isinstance(scaling, Provisional):
        source = source_after(result := gemm(*product, None), option, y)
        scale = scaling.scale(amax(source), cast_dtype)
        return *quantize(
            source, cast_dtype, scale, rows, columns, record, sums, recomputed
        ), result if y is None else None
    out, made = gemm_quantize(product, option, y, cast_dtype, scaling, rows, columns, record, sums, recomputed)
    return *made, out


def _one_plane(result: Quantized, rows: bool) -> tuple[_Some, _Some]:
    return (result.rows, result.scale_inv) if rows else (result.columns, result.column_scales)


def _fake_again(*args: Any) -> Any:
    return _one_plane(empty_quantized(Source(*args[:5]), *_as_before(*args[5:]), args[7], not args[7]), args[7])


@operation(_fake_again)
def cast_again(
    x: Tensor,
    producer: int,
    option: int,
    eps: float,
    others: Sequence[Tensor | None],
    spec: str,
    scale_inv: Tensor | None,
    gathered: bool,
) -> tuple[_Some, _Some]:
    """A forward's input, for its weight's gradient: the rows if they are to be gathered, and otherwise the columns.

    The scales are returned for blocks alone. For a whole tensor, `scale_inv` is the forward's.
    """
    source, (dtype, scaling) = Source(x, producer, option, eps, others), _as_before(spec, scale_inv, gathered)
    return _one_plane(quantize(source, dtype, scaling, gathered, not gathered), gathered)
