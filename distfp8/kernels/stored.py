"""A weight that exists only in FP8: unpadded rows, and a scale_inv laid out as a `QuantizedMatrix`'s."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.kernels.library import operation
from distfp8.kernels.matrix import ALIGNMENT, QuantizedMatrix, aligned, block_height, blocks_in
from distfp8.kernels.quantize import transpose


def stored_rows(weight: Tensor, scale_inv: Tensor) -> QuantizedMatrix:
    if missing := -weight.shape[1] % ALIGNMENT:
        weight = pad(weight.view(torch.uint8), (0, missing)).view(weight.dtype)
    return QuantizedMatrix(weight, scale_inv)


def _fake(weight: Tensor, scale_inv: Tensor) -> tuple[Tensor, Tensor | None]:
    (rows, columns), height = weight.shape, block_height(weight, scale_inv)
    scales = scale_inv.new_empty(blocks_in(rows), blocks_in(columns, height)) if height else None
    return weight.new_empty(columns, aligned(rows)), scales


@operation(_fake)
def transpose_weight(weight: Tensor, scale_inv: Tensor) -> tuple[Tensor, Tensor | None]:
    """The scales are returned for blocks alone."""
    data, scales = transpose(QuantizedMatrix(weight, scale_inv), weight.shape[1])
    return data, scales if scale_inv.dim() else None


def stored_columns(weight: Tensor, scale_inv: Tensor) -> QuantizedMatrix:
    data, scales = transpose_weight(weight, scale_inv)
    return QuantizedMatrix(data, scale_inv if scales is None else scales)
