"""A linear's weight as the operand of its forward, and of its input's gradient.

It is one parameter, or several that are ranges of its rows. It may be in high precision, or in FP8 already because it
is stored or was gathered so. A first microbatch may keep its cast for the later ones, for as long as the weight stays
as it was.
"""

import enum
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfp8 import _torch
from distfp8.kernels.library import ORDINARY
from distfp8.kernels.matrix import E4M3, QuantizedMatrix, aligned, padded
from distfp8.kernels.quantize import quantize, transpose
from distfp8.kernels.quantizer import COLUMNWISE, ROWWISE, Dequantize, Wanted, stacked
from distfp8.quantization import recompute
from distfp8.quantization.cast import CURRENT, Scale, begin, cast, unquantized
from distfp8.quantization.slots import WEIGHT, Slot, capturing
from distfp8.quantization.specs import Precision
from userbuffers import plan


class Keeping(enum.Enum):
    """What a forward leaves for the input's gradient."""

    NOTHING = enum.auto()
    COLUMNWISE = enum.auto()  # the very operand
    ROWWISE = enum.auto()  # the forward's operand
    PARAMETERS = enum.auto()  # themselves, with the one scale that the forward took


class WeightConfig(NamedTuple):
    rows: tuple[int, ...]  # of each part
    columns: int
    parameter_dtype: torch.dtype
    stored: bool  # in FP8
    recast: bool  # by the backward. A saved cast takes memory, and would defeat FSDP2's release of the weight
    dtype: torch.dtype  # of the activations
    precision: Precision | None  # None outside FP8

    def keeping(self) -> Keeping:
        precision = self.precision
        if self.stored:
            return Keeping.PARAMETERS
        if precision is None:
            as_it_is = len(self.rows) == 1 and self.parameter_dtype == self.dtype
            return Keeping.PARAMETERS if as_it_is or self.recast else Keeping.ROWWISE
        if precision.override == "dequantized":
            return Keeping.ROWWISE
        return Keeping.PARAMETERS if precision.override or self.recast else Keeping.COLUMNWISE


class Casts(NamedTuple):
    """A weight's two operands, as they are cached."""

    rowwise: Tensor | None = None
    scale_inv: Tensor | None = None
    columnwise: Tensor | None = None
    columnwise_scale_inv: Tensor | None = None


class Weight(NamedTuple):
    config: WeightConfig
    parts: tuple[Tensor, ...]
    scale_inv: Tensor | None  # of one that is stored in FP8

    def casts(self, columnwise: bool, scale: Scale) -> Casts:
        """Of one that is not stored in FP8."""
        config = self.config
        if config.precision is None:
            return Casts(unquantized(plan.cat(self.parts), config.dtype, None, ROWWISE, scale).only().data)
        x, rest = stacked(self.parts)
        made = cast(x, config.precision.quantizers[WEIGHT], rest, Wanted(True, columnwise), scale)
        rows, columns = made.rowwise, made.columnwise
        assert rows is not None
        return Casts(
            rows.data, rows.scale_inv, *((None, None) if columns is None else (columns.data, columns.scale_inv))
        )

    def rowwise(
        self, keeping: Keeping, scale: Scale, cached: Casts
    ) -> tuple[QuantizedMatrix, Tensor | None, Tensor | None]:
        """The forward's operand, and the data and the scale_inv to keep for `columnwise`."""
        if self.config.stored:
            return self._stored(self.config.precision, ROWWISE), None, None
        made = self.casts(keeping is Keeping.COLUMNWISE, scale) if cached.rowwise is None else cached
        assert made.rowwise is not None
        operand = QuantizedMatrix.of(made.rowwise, made.scale_inv)
        if keeping is Keeping.COLUMNWISE:
            return operand, made.columnwise, made.columnwise_scale_inv
        if keeping is Keeping.ROWWISE:
            return operand, operand.data, operand.scale_inv
        return operand, None, operand.scale_inv if keeping is Keeping.PARAMETERS and not operand.block_height else None

    def columnwise(self, data: Tensor | None, scale_inv: Tensor | None) -> QuantizedMatrix:
        """From what `rowwise` kept."""
        config = self.config
        keeping, precision = config.keeping(), config.precision and config.precision.in_backward()
        if data is not None:
            kept = QuantizedMatrix.of(data, scale_inv)
            if keeping is Keeping.COLUMNWISE:
                return kept
            return QuantizedMatrix(kept.dequantized(config.columns, config.dtype).t())
        if config.stored:
            return self._stored(precision, COLUMNWISE)
        if precision is None:
            return QuantizedMatrix(plan.cat(self.parts).to(config.dtype).t())
        x, rest = stacked(self.parts)
        return quantize(x, precision.quantizers[WEIGHT].again(scale_inv), rest, COLUMNWISE).only()

    def _stored(self, precision: Precision | None, side: Wanted) -> QuantizedMatrix:
        """Its bytes serve as they are, unless only one of it and the recipe has blocks."""
        data, scale_inv, columns = plan.cat(self.parts).view(E4M3), self.scale_inv, self.config.columns
        stored = QuantizedMatrix.of(data, scale_inv)
        assert scale_inv is not None
        if precision is None:
            values = stored.dequantized(columns, self.config.dtype)
            return QuantizedMatrix(values if side.rowwise else values.t())
        if precision.blocks != bool(stored.block_height):
            return quantize(data, precision.quantizers[WEIGHT], Dequantize(scale_inv), side).only()
        if side.columnwise:
            return transpose(stored, columns)
        return stored._replace(data=padded(data, data.shape[0], aligned(columns)))


