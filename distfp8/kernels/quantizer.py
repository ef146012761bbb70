"""The quantizer kernel's arguments, as csrc/quantize/api.h lays them out, and the entry point of each producer."""

from typing import Any

import torch
from torch import Tensor, float32

from distfp8.kernels import native
from distfp8.kernels.activation import of_one_dtype
from distfp8.kernels.matrix import ALIGNMENT, BLOCK, block_height
from distfp8.kernels.norm import forward_spec, readable
from distfp8.kernels.prologue import ACTIVATION, ACTIVATION_BACKWARD, NORM, PLAIN, Source
from distfp8.kernels.scales import Blocks, FromAmax, FromInverse

_Some = Tensor | None
CastTarget = tuple[int, int, _Some, float, bool, _Some, _Some, _Some, _Some]
CastJob = tuple[CastTarget, _Some, _Some, _Some]

_STORED, _INVERSE, _AMAX, _OWN_AMAX, _STRIPS, _SQUARES, _MEASURE = range(7)  # `ScaleRule`
NO_TARGET: CastTarget = (0, _STORED, None, 0.0, False, None, None, None, None)
MEASURE: CastTarget = (0, _MEASURE, None, 0.0, False, None, None, None, None)
_SLACK = ALIGNMENT - 1
_SHARES = (getattr(native.kernels, "MOST_SHARES", 0),)  # room for the parts of an amax


def empty_target(
    empty: native.Allocator, height: int, width: int, dtype: torch.dtype, scaling: Any, rows: bool, columns: bool
) -> CastTarget:
    """Its last four fields are the results, unwritten, and are the first four of `Quantized`."""
    wide, tall = (width + _SLACK) // ALIGNMENT * ALIGNMENT, (height + _SLACK) // ALIGNMENT * ALIGNMENT
    by_rows = empty((height, wide), (wide, 1), dtype) if rows else None
    by_columns = empty((width, tall), (tall, 1), dtype) if columns else None
    code, kind = native.TYPES[dtype], type(scaling)
    if kind is Blocks:
        together, epsilon, power_of_two = scaling
        scales = _block_scales(empty, height, width, together) if rows else None
        column_scales = _block_scales(empty, width, height, together) if columns else None
        rule = _STRIPS if together == 1 else _SQUARES
        return code, rule, None, epsilon, power_of_two, by_rows, by_columns, scales, column_scales
    if kind is FromInverse:
        return code, _INVERSE, scaling.scale_inv, 0.0, False, by_rows, by_columns, None, None
    scale_inv = empty((), (), float32)
    if kind is not FromAmax:
        return code, _STORED, scaling, 0.0, False, by_rows, by_columns, scale_inv, None
    amax, epsilon, power_of_two = scaling
    if amax is not None:
        return code, _AMAX, amax, epsilon, power_of_two, by_rows, by_columns, scale_inv, None
    return code, _OWN_AMAX, empty(_SHARES, (1,), float32), epsilon, power_of_two, by_rows, by_columns, scale_inv, None


def _block_scales(empty: native.Allocator, height: int, width: int, together: int) -> Tensor:
    across = (height + together - 1) // together
    return empty(((width + BLOCK - 1) // BLOCK, across), (across, 1), float32)


def launch(source: Source, job: CastJob, statistics: Tensor | None, recomputed: CastTarget) -> None:
    """`statistics` receives those of a norm that was given none."""
    x = queue = native.with_dense_rows(source.x)
    if source.producer == PLAIN:
        native.kernels.quantize(x, job, queue)
        return
    (_, producer, option, eps, others), kernels = source, native.kernels
    if producer == ACTIVATION:
        kernels.quantize_activation(x, option, job, queue)
        return
    assert others[0] is not None
    if producer == NORM:
        weight, bias, known = readable(others[0]), None if others[1] is None else readable(others[1]), others[2]
        statistics = statistics if known is None else known.contiguous()
        assert statistics is not None
        spec = forward_spec(weight, bias, eps, bool(option), statistics, known is not None)
        kernels.quantize_norm(x, spec, job, queue)
    elif producer == ACTIVATION_BACKWARD:
        grad, x = of_one_dtype(others[0], x)
        kernels.quantize_activation_backward(x, grad, option, recomputed, job, queue)
    else:
        scale_inv = others[0].contiguous()
        kernels.quantize_again(x, scale_inv.data_ptr(), block_height(x, scale_inv), job, queue)
