"""A GEMM's operand: FP8 values with their scales, or a matrix as it is."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16  # the FP8 GEMM's unit along the contracted dimension
BLOCK = 128


class QuantizedMatrix(NamedTuple):
    """It is contracted along its rows, which in FP8 are zero-padded to 16. Its values are data * scale_inv.

    `scale_inv` is None outside FP8, one number for the whole, [ceil(K / 128), rows] for blocks of 1 x 128, or
    [ceil(K / 128), ceil(rows / 128)] for blocks of 128 x 128.
    """

    data: Tensor
    scale_inv: Tensor | None

    @property
    def in_blocks(self) -> bool:
        return self.scale_inv is not None and self.scale_inv.dim() == 2

    def by_row(self) -> "QuantizedMatrix":
        """With any blocks restated as 1 x 128, so that it can be cut anywhere."""
        if self.scale_inv is None or block_height(self.data, self.scale_inv) != BLOCK:
            return self
        return QuantizedMatrix(
            self.data, self.scale_inv.repeat_interleave(BLOCK, 1)[:, : self.data.shape[0]].contiguous()
        )

    def part(self, rows: slice) -> "QuantizedMatrix":
        data, scale_inv = self.by_row() if rows.start % BLOCK else self
        if scale_inv is not None and (height := block_height(data, scale_inv)):
            scale_inv = scale_inv[:, rows.start // height : blocks_in(rows.stop, height)]
        return QuantizedMatrix(data[rows], scale_inv)


Pair = tuple[Any, Any]  # a `QuantizedMatrix`, or just its fields, which are quicker to make


def aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def blocks_in(size: int, block: int = BLOCK) -> int:
    return (size + block - 1) // block


def block_height(data: Tensor, scale_inv: Tensor) -> int:
    """The rows that share a scale, or 0 if all elements do."""
    return 0 if scale_inv.dim() < 2 else 1 if scale_inv.shape[1] == data.shape[0] else BLOCK


def dequantized(data: Tensor, scale_inv: Tensor) -> Tensor:
    """In FP32."""
    if height := block_height(data, scale_inv):
        by_row = scale_inv.t().repeat_interleave(height, 0)[: data.shape[0]]
        scale_inv = by_row.repeat_interleave(BLOCK, 1)[:, : data.shape[1]]
    return data.to(torch.float32) * scale_inv
