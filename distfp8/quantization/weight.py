"""A linear's weight as the operand of its forward, and of its input's gradient.

It is one parameter, or several that are ranges of its rows. It may be in high precision, or in FP8 already because it
is stored or was gathered so. A first microbatch may keep its cast for the later ones.
"""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.matrix import E4M3, QuantizedMatrix, aligned, padded
from distfp8.kernels.quantize import quantize, transpose
from distfp8.kernels.quantizer import COLUMNWISE, ROWWISE, Dequantize, Wanted, stacked
from distfp8.quantization.cast import Scale, cast, unquantized
from distfp8.quantization.slots import WEIGHT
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
    regathered: bool  # FSDP2 frees it until the backward, which a saved cast of it would defeat
    dtype: torch.dtype  # of the activations
    precision: Precision | None  # None outside FP8

    def keeping(self) -> Keeping:
        precision = self.precision
        if self.stored:
            return Keeping.PARAMETERS
        if precision is None:
            as_it_is = len(self.rows) == 1 and self.parameter_dtype == self.dtype
            return Keeping.PARAMETERS if as_it_is else Keeping.ROWWISE
        if precision.override == "dequantized":
            return Keeping.ROWWISE
        return Keeping.PARAMETERS if precision.override or self.regathered else Keeping.COLUMNWISE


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
