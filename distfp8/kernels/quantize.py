"""Casting a source to FP8, as operands for products along its rows and along its columns."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.kernels import native
from distfp8.kernels.activation import activate_backward, in_kernels, is_gated
from distfp8.kernels.matrix import ALIGNMENT, BLOCK, QuantizedMatrix, aligned, block_height, blocks_in
from distfp8.kernels.norm import empty_statistics
from distfp8.kernels.prologue import (
    ACTIVATION,
    ACTIVATION_BACKWARD,
    DEQUANTIZE,
    NORM,
    Source,
    produce_reference,
    width_of,
)
from distfp8.kernels.quantizer import MEASURE, NO_TARGET, CastJob, CastTarget, empty_target, launch
from distfp8.kernels.scales import Blocks, FromAmax, FromInverse, Scaling, current_scale, to_fp8


class Recomputed(NamedTuple):
    """Asks an activation's backward for the activation's own columns too, from the same read of its input."""

    dtype: torch.dtype
    scaling: FromInverse | Blocks


class Quantized(NamedTuple):
    """What was not asked for is None. Planes are laid out as `QuantizedMatrix` says."""

    rows: Tensor | None
    columns: Tensor | None
    scale_inv: Tensor | None  # of the rows; one scale serves the columns too. FromInverse has it already.
    column_scales: Tensor | None = None  # for blocks
    sums: Tensor | None = None  # of each column before the cast, in FP32: a bias's gradient
    statistics: Tensor | None = None  # of a norm that was given none
    activation: Tensor | None = None  # the `Recomputed` columns
    activation_scales: Tensor | None = None  # for blocks


def prepared(
    source: Source,
    dtype: torch.dtype,
    scaling: Scaling,
    rows: bool,
    columns: bool,
    record: Tensor | None,
    sums: bool,
    recomputed: Recomputed | None,
) -> tuple[Quantized, CastJob, CastTarget]:
    """The unwritten results, and what has the kernel write them: its job, and the target of `recomputed`."""
    x, producer = source.x, source.producer
    empty, (height, width) = native.allocator(x), x.shape
    totals = partial_sums = statistics = None
    if producer == ACTIVATION:
        width = width_of(x, producer, source.option)
    elif producer == NORM and source.others[2] is None:
        statistics = empty_statistics(x, source.others[1])
    target, again = empty_target(empty, height, width, dtype, scaling, rows, columns), NO_TARGET
    if recomputed is not None:
        again = empty_target(empty, height, width_of(x, ACTIVATION, source.option), *recomputed, False, True)
    if sums:
        totals = empty((width,), (1,), torch.float32)
        partial_sums = empty((blocks_in(height) * width,), (1,), torch.float32)
    fields = target[5], target[6], target[7], target[8], totals, statistics, again[6], again[8]
    result = tuple.__new__(Quantized, fields)  # in half the constructor's time
    return result, (target, record, totals, partial_sums), again


def empty_quantized(
    source: Source,
    dtype: torch.dtype,
    scaling: Scaling,
    rows: bool,
    columns: bool,
    sums: bool = False,
    recomputed: Recomputed | None = None,
) -> Quantized:
    """What `quantize` returns, unwritten."""
    return prepared(source, dtype, scaling, rows, columns, None, sums, recomputed)[0]


def _largest(x: Tensor) -> Tensor:
    if not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    return x.abs().amax().float().nan_to_num(nan=torch.inf, posinf=torch.inf)


def amax_reference(source: Source) -> Tensor:
    return _largest(produce_reference(source)[0])


def _for_kernel(source: Source) -> Source:
    """An activation that the kernel does not know is written out first."""
    if source.producer in (ACTIVATION, ACTIVATION_BACKWARD) and not in_kernels(source.option):
        return Source(produce_reference(source)[0])
    return source


def amax(source: Source) -> Tensor:
    """max |x|. NaN counts as +Inf, which a MAX collective cannot drop."""
    x, producer, _, _, others = source = _for_kernel(source)
    if not native.runs_kernels(x):
        return amax_reference(source)
    result = x.new_empty((), dtype=torch.float32)
    statistics = empty_statistics(x, others[1]) if producer == NORM and others[2] is None else None
    launch(source, (MEASURE, result, None, None), statistics, NO_TARGET)
    return result


def _padded(data: Tensor) -> Tensor:
    width = data.shape[1]
    padded = pad(data.view(torch.uint8), (0, aligned(width) - width)) if width % ALIGNMENT else data.view(torch.uint8)
    return padded.clone(memory_format=torch.contiguous_format).view(data.dtype)


def _in_blocks(x: Tensor, dtype: torch.dtype, scaling: Blocks) -> tuple[Tensor, Tensor]:
    (height, width), tall = x.shape, scaling.height
    whole = pad(x.float(), (0, -width % BLOCK, 0, -height % tall))
    blocks = whole.reshape(blocks_in(height, tall), tall, blocks_in(width), BLOCK)
    largest = blocks.abs().amax((1, 3), keepdim=True)
    scale = current_scale(largest.clamp(min=scaling.epsilon), dtype, scaling.power_of_two)
    data = to_fp8(blocks, scale, dtype).reshape(whole.shape)[:height, :width]
    return _padded(data), scale[:, 0, :, 0].reciprocal().t().clone(memory_format=torch.contiguous_format)


def _planes(x: Tensor, dtype: torch.dtype, scaling: Scaling, rows: bool, columns: bool) -> Quantized:
    if isinstance(scaling, Blocks):
        by_rows, scale_inv = _in_blocks(x, dtype, scaling) if rows else (None, None)
        by_columns, column_scales = _in_blocks(x.t(), dtype, scaling) if columns else (None, None)
        return Quantized(by_rows, by_columns, scale_inv, column_scales)
    if isinstance(scaling, FromAmax):
        largest = _largest(x) if scaling.amax is None else scaling.amax
        inverse = current_scale(largest.clamp(min=scaling.epsilon), dtype, scaling.power_of_two).reciprocal()
    else:
        inverse = scaling.scale_inv if isinstance(scaling, FromInverse) else scaling.reciprocal()
    # This can be an ulp from the scale, but it is all that a second cast knows, and the two must round ties alike.
    data, scale_inv = to_fp8(x, inverse.reciprocal(), dtype), None if isinstance(scaling, FromInverse) else inverse
    return Quantized(_padded(data) if rows else None, _padded(data.t()) if columns else None, scale_inv)


def quantize_reference(
    source: Source,
    dtype: torch.dtype,
    scaling: Scaling,
    rows: bool,
    columns: bool,
    record: Tensor | None = None,
    sums: bool = False,
    recomputed: Recomputed | None = None,
) -> Quantized:
    x, statistics = produce_reference(source)
    if record is not None:
        torch.maximum(record, _largest(x), out=record)
    totals = x.sum(0, dtype=torch.float32) if sums else None
    result = _planes(x, dtype, scaling, rows, columns)._replace(sums=totals, statistics=statistics)
    if recomputed is None:
        return result
    activation = produce_reference(Source(source.x, ACTIVATION, source.option))[0]
    return _with_activation(result, _planes(activation, *recomputed, False, True))


def _takes_one_read(source: Source, scaling: Scaling, recomputed: Recomputed | None) -> bool:
    """Whether a tile of an activation's inputs makes whole tiles of all that its backward is asked for."""
    if not in_kernels(source.option):
        return False
    blocked = isinstance(scaling, Blocks)
    if recomputed is not None and isinstance(recomputed.scaling, Blocks) != blocked:
        return False
    return not is_gated(source.option) or source.x.shape[1] // 2 % (BLOCK if blocked else ALIGNMENT) == 0