class _Cached(NamedTuple):
    how: tuple[Any, ...]
    casts: Casts
    stamp: list[Any]


class _OptimizerSteps:
    """Fused optimizers, and trainers that copy master weights through `.data`, leave no mark on a weight."""

    def __init__(self) -> None:
        self._count, self._stepped = 0, False
        register_optimizer_step_post_hook(self._note)

    def _note(self, *_: object) -> None:
        self._stepped = True  # a count that was read here would have a compiled optimizer recompile at each step

    def count(self) -> int:
        """It has grown if any optimizer has stepped since the last call."""
        self._count, self._stepped = self._count + self._stepped, False
        return self._count


_optimizer_steps = functools.cache(_OptimizerSteps)


def stamp_of(weights: Iterable[Tensor]) -> list[Any]:
    """It differs after any change that shows without reading the values. An address could be reused; a weak reference
    cannot."""
    marks = [
        (weakref.ref(each.untyped_storage()), each.storage_offset(), each.is_inference() or _torch.version_of(each))
        for each in weights
    ]
    return [_optimizer_steps().count(), *marks]


def _stamp(slot: Slot, parts: tuple[Tensor, ...]) -> list[Any] | None:
    """None where the weight is made from shards, whose changes show nowhere."""
    if (layer := None if slot.layer is None else slot.layer()) is not None:
        held = [layer._parameters.get(name, parts[0]) for name in slot.parameter_names]
        if layer._is_fsdp_managed_module or any(type(part) not in ORDINARY for part in held):
            return None
    return stamp_of(parts)


def _cast(call: tuple[WeightConfig, bool], tensors: Any) -> Casts:
    """The pass. Its tensors are the weight's parts, and then a `Scale`."""
    (config, columnwise), count = call, len(call[0].rows)
    return Weight(config, tensors[:count], None).casts(columnwise, Scale(*tensors[count:]))


def cached(
    slot: Slot, parts: tuple[Tensor, ...], how: tuple[Any, ...], first: bool, make: Callable[[], Casts]
) -> Casts:
    """Those that a `first` microbatch kept serve if they were cast alike, and are replaced if the weight has changed.
    A recompute takes what its forward took."""
    # A graph must not keep the address of an eager call's casts, nor an eager call read those of a graph.
    how += parts[0].device, torch.is_inference_mode_enabled(), capturing()
    stamp, keeps = _stamp(slot, parts), first
    if not first and slot.cache is not None and slot.cache.how == how:
        if slot.cache.stamp == stamp or recompute.in_backward():
            return slot.cache.casts
        keeps = True
    if keeps:
        slot.cache = None  # so that its memory can serve again
    casts = make()
    if keeps and stamp is not None:
        slot.cache = _Cached(how, casts, stamp)
    return casts


def cached_casts(weight: Weight, slots: tuple[Slot, ...], trains: bool, first: bool) -> Casts:
    config, parts = weight.config, weight.parts
    assert config.precision is not None
    quantizer, delayed = config.precision.quantizers[WEIGHT], config.precision.delayed

    def make() -> Casts:
        scale = begin(slots, WEIGHT, parts[0].device, trains) if delayed else CURRENT
        return Casts(*plan.run(_cast, (config, trains), parts + scale))

    return cached(slots[WEIGHT], parts, (quantizer, delayed, trains, config.rows, config.columns), first, make)
