"""A weight with a matrix for each group that is in FP8 already, because it is stored or was gathered so."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.grouped_quantize import quantize_layers
from distfp8.kernels.matrix import BLOCK, E4M3, QuantizedMatrix, aligned, dequantized, padded
from distfp8.kernels.quantizer import Wanted
from distfp8.quantization.slots import WEIGHT
from distfp8.quantization.specs import Precision
from userbuffers import plan

_dequantized = torch.vmap(dequantized, (0, 0, None))


class StoredLayers(NamedTuple):
    """Its parts are as in `LayersConfig`, and not transposed. Its scales are those of each matrix, stacked."""

    dtype: torch.dtype  # of the activations
    precision: Precision | None

    def operand(self, parts: tuple[Tensor, ...], scale_inv: Any, columnwise: bool) -> QuantizedMatrix:
        """Its bytes serve as they are, where its scales are of the recipe's kind."""
        precision = self.precision and self.precision.in_backward() if columnwise else self.precision
        data = plan.cat([each.view(torch.uint8) for each in parts]).view(len(scale_inv), *parts[0].shape[-2:])

        def values(dtype: torch.dtype) -> Tensor:
            whole = data.view(E4M3)
            return plan.produce(
                lambda: whole.new_empty(whole.shape, dtype=dtype), _dequantized, whole, scale_inv, dtype
            )

        if precision is None:
            return QuantizedMatrix(values(self.dtype).transpose(1, 2) if columnwise else values(self.dtype))
        quantizer, height = precision.quantizers[WEIGHT], QuantizedMatrix.of(data[0], scale_inv[0]).block_height
        if height != quantizer.block_height or (columnwise and height == 1):
            return quantize_layers(values(torch.float32), quantizer, Wanted(not columnwise, columnwise)).only()
        if columnwise:
            data, scale_inv = data.transpose(1, 2), scale_inv.transpose(1, 2) if height == BLOCK else scale_inv
        data = padded(data, *data.shape[:2], aligned(data.shape[2]))
        return QuantizedMatrix(data.view(E4M3), scale_inv.contiguous(), height)