def _with_activation(result: Quantized, activation: Quantized) -> Quantized:
    return result._replace(activation=activation.columns, activation_scales=activation.column_scales)


def quantize(
    source: Source,
    dtype: torch.dtype,
    scaling: Scaling,
    rows: bool,
    columns: bool,
    record: Tensor | None = None,
    sums: bool = False,
    recomputed: Recomputed | None = None,
) -> Quantized:
    """Finite values saturate; Inf and NaN become NaN. `record` is raised to the source's amax in the same pass."""
    if not native.runs_kernels(source.x):
        return quantize_reference(source, dtype, scaling, rows, columns, record, sums, recomputed)
    if source.producer == ACTIVATION_BACKWARD and not _takes_one_read(source, scaling, recomputed):
        x, _, option, _, others = source
        assert others[0] is not None
        gradient = Source(activate_backward(others[0].float(), x.float(), option))
        result = quantize(gradient, dtype, scaling, rows, columns, record, sums)
        if recomputed is None:
            return result
        return _with_activation(result, quantize(Source(x, ACTIVATION, option), *recomputed, False, True))
    if source.producer == ACTIVATION:
        source = _for_kernel(source)

    result, job, again = prepared(source, dtype, scaling, rows, columns, record, sums, recomputed)
    launch(source, job, result.statistics, again)
    return result


def transpose_reference(data: Tensor, width: int) -> Tensor:
    return _padded(data[:, :width].t())


def transpose(plane: QuantizedMatrix, width: int) -> QuantizedMatrix:
    """The same values as an operand along the other dimension. `width` is the length of a row without padding.

    Blocks of 1 x 128 are cast again. Where their scales are powers of two, that rounds only what underflows.
    """
    data, scale_inv = plane
    if scale_inv is None:
        return QuantizedMatrix(data.t(), None)
    if height := block_height(data, scale_inv):
        if height == 1:
            again = quantize(
                Source(data[:, :width], DEQUANTIZE, others=(scale_inv,)), data.dtype, Blocks(1), False, True
            )
            assert again.columns is not None
            return QuantizedMatrix(again.columns, again.column_scales)
        scale_inv = scale_inv.t().clone(memory_format=torch.contiguous_format)
    if not native.runs_kernels(data):
        return QuantizedMatrix(transpose_reference(data, width), scale_inv)
    columns = data.new_empty(width, aligned(len(data)))
    native.kernels.transpose(data[:, :width], columns.data_ptr(), native.stream(data))
    return QuantizedMatrix(columns, scale_inv)
