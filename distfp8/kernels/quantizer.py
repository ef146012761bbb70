"""How a matrix is cast, what comes of it, and the kernel's arguments, as csrc/quantize/api.h lays them out.

A prologue is a cheap function that the quantizer applies as it reads a matrix, so its result is never written in
16 bits.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, float32

from distfp8.kernels import native
from distfp8.kernels.activation import (
    activate,
    activate_backward,
    activate_backward_reference,
    activate_reference,
    is_gated,
    of_one_dtype,
)
from distfp8.kernels.matrix import BLOCK, E4M3, QuantizedMatrix, aligned, blocks_in, dequantized
from distfp8.kernels.norm import empty_statistics, forward_spec, normalize, normalize_reference, readable
from userbuffers import plan

_Some = Tensor | None
CastTarget = tuple[int, int, _Some, float, bool, _Some, _Some, _Some, _Some]
CastJob = tuple[CastTarget, _Some, _Some, _Some]

_STORED, _INVERSE, _AMAX, _OWN_AMAX, _STRIPS, _SQUARES, _MEASURE = range(7)  # `ScaleRule`
NO_TARGET: CastTarget = (0, _STORED, None, 0.0, False, None, None, None, None)


class Normalize(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    zero_centered: bool
    statistics: Tensor | None = None  # None has them computed


class Activate(NamedTuple):
    activation: int  # as in `activation.NAMES`


class ActivateBackward(NamedTuple):
    activation: int
    grad: Any  # of the activation's output


class Dequantize(NamedTuple):
    scale_inv: Tensor


class Stack(NamedTuple):
    below: tuple[Tensor, ...]  # further rows


Prologue = Normalize | Activate | ActivateBackward | Dequantize | Stack | None
_MOST_STACKED = 4  # as in csrc/quantize/api.h


def stacked(parts: tuple[Tensor, ...]) -> tuple[Tensor, Stack | None]:
    """Matrices one below another, as the quantizer's input. They are copied only if one of its tiles would span two."""
    alike = all([each.dtype == parts[0].dtype and each.stride() == (each.shape[1], 1) for each in parts])
    if 1 < len(parts) <= _MOST_STACKED and alike and not any([each.shape[0] % BLOCK for each in parts[:-1]]):
        return parts[0], Stack(parts[1:])
    return plan.cat(parts), None


def height_of(rows: int, prologue: Prologue) -> int:
    return rows + sum([each.shape[0] for each in prologue.below]) if type(prologue) is Stack else rows


def width_of(columns: int, prologue: Prologue) -> int:
    """Of its result, for an input with so many columns."""
    return columns // 2 if type(prologue) is Activate and is_gated(prologue.activation) else columns


def prologue_reference(x: Tensor, prologue: Prologue) -> tuple[Tensor, Tensor | None]:
    """The values, in FP32 at least if they are computed, and the statistics of a norm that was given none."""
    match prologue:
        case Normalize():
            y, statistics = normalize_reference(x, *prologue)
            return y, statistics if prologue.statistics is None else None
        case Activate(activation):
            return activate_reference(x, activation), None
        case ActivateBackward(activation, grad):
            return activate_backward_reference(grad, x, activation), None
        case Dequantize(scale_inv):
            return dequantized(x, scale_inv), None
        case Stack(below):
            return torch.cat([x, *below]), None
    return x, None


def written(x: Tensor, prologue: Prologue) -> tuple[Tensor, Tensor | None]:
    """The values in x's dtype, and a norm's statistics."""
    match prologue:
        case Normalize(weight, bias, eps, zero_centered):
            return normalize(x, weight, bias, eps, zero_centered)
        case Activate(activation):
            return activate(x, activation), None
        case ActivateBackward(activation, grad):
            return activate_backward(grad, x, activation), None
    assert prologue is None
    return x, None


class Quantizer(NamedTuple):
    """q = fp8(x * scale). Each scale is derived from the amax of its block, or of the whole if there are no blocks."""

    dtype: torch.dtype = E4M3
    block_height: int = 0  # as in `QuantizedMatrix`
    epsilon: float = 0.0  # the least amax
    power_of_two: bool = False
    # Without blocks, one of these may be given: the scale, that of an earlier cast of the same values, or the amax.
    scale: Tensor | None = None
    scale_inv: Tensor | None = None
    amax: Tensor | None = None
    record: Tensor | None = None  # is raised to the matrix's own amax, in the same pass

    def measures(self) -> bool:
        """Whether it takes a pass of its own over the matrix."""
        return not self.block_height and self.scale is None and self.scale_inv is None and self.amax is None

    def for_gather(self) -> "Quantizer":
        """Ranks' blocks join only if each is one token high. Powers of two can be transposed without new error."""
        return self._replace(block_height=1, power_of_two=True) if self.block_height else self

    def again(self, scale_inv: Tensor | None) -> "Quantizer":
        """For the bits of an earlier cast, given its one scale. Blocks find theirs again."""
        return self if self.block_height else self._replace(scale_inv=scale_inv)


class Wanted(NamedTuple):
    rowwise: bool = True
    columnwise: bool = False
    sums: bool = False
    activation: Quantizer | None = None  # in an activation's backward, for its output too, from the same read


