"""A GEMM's operand: FP8 values with their scales, or a matrix as it is.

Also the references' arithmetic for scales: q = fp8(x * scale), and x is about q / scale.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from userbuffers import plan

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16  # the FP8 GEMM's unit along the contracted dimension
BLOCK = 128


class QuantizedMatrix(NamedTuple):
    """It is contracted along its rows, which in FP8 are zero-padded to 16. Its values are data * scale_inv.

    | `block_height` | `scale_inv` |
    |---|---|
    | 0 | one number, or None for a matrix that is not quantized |
    | 1 or 128 | [ceil(K / 128), ceil(rows / block_height)], for blocks of that height and 128 columns |
    """

    data: Tensor
    scale_inv: Tensor | None = None
    block_height: int = 0

    @staticmethod
    def of(data: Tensor, scale_inv: Tensor | None) -> "QuantizedMatrix":
        """From the two tensors that were saved or stored."""
        if scale_inv is None or scale_inv.dim() < 2:
            return QuantizedMatrix(data, scale_inv)
        return QuantizedMatrix(data, scale_inv, 1 if scale_inv.shape[1] == data.shape[0] else BLOCK)

    def by_row(self) -> "QuantizedMatrix":
        """With any blocks restated as 1 x 128, so that it can be cut anywhere."""
        data, scales, height = self
        if scales is None or height != BLOCK:
            return self
        rows = data.shape[0]
        return QuantizedMatrix(
            data, plan.produce(lambda: scales.new_empty(len(scales), rows), _by_row, scales, rows), 1
        )

    def part(self, rows: slice) -> "QuantizedMatrix":
        data, scales, height = self.by_row() if rows.start % BLOCK else self
        if scales is not None and height:
            scales = scales[:, rows.start // height : blocks_in(rows.stop, height)]
        return QuantizedMatrix(data[rows], scales, height)

    def dequantized(self, columns: int, dtype: torch.dtype) -> Tensor:
        """`columns` is the length of a row without its padding."""
        data, scales = self.data[:, :columns], self.scale_inv
        if scales is None:
            return data.to(dtype)
        return plan.produce(lambda: data.new_empty(data.shape, dtype=dtype), dequantized, data, scales, dtype)


def _by_row(scales: Tensor, rows: int) -> Tensor:
    return scales.repeat_interleave(BLOCK, 1)[:, :rows].contiguous()


def aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def blocks_in(size: int, block: int = BLOCK) -> int:
    return (size + block - 1) // block


def dequantized(data: Tensor, scale_inv: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """By PyTorch's own operations."""
    if height := QuantizedMatrix.of(data, scale_inv).block_height:
        by_row = scale_inv.t().repeat_interleave(height, 0)[: data.shape[0]]
        scale_inv = by_row.repeat_interleave(BLOCK, 1)[:, : data.shape[1]]
    return (data.to(torch.float32) * scale_inv).to(dtype)


def padded(x: Tensor, *shape: int) -> Tensor:
    """Contiguous, with zeros after its own elements in each dimension."""
    if x.shape == shape:
        return x.contiguous()
    out = x.new_empty(shape)
    out.view(torch.uint8).zero_()
    out[tuple(slice(size) for size in x.shape)] = x
    return out


# Below these amaxes, a scale of 1 would leave too much of a tensor among the subnormals. They are 2**5 and 2**9 times
# the smallest normal number. E5M2 is for gradients, whose values lie further apart.
_LEAST_FITTING = {E4M3: 2.0**-1, E5M2: 2.0**-5}


def usable(amax: Tensor) -> Tensor:
    return (amax > 0) & amax.isfinite()


def scale_for(amax: Tensor, limit: float) -> Tensor:
    """Bounded so that both the scale and its inverse are normal numbers."""
    return (torch.full_like(amax, limit) / amax).clamp(2.0**-126, 2.0**126)


def current_scale(amax: Tensor, dtype: torch.dtype, power_of_two: bool) -> Tensor:
    scale = torch.where(usable(amax), scale_for(amax, torch.finfo(dtype).max), 1.0)
    return (scale.view(torch.int32) & 0x7F800000).view(torch.float32) if power_of_two else scale


def first_scale(amax: Tensor, dtype: torch.dtype) -> Tensor:
    """For delayed scaling without a history: 1 if the tensor fits that, and otherwise its current scale."""
    fits = (amax >= _LEAST_FITTING[dtype]) & (amax <= torch.finfo(dtype).max)
    return torch.where(fits, 1.0, current_scale(amax, dtype, power_of_two=False))


def to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """torch's own cast saturates Inf in some versions, and turns large finite values into NaN in others."""
    limit = torch.finfo(dtype).max
    return torch.where(x.isfinite(), (x.float() * scale).clamp_(-limit, limit), torch.nan).to(dtype)
