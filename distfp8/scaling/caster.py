"""A linear's operands in the precision of one call: FP8 under a recipe, and the activations' dtype without one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distfp8.ops.activation import activate, activate_backward
from distfp8.ops.gemm_quantize import Deferred, source_after
from distfp8.ops.norm import normalize
from distfp8.ops.plane import Pair, dequantized
from distfp8.ops.source import ACTIVATION, DEQUANTIZE, NORM, PLAIN, Source
from distfp8.ops.stored import stored_columns, stored_rows
from distfp8.scaling.cast import cached_weight, cast, cast_after_gemm, cast_again, copy_cached_weight
from distfp8.scaling.slots import GRADIENT, INPUT, WEIGHT
from distfp8.scaling.specs import Precision

_NO_PLANE = (None, None)


class Operand(NamedTuple):
    """As `Quantized`, in planes. One that was not asked for may have no data."""

    rows: Pair
    columns: Pair
    sums: Tensor | None = None
    byproduct: Tensor | None = None  # a norm's statistics, or the input of an activation that came `AfterGemm`
    activation: Pair = _NO_PLANE


class AfterGemm(NamedTuple):
    """Stands for `source_after` an FP8 product that has not run yet, so that the two can be one kernel."""

    product: Deferred
    option: int
    y: Tensor | None


def activation_source(result: Tensor | Deferred, option: int, y: Tensor | None = None) -> Source | AfterGemm:
    return AfterGemm(result, option, y) if isinstance(result, Deferred) else source_after(result, option, y)


def _fields(source: Source) -> tuple[Tensor, int, int, float, Sequence[Tensor | None]]:
    """For an operation. The compiler would make the default eps symbolic, which two Functions cannot share."""
    return source if source.producer == NORM else (source.x, source.producer, source.option, 0.0, source.others)


def _written(source: Source) -> tuple[Tensor, Tensor | None]:
    """In x's dtype, and a norm's statistics."""
    x, producer, option, eps = source[:4]
    others: Any = source.others
    if producer == PLAIN:
        return x, None
    if producer == NORM:
        return normalize(x, others[0], others[1], eps, bool(option))
    return activate(x, option) if producer == ACTIVATION else activate_backward(others[0], x, option), None


def _column_sums(x: Tensor) -> Tensor:
    return x.sum(0, dtype=torch.promote_types(x.dtype, torch.float32))


def _planes(made: Any) -> tuple[Pair, Pair]:
    """From the first four fields of `Quantized`."""
    rows, columns, scale_inv, column_scales = made[:4]
    if columns is None:
        return (rows, scale_inv), _NO_PLANE
    return (rows, scale_inv), (columns, scale_inv if column_scales is None else column_scales)


class Caster(NamedTuple):
    dtype: torch.dtype  # of activations
    precision: Precision | None
    slots: Tensor
    trains: bool

    def cast(
        self, source: Any, role: int, wanted: tuple[bool, bool, bool], group: int | None, activation: Any = None
    ) -> Operand:
        """Of a `Source`, or of an `AfterGemm`. `wanted` says whether rows, columns and sums are. The ranks of `group`
        will gather the rows."""
        precision = self.precision
        if precision is None:
            x, statistics = _written(source)
            x = x.to(self.dtype)
            columns: Pair = (x.t(), None) if wanted[1] else _NO_PLANE
            return Operand((x, None), columns, _column_sums(x) if wanted[2] else None, statistics)
        spec, slots, trains = precision.casts[role], self.slots if precision.delayed else None, self.trains
        again, before = _NO_PLANE if activation is None else (precision.casts[INPUT], activation[0])
        made: Any
        if isinstance(source, AfterGemm):
            made = cast_after_gemm(*source.product, *source[1:], spec, *wanted, slots, role, trains, again, before)
            byproduct = made[8]
        else:
            made = cast(*_fields(source), spec, *wanted, slots, role, trains, group, again, before)
            byproduct = made[5]
        rows, columns = _planes(made)
        plane = _NO_PLANE if activation is None else (made[6], made[7] if precision.blocks else before)
        return Operand(rows, columns, made[4], byproduct, plane)

    def input_again(self, source: Source, scale_inv: Tensor | None, gathered: bool) -> Pair:
        """The rows that are to be gathered, or else the columns, under the forward's scale."""
        if self.precision is None:
            x = _written(source)[0].to(self.dtype)
            return (x if gathered else x.t(), None)
        data, scales = cast_again(*_fields(source), self.precision.casts[INPUT], scale_inv, gathered)
        assert data is not None
        return (data, scale_inv if scales is None else scales)

    def gradient(
        self, source: Any, rows: bool, columns: bool, sums: bool, group: int | None, activation: Any
    ) -> Operand:
        """In an activation's backward, `activation=(scale_inv,)` also asks for the columns of its output."""
        dy = self.cast(source, GRADIENT, (rows or not columns, columns, sums), group, activation)
        if activation is None or self.precision is not None:
            return dy
        output = self.input_again(Source(source.x, ACTIVATION, source.option), None, False)
        return Operand(dy.rows, dy.columns, dy.sums, None, output)

    def sums_alone(self, source: Source) -> Operand:
        return Operand(_NO_PLANE, _NO_PLANE, _column_sums(_written(source)[0]))

    def weight(
        self, weight: Tensor, scale_inv: Tensor | None, columns: bool, first_microbatch: bool | None
    ) -> tuple[Pair, Pair]:
        """Its rows, and what the backward needs: its columns, or a stored one as it is."""
        precision = self.precision
        if scale_inv is not None:
            rows = self.stored(weight, scale_inv, False)
            return rows, (weight, scale_inv) if columns else _NO_PLANE
        if precision is None:
            weight = weight.to(self.dtype)
            return (weight, None), (weight.t(), None) if columns else _NO_PLANE
        if first_microbatch is None:
            spec, slots, trains = precision.casts[WEIGHT], self.slots if precision.delayed else None, self.trains
            return _planes(
                cast(weight, PLAIN, 0, 0.0, (), spec, True, columns, False, slots, WEIGHT, trains, None, None, None)
            )
        fetch = copy_cached_weight if is_compiling() else cached_weight
        kept = fetch(weight, precision.casts[WEIGHT], self.slots, precision.delayed, self.trains, first_microbatch)
        return _planes((kept[0], kept[1] if columns else None, kept[2], kept[3]))

    def stored(self, weight: Tensor, scale_inv: Tensor, columns: bool) -> Pair:
        """Its bytes serve as they are, unless only one of it and the recipe has blocks."""
        precision = self.precision
        if precision is None:
            values = dequantized(weight, scale_inv).to(self.dtype)
            return (values.t() if columns else values, None)
        if precision.blocks == (scale_inv.dim() == 2):
            return stored_columns(weight, scale_inv) if columns else stored_rows(weight, scale_inv)
        source, wanted = Source(weight, DEQUANTIZE, others=(scale_inv,)), (not columns, columns, False)
        result = cast(*_fields(source), precision.casts[WEIGHT], *wanted, None, WEIGHT, False, None, None, None)
        return _planes(result)[columns]