ROWWISE, COLUMNWISE = Wanted(), Wanted(False, True)


class Cast(NamedTuple):
    """What was not `Wanted` is None."""

    rowwise: QuantizedMatrix | None = None
    columnwise: QuantizedMatrix | None = None  # the transpose
    sums: Tensor | None = None  # of each column before the cast, in FP32: a bias's gradient
    statistics: Tensor | None = None  # of a norm that was given none
    activation: QuantizedMatrix | None = None  # columnwise

    def only(self) -> QuantizedMatrix:
        """The one side that was wanted, or else the rowwise one."""
        side = self.rowwise or self.columnwise
        assert side is not None
        return side


def _empty_matrix(like: Tensor, rows: int, columns: int, quantizer: Quantizer, scale_inv: _Some) -> QuantizedMatrix:
    if height := quantizer.block_height:
        scale_inv = like.new_empty(blocks_in(columns), blocks_in(rows, height), dtype=float32)
    return QuantizedMatrix(like.new_empty(rows, aligned(columns), dtype=quantizer.dtype), scale_inv, height)


def empty_cast(like: Tensor, rows: int, columns: int, quantizer: Quantizer, prologue: Prologue, wanted: Wanted) -> Cast:
    """The unwritten results for an input of this shape."""
    scale_inv, statistics, activation = quantizer.scale_inv, None, None
    if scale_inv is None and not quantizer.block_height:
        scale_inv = like.new_empty((), dtype=float32)
    if type(prologue) is Normalize and prologue.statistics is None:
        statistics = empty_statistics(like, prologue.bias)
    if (again := wanted.activation) is not None:
        assert type(prologue) is ActivateBackward
        activation = _empty_matrix(like, width_of(columns, Activate(prologue.activation)), rows, again, again.scale_inv)
    width = width_of(columns, prologue)
    return Cast(
        _empty_matrix(like, rows, width, quantizer, scale_inv) if wanted.rowwise else None,
        _empty_matrix(like, width, rows, quantizer, scale_inv) if wanted.columnwise else None,
        like.new_empty(width, dtype=float32) if wanted.sums else None,
        statistics,
        activation,
    )


def target_of(quantizer: Quantizer, rowwise: QuantizedMatrix | None, columnwise: QuantizedMatrix | None) -> CastTarget:
    rows, scales, _ = rowwise or (None, None, 0)
    columns, column_scales, _ = columnwise or (None, None, 0)
    if quantizer.block_height:
        rule, value = _STRIPS if quantizer.block_height == 1 else _SQUARES, None
    elif quantizer.scale_inv is not None:
        rule, value, scales, column_scales = _INVERSE, quantizer.scale_inv, None, None
    else:
        scales, column_scales = column_scales if scales is None else scales, None
        assert scales is not None
        rule, value = (_AMAX, quantizer.amax) if quantizer.scale is None else (_STORED, quantizer.scale)
        if value is None:
            rule, value = _OWN_AMAX, scales.new_empty(native.kernels.MOST_SHARES)
    how = native.TYPES[quantizer.dtype], rule, value, quantizer.epsilon, quantizer.power_of_two
    return *how, rows, columns, scales, column_scales


def casting(cast: Cast, rows: int, quantizer: Quantizer, wanted: Wanted) -> tuple[CastJob, CastTarget]:
    """What has the kernel write `cast`: its job, and the target for the activation."""
    partial_sums = None if cast.sums is None else cast.sums.new_empty(blocks_in(rows) * len(cast.sums))
    job = target_of(quantizer, cast.rowwise, cast.columnwise), quantizer.record, cast.sums, partial_sums
    return job, NO_TARGET if wanted.activation is None else target_of(wanted.activation, None, cast.activation)


def measuring(amax: Tensor) -> tuple[CastJob, CastTarget]:
    return ((0, _MEASURE, None, 0.0, False, None, None, None, None), amax, None, None), NO_TARGET


def launch(x: Tensor, prologue: Prologue, job: CastJob, activation: CastTarget, statistics: Tensor | None) -> None:
    """`statistics` receives those of a norm that was given none."""
    x, kernels, stream = native.with_dense_rows(x), native.kernels, native.stream(x)
    match prologue:
        case None:
            kernels.quantize(x, job, stream)
        case Stack(below):
            kernels.quantize_stacked([x, *below], job, stream)
        case Normalize(weight, bias, eps, zero_centered, known):
            weight, bias = readable(weight), None if bias is None else readable(bias)
            statistics = statistics if known is None else known.contiguous()
            assert statistics is not None
            spec = forward_spec(weight, bias, eps, zero_centered, statistics, known is not None)
            kernels.quantize_norm(x, spec, job, stream)
        case Activate(index):
            kernels.quantize_activation(x, index, job, stream)
        case ActivateBackward(index, grad):
            grad, x = of_one_dtype(grad, x)
            kernels.quantize_activation_backward(x, grad, index, activation, job, stream)
        case Dequantize(scale_inv):
            scale_inv = scale_inv.contiguous()
            kernels.quantize_again(x, scale_inv.data_ptr(), QuantizedMatrix.of(x, scale_inv).block_height, job, stream)
