"""The passes of a grouped linear, and the two operations that run them.

As in experts_passes.py, the input is cast by rows alone, and the backward turns those bytes into columns.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.functional.dense_config import Tensors, Wgrad, take
from distfp8.functional.experts_passes import run_weight_gradient
from distfp8.functional.grouped_config import Gradients, GroupedConfig, Inputs, Kept
from distfp8.kernels.grouped_gemm import gemm_by_rows
from distfp8.kernels.grouped_quantize import amax_of_groups, quantize_groups, sums_of_groups, take_columns
from distfp8.kernels.groups import Groups
from distfp8.kernels.library import pass_operation
from distfp8.kernels.matrix import BLOCK, QuantizedMatrix
from distfp8.kernels.quantizer import ROWWISE, Cast, Wanted
from distfp8.quantization.cast import CURRENT, Scale, begin, calibrate, scaled
from distfp8.quantization.slots import GRADIENT, INPUT, WEIGHT, table
from distfp8.quantization.specs import Precision
from distfp8.quantization.weight import Casts
from userbuffers import plan

_MISCOUNTED = "The counts of a grouped linear must be at least 0, and add up to {} of its input."


def _check_counts(counts: Tensor, rows: int, spare_rows: bool) -> None:
    fits = counts.sum() <= rows if spare_rows else counts.sum() == rows
    assert_async(fits & (counts.amin() >= 0), _MISCOUNTED.format("no more than the rows" if spare_rows else "the rows"))


def _clear_spare_rows(out: Tensor, counts: Tensor) -> None:
    out.masked_fill_(torch.arange(len(out), device=out.device)[:, None] >= counts.sum(), 0)


def _cast(precision: Precision | None, role: int, x: Tensor, groups: Groups, wanted: Wanted, scale: Scale) -> Cast:
    def measure() -> Tensor:
        return amax_of_groups(x, groups)

    if precision is None:
        calibrate(scale, measure)
        return Cast(QuantizedMatrix(x), QuantizedMatrix(x.t()), sums_of_groups(x, groups) if wanted.sums else None)
    quantizer = precision.quantizers[role]
    quantizer = quantizer.for_gather() if role == INPUT else quantizer._replace(block_height=int(precision.blocks))
    return quantize_groups(x, groups, scaled(quantizer, measure, scale), wanted)


def _product(config: GroupedConfig, rows: Any, weight: Any, groups: Groups, bias: Tensor | None, fast: bool) -> Tensor:
    out = gemm_by_rows(rows, weight, groups, config.key.dtype, bias, fast)
    if config.key.spare_rows:
        plan.call(_clear_spare_rows, out, groups.counts)
    return out


def _forward(config: GroupedConfig, tensors: Tensors) -> Tensors:
    """From `Inputs`, the input's `Scale`, the weight's `Casts` and, if it has none, its parts, to the output and the
    first of `Kept`."""
    key, given = config.key, iter(tensors)
    inputs, scale, casts = take(Inputs, given), take(Scale, given), take(Casts, given)
    parts: Any = tuple(given)
    if not key.checked:
        plan.call(_check_counts, inputs.counts, inputs.x.shape[0], key.spare_rows)
    counts = inputs.counts.new_empty(key.groups, 1, dtype=torch.int32).copy_(inputs.counts[:, None])
    groups = Groups.of(counts, inputs.x.shape[0])
    rows = _cast(config.precision, INPUT, inputs.x.contiguous(), groups, ROWWISE, scale).only()
    stored = config.stored
    weight = stored.operand(parts, inputs.scale_inv, False) if stored else config.layers.rowwise(parts, casts)
    out = _product(
        config, rows, weight, groups, None if inputs.bias is None else inputs.bias.to(key.dtype), config.fast[0]
    )
    if not config.differentiable:
        return (out,)
    again = config.keeps_x and not rows.block_height  # a second cast of the input then takes this one's scale
    return out, counts, rows.data if config.keeps_rows else None, rows.scale_inv if config.keeps_rows or again else None


def _input_columns(config: GroupedConfig, x: Tensor | None, kept: Kept, groups: Groups) -> QuantizedMatrix:
    precision = config.precision
    if x is None:
        assert precision is not None and kept.rows is not None
        rows = QuantizedMatrix(kept.rows, kept.rows_scale_inv, int(precision.blocks))
    elif precision is None or precision.override == "high_precision":
        rows = QuantizedMatrix(x.contiguous())
    else:
        rows = quantize_groups(
            x, groups, precision.quantizers[INPUT].for_gather().again(kept.rows_scale_inv), ROWWISE
        ).only()
    if config.backward_precision is None:
        rows = QuantizedMatrix(rows.dequantized(config.in_features, config.key.dtype))
    return take_columns(rows, config.in_features, None, groups, BLOCK)


def weight_gradient(config: Any, counts: Tensor, rows: int, operands: Any, target: Any) -> Tensor:
    """`target` is as `Bypass` gives it. The result is as in `Gradients`."""
    target = [None if each is None else each.view(config.key.groups, *config.key.matrix) for each in target]
    return run_weight_gradient(config, 0, counts, rows, operands, target).view(config.dw_shape)


def _backward(call: tuple[GroupedConfig, Wgrad], tensors: Any) -> Tensors:
    """From the gradient's `Scale` and the weight gradient's target, among the tensors of `grouped_backward`, to the
    `Gradients`. Then come the four operands of a GEMM that is left for later."""
    (config, wgrad), given = call, iter(tensors)
    dy, scale, target = next(given), take(Scale, given), (next(given), next(given))
    x, scale_inv, kept, parts = next(given), next(given), take(Kept, given), tuple(given)
    wanted, groups = config.wanted, Groups.of(kept.counts, dy.shape[0])
    sides = Wanted(wanted.x or not wgrad, bool(wgrad), wanted.bias)
    rows, columns, sums, _, _ = _cast(config.backward_precision, GRADIENT, dy.contiguous(), groups, sides, scale)
    dx = None
    if wanted.x:
        stored, casts = config.stored, (kept.weight, kept.weight_scale_inv)
        weight = stored.operand(parts, scale_inv, True) if stored else config.layers.columnwise(parts, *casts)
        dx = _product(config, rows, weight, groups, None, config.fast[1])
        del weight
    del rows
    if not wgrad:
        return dx, sums, None
    operands = *columns[:2], *_input_columns(config, x, kept, groups)[:2]  # type: ignore[index]
    if wgrad == Wgrad.LATER:
        return dx, sums, None, *operands
    return dx, sums, weight_gradient(config, kept.counts, groups.rows, operands, target)


def _run_forward(config: GroupedConfig, handle: Tensor | None, tensors: Any) -> Tensors:
    key, inputs, parts = config.key, tensors[: len(Inputs._fields)], tensors[len(Inputs._fields) :]
    slots = None if handle is None else table.slots[handle.tolist()].linear  # type: ignore[call-overload]
    scale = begin(slots, INPUT, inputs[0].device, key.trains) if config.delayed and slots else CURRENT
    casts = Casts()
    if not key.stored and key.first_microbatch is not None and slots:
        casts = config.layers.casts(parts, key.trains, slots[WEIGHT], key.first_microbatch)
    elif not key.stored:
        casts = config.layers.casts(parts, config.wanted.x)
    results = plan.run(_forward, config, (*inputs, *scale, *casts, *(parts if casts.rowwise is None else ())))
    return (*results, *config.layers.kept(casts, key.first_microbatch is not None)) if config.wanted.x else results


def _shapes_of_forward(config: GroupedConfig, tensors: Tensors) -> Tensors:
    with plan.shapes_only():
        return _run_forward(config, None, tensors)


@pass_operation(_shapes_of_forward, results=1 + len(Kept._fields))
def grouped_forward(config: GroupedConfig, handles: Tensors, tensors: Tensors) -> Tensors:
    """From `Inputs` and the weight's parts to the output and `Kept`."""
    return _run_forward(config, handles[0], tensors)


def _shapes_of_backward(config: GroupedConfig, tensors: Any) -> Tensors:
    dy = tensors[0]
    sums = dy.new_empty(config.key.groups, dy.shape[1], dtype=torch.promote_types(dy.dtype, torch.float32))
    found = (
        dy.new_empty(dy.shape[0], config.in_features),
        sums,
        dy.new_empty(config.dw_shape, dtype=config.dw_dtypes[0]),
    )
    return tuple([each if wanted else None for each, wanted in zip(found, config.wanted)])


@pass_operation(_shapes_of_backward, results=len(Gradients._fields), shows_views=False)
def grouped_backward(
    config: GroupedConfig, handles: Any, tensors: Any, wgrads: tuple[Wgrad, ...] = (), target: Tensors = (None, None)
) -> Tensors:
    """From the output's gradient, any saved input and scale_inv, `Kept` and any saved parts, to the `Gradients`."""
    dy, scale = tensors[0], CURRENT
    if config.delayed and (config.precision is None or config.backward_precision is not None):
        scale = begin(table.slots[handles[0].tolist()].linear, GRADIENT, dy.device, True)
    return plan.run(_backward, (config, (wgrads or config.wgrads)[0]), (dy, *scale, *target, *tensors[1:]))
