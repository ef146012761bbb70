"""A linear's operands in the precision of one call: FP8 under a recipe, and the activations' dtype without one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from distfp8.kernels.activation import activate, activate_backward
from distfp8.kernels.gathered import GatheredWeight
from distfp8.kernels.gemm_quantize import Deferred, source_after
from distfp8.kernels.matrix import E4M3, Pair, dequantized
from distfp8.kernels.norm import normalize
from distfp8.kernels.prologue import ACTIVATION, DEQUANTIZE, NORM, PLAIN, Source, width_of
from distfp8.kernels.stored import stored_columns, stored_rows
from distfp8.quantization.cast import cast, cast_after_gemm, cast_again, copy_and_record_amax, record_amax
from distfp8.quantization.slots import GRADIENT, INPUT, WEIGHT
from distfp8.quantization.specs import Precision
from distfp8.quantization.weight_cache import cached_weight, copy_cached_weight
from distfp8.settings import notice

_NO_PLANE = (None, None)
_OTHER_RECIPE = (
    "a weight that was gathered in FP8 is used outside FP8 or under another recipe, and keeps that rounding. "
    "Give enable_fp8_all_gather the recipe that the layers run under, or leave the layer out with its `filter`."
)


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
    calibrating: bool = False
    regathered: bool = False  # FSDP2 frees the weight until the backward, which a saved cast of it would defeat

    def _unquantized(self, x: Tensor, role: int) -> Tensor:
        x = x.to(self.dtype)
        if self.calibrating and is_compiling():
            return copy_and_record_amax(x, self.slots, role)
        if self.calibrating:
            record_amax(x, self.slots, role)
        return x

    def _without_fp8(self) -> "Caster":
        return Caster(self.dtype, None, self.slots, self.trains)

    def cast(
        self, source: Any, role: int, wanted: tuple[bool, bool, bool], group: int | None, activation: Any = None
    ) -> Operand:
        """Of a `Source`, or of an `AfterGemm`. `wanted` says whether rows, columns and sums are. The ranks of `group`
        will gather the rows."""
        precision = self.precision
        if precision is None:
            x, statistics = _written(source)
            x = self._unquantized(x, role)
            columns: Pair = (x.t(), None) if wanted[1] else _NO_PLANE
            return Operand((x, None), columns, _column_sums(x) if wanted[2] else None, statistics)
        spec, slots, trains = precision.casts[role], self.slots if precision.delayed else None, self.trains
        again, before = _NO_PLANE if activation is None else (precision.casts[INPUT], activation[0])
        wanted = wanted if precision.override is None else (wanted[0], False, wanted[2])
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

    def kept_input(self, source: Any, made: Operand, gathered: bool) -> Pair:
        """As `input_again`, from the forward's own cast of `source`."""
        if self.precision is None or self.precision.override is None:
            return made.rows if gathered else made.columns
        source = Source(made.byproduct, ACTIVATION, source.option) if isinstance(source, AfterGemm) else source  # type: ignore[arg-type]
        return self.input_again(source, made.rows[1], gathered)

    def input_again(self, source: Source, scale_inv: Tensor | None, gathered: bool) -> Pair:
        """The rows that are to be gathered, or else the columns, under the forward's scale."""
        precision = self.precision
        if precision is not None and precision.override is None:
            return self._cast_again(source, INPUT, scale_inv, gathered)
        if precision is not None and precision.override == "dequantized":
            rows = self._cast_again(source, INPUT, scale_inv, True) if gathered else self._current(source, INPUT, True)
            x = dequantized(*rows)[:, : width_of(*source[:3])].to(self.dtype).contiguous()
        else:
            x = _written(source)[0].to(self.dtype)
        return (x if gathered else x.t(), None)

    def _cast_again(self, source: Source, role: int, scale_inv: Tensor | None, gathered: bool) -> Pair:
        assert self.precision is not None
        data, scales = cast_again(*_fields(source), self.precision.casts[role], scale_inv, gathered)
        return (data, scale_inv if scales is None else scales)

    def _current(self, source: Source, role: int, rows: bool) -> Pair:
        """Its rows or else its columns, scaled by its own amax."""
        assert self.precision is not None
        spec, wanted = self.precision.casts[role], (rows, not rows, False)
        return _planes(cast(*_fields(source), spec, *wanted, None, role, False, None, None, None))[0 if rows else 1]

    def gradient(
        self, source: Any, rows: bool, columns: bool, sums: bool, group: int | None, activation: Any
    ) -> Operand:
        """In an activation's backward, `activation=(scale_inv,)` also asks for the columns of its output."""
        caster = self if self.precision is None or self.precision.override is None else self._without_fp8()
        dy = caster.cast(source, GRADIENT, (rows or not columns, columns, sums), group, activation)
        if activation is None or caster.precision is not None:
            return dy
        output = self.input_again(Source(source.x, ACTIVATION, source.option), None, False)
        return Operand(dy.rows, dy.columns, dy.sums, None, output)

    def sums_alone(self, source: Source) -> Operand:
        return Operand(_NO_PLANE, _NO_PLANE, _column_sums(_written(source)[0]))

    def weight(
        self, weight: Tensor, scale_inv: Tensor | None, columns: bool, first_microbatch: bool | None
    ) -> tuple[Pair, Pair]:
        """Its rows, and what to keep for `weight_columns` if they will be wanted."""
        precision = self.precision
        if type(weight) is GatheredWeight:
            if not is_compiling() and (precision is None or precision.casts[WEIGHT] != weight.spec):
                notice(_OTHER_RECIPE)
            scale_inv, weight = weight.scale_inv, weight.octets
        if scale_inv is not None:
            return self.stored(weight, scale_inv, False), (
                weight.view(torch.uint8),
                scale_inv,
            ) if columns else _NO_PLANE
        if precision is None:
            weight = self._unquantized(weight, WEIGHT)
            return (weight, None), (weight.t(), None) if columns else _NO_PLANE
        later = columns and (precision.override is not None or self.regathered)
        now = columns and not later
        if first_microbatch is None or self.regathered:
            spec, slots, trains = precision.casts[WEIGHT], self.slots if precision.delayed else None, self.trains
            made = cast(weight, PLAIN, 0, 0.0, (), spec, True, now, False, slots, WEIGHT, trains, None, None, None)
            planes = _planes(made)
        else:
            fetch = copy_cached_weight if is_compiling() else cached_weight
            kept = fetch(weight, precision.casts[WEIGHT], self.slots, precision.delayed, self.trains, first_microbatch)
            planes = _planes((kept[0], kept[1] if now else None, kept[2], kept[3]))
        if not later:
            return planes
        rows = planes[0]
        if precision.override == "dequantized":
            return rows, (rows[0].view(torch.uint8)[:, : weight.shape[1]], rows[1])
        return rows, (weight, None if precision.blocks else rows[1])

    def weight_columns(self, kept: Tensor, scale_inv: Any) -> Pair:
        """What was kept is the columns themselves, FP8 rows as uint8, or the weight before its cast."""
        precision = self.precision
        overridden = precision is not None and precision.override is not None
        if kept.dtype == torch.uint8:
            return (self._without_fp8() if overridden else self).stored(kept, scale_inv, True)
        if precision is None or kept.dtype == E4M3:
            return kept, scale_inv
        return (
            (kept.to(self.dtype).t(), None) if overridden else self._cast_again(Source(kept), WEIGHT, scale_inv, False)
        )

    def stored(self, weight: Tensor, scale_inv: Tensor, columns: bool) -> Pair:
        """Its bytes serve as they are, unless only one of it and the recipe has blocks."""
        precision, weight = self.precision, weight.view(E4M3)
        if precision is None:
            values = dequantized(weight, scale_inv).to(self.dtype)
            return (values.t() if columns else values, None)
        if precision.blocks == (scale_inv.dim() == 2):
            return stored_columns(weight, scale_inv) if columns else stored_rows(weight, scale_inv)
        return self._current(Source(weight, DEQUANTIZE, others=(scale_inv,)), WEIGHT, not columns)
