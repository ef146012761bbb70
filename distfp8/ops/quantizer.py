"""The quantizer kernel's arguments, as csrc/quantize/api.h lays them out, and the entry point of each producer."""

import torch
from torch import Tensor

from distfp8.ops import native
from distfp8.ops.activation import of_one_dtype
from distfp8.ops.native import address, matrix
from distfp8.ops.norm import forward_spec, readable
from distfp8.ops.plane import block_height
from distfp8.ops.scales import Blocks, FromAmax, FromInverse, Scaling
from distfp8.ops.source import ACTIVATION, ACTIVATION_BACKWARD, NORM, PLAIN, Source

CastTarget = tuple[int, int, int, float, bool, int, int, int, int]
CastJob = tuple[CastTarget, int, int, int]

_STORED, _INVERSE, _AMAX, _OWN_AMAX, _STRIPS, _SQUARES, _MEASURE = range(7)  # `ScaleRule`
NO_TARGET: CastTarget = (0, _STORED, 0, 0.0, False, 0, 0, 0, 0)
MEASURE: CastTarget = (0, _MEASURE, 0, 0.0, False, 0, 0, 0, 0)


def cast_target(
    dtype: torch.dtype,
    scaling: Scaling,
    shares: Tensor | None,
    rows: Tensor | None,
    columns: Tensor | None,
    scale_inv: Tensor | None,
    column_scales: Tensor | None,
) -> CastTarget:
    """`shares` is the room in which a source's own amax is found."""
    if isinstance(scaling, FromAmax):
        amax, epsilon, power_of_two = scaling
        kind, value = (_OWN_AMAX, shares) if amax is None else (_AMAX, amax)
        rule = kind, address(value), epsilon, power_of_two
    elif isinstance(scaling, Blocks):
        rule = _STRIPS if scaling.height == 1 else _SQUARES, 0, scaling.epsilon, scaling.power_of_two
    elif isinstance(scaling, FromInverse):
        rule = _INVERSE, scaling.scale_inv.data_ptr(), 0.0, False
    else:
        rule = _STORED, scaling.data_ptr(), 0.0, False
    return native.TYPES[dtype], *rule, address(rows), address(columns), address(scale_inv), address(column_scales)


def launch(source: Source, job: CastJob, statistics: Tensor | None, recomputed: CastTarget) -> None:
    """`statistics` receives those of a norm that was given none."""
    x, producer, option, eps, others = source
    x, kernels, queue = native.with_dense_rows(x), native.kernels, native.queue(x)
    if producer == PLAIN:
        kernels.quantize(matrix(x), job, queue)
        return
    if producer == ACTIVATION:
        kernels.quantize_activation(matrix(x), option, job, queue)
        return
    assert others[0] is not None
    if producer == NORM:
        weight, bias, known = readable(others[0]), None if others[1] is None else readable(others[1]), others[2]
        statistics = statistics if known is None else known.contiguous()
        assert statistics is not None
        spec = forward_spec(weight, bias, eps, bool(option), statistics, known is not None)
        kernels.quantize_norm(matrix(x), spec, job, queue)
    elif producer == ACTIVATION_BACKWARD:
        grad, x = of_one_dtype(others[0], x)
        kernels.quantize_activation_backward(matrix(x), matrix(grad), option, recomputed, job, queue)
    else:
        scale_inv = others[0].contiguous()
        kernels.quantize_again(matrix(x), scale_inv.data_ptr(), block_height(x, scale_inv), job, queue)
