"""The quantizer kernel's arguments, as csrc/quantize/api.h lays them out, and the entry point of each producer."""

import torch
from torch import Tensor

from distfp8.ops import native
from distfp8.ops.activation import of_one_dtype
from distfp8.ops.norm import forward_spec, readable
from distfp8.ops.plane import block_height
from distfp8.ops.scales import Blocks, FromAmax, Scaling
from distfp8.ops.source import ACTIVATION, ACTIVATION_BACKWARD, NORM, PLAIN, Source

_Some = Tensor | None
CastTarget = tuple[int, int, _Some, float, bool, _Some, _Some, _Some, _Some]
CastJob = tuple[CastTarget, _Some, _Some, _Some]

_STORED, _INVERSE, _AMAX, _OWN_AMAX, _STRIPS, _SQUARES, _MEASURE = range(7)  # `ScaleRule`
NO_TARGET: CastTarget = (0, _STORED, None, 0.0, False, None, None, None, None)
MEASURE: CastTarget = (0, _MEASURE, None, 0.0, False, None, None, None, None)


def cast_target(
    x: Tensor, dtype: torch.dtype, scaling: Scaling, rows: _Some, columns: _Some, scale_inv: _Some, column_scales: _Some
) -> CastTarget:
    value, epsilon, power_of_two = None, 0.0, False
    if isinstance(scaling, Tensor):
        rule, value = _STORED, scaling
    elif isinstance(scaling, FromAmax):
        rule, (value, epsilon, power_of_two) = _AMAX, scaling
        if value is None:
            rule, value = _OWN_AMAX, native.allocator(x)((native.kernels.MOST_SHARES,), (1,), torch.float32)
    elif isinstance(scaling, Blocks):
        height, epsilon, power_of_two = scaling
        rule = _STRIPS if height == 1 else _SQUARES
    else:
        rule, value = _INVERSE, scaling.scale_inv
    return native.TYPES[dtype], rule, value, epsilon, power_of_two, rows, columns, scale_inv, column_scales


def launch(source: Source, job: CastJob, statistics: Tensor | None, recomputed: CastTarget) -> None:
    """`statistics` receives those of a norm that was given none."""
    x, producer, option, eps, others = source
    x, kernels, queue = native.with_dense_rows(x), native.kernels, native.queue(x)
    if producer == PLAIN:
        kernels.quantize(x, job, queue)
        return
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
