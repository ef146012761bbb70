"""A weight with a matrix for each group, as the operand of its forward and of its input's gradient.

Each matrix has scales of its own, from its present amax under every recipe: an amax of all would waste the range of
most, and a history for each would be a hundred slots a layer.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.grouped_quantize import Layers, quantize_layers
from distfp8.kernels.matrix import QuantizedMatrix, dequantized
from distfp8.kernels.quantizer import Wanted
from distfp8.quantization.slots import WEIGHT, Slot
from distfp8.quantization.specs import Precision
from distfp8.quantization.weight import Casts, cached
from userbuffers import plan


def _layers(parts: Any) -> Layers:
    return parts[0] if parts[0].dim() == 3 else parts


class LayersConfig(NamedTuple):
    """Its parts are one tensor of three dimensions, or matrices."""

    transposed: bool  # they are [input features, output features]
    recast: bool  # as in `WeightConfig`
    dtype: torch.dtype  # of the activations
    precision: Precision | None

    @property
    def keeps_parameters(self) -> bool:
        return self.precision is None or self.precision.override is not None or self.recast

    def casts(self, parts: tuple[Tensor, ...], backward: bool, slot: Slot | None = None, first: bool = False) -> Casts:
        """Before a forward's pass. With a `slot`, they are cached from a `first` microbatch on."""
        if self.precision is None:
            return Casts()
        call = self, backward and not self.keeps_parameters

        def make() -> Casts:
            return Casts(*plan.run(_cast, call, parts))

        return make() if slot is None else cached(slot, parts, (*call, parts[0].shape), first, make)

    def kept(self, casts: Casts, cached: bool) -> tuple[Tensor | None, Tensor | None]:
        """For `columnwise`. A compiled graph, which may reuse its operations' results, recasts what was cached."""
        if cached and self.recast:
            return None, None
        if not self.keeps_parameters:
            return casts.columnwise, casts.columnwise_scale_inv
        return None, casts.scale_inv if casts.scale_inv is not None and casts.scale_inv.dim() == 1 else None

    def _cast(self, parts: Any, rowwise: bool, columnwise: bool, scale_inv: Tensor | None = None) -> Any:
        """The two sides, as the products see them."""
        assert self.precision is not None
        quantizer, step = self.precision.quantizers[WEIGHT].again(scale_inv), -1 if self.transposed else 1
        wanted = Wanted(columnwise, rowwise) if self.transposed else Wanted(rowwise, columnwise)
        return quantize_layers(_layers(parts), quantizer, wanted)[:2][::step]

    def _as_it_is(self, parts: Any, columnwise: bool) -> QuantizedMatrix:
        whole = (parts[0] if parts[0].dim() == 3 else plan.cat([each[None] for each in parts])).to(self.dtype)
        return QuantizedMatrix(whole.transpose(1, 2) if columnwise != self.transposed else whole)

    def _operand(self, data: Any, scale_inv: Tensor | None) -> QuantizedMatrix:
        assert self.precision is not None
        return QuantizedMatrix(data, scale_inv, self.precision.quantizers[WEIGHT].block_height)

    def rowwise(self, parts: tuple[Tensor, ...], casts: Casts) -> QuantizedMatrix:
        return self._as_it_is(parts, False) if self.precision is None else self._operand(*casts[:2])

    def columnwise(self, parts: Any, data: Tensor | None, scale_inv: Tensor | None) -> QuantizedMatrix:
        if data is not None:
            return self._operand(data, scale_inv)
        if self.precision is None or self.precision.override == "high_precision":
            return self._as_it_is(parts, True)
        if self.precision.override is None:
            return self._cast(parts, False, True, scale_inv)[1]
        data, scale_inv, _ = self._cast(parts, True, False, scale_inv)[0]
        rounded = data[:, :, : parts[0].shape[-2 if self.transposed else -1]]
        empty = lambda: rounded.new_empty(rounded.shape, dtype=self.dtype)  # noqa: E731
        return QuantizedMatrix(plan.produce(empty, _dequantized, rounded, scale_inv, self.dtype).transpose(1, 2))


def _dequantized(data: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.stack([dequantized(*each, dtype) for each in zip(data, scale_inv)])


def _cast(call: tuple[LayersConfig, bool], parts: tuple[Tensor, ...]) -> Casts:
    rows, columns = call[0]._cast(parts, True, call[1])
    return Casts(*rows[:2], *(columns or (None, None))[:2])
