"""E4M3 with a scale for each row of a matrix. Scales are powers of two, so a second round trip changes nothing."""

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.matrix import E4M3
from distfp8.kernels.scales import current_scale, to_fp8


def quantize_rows_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = current_scale(x.abs().amax(1).float(), E4M3, power_of_two=True)
    return to_fp8(x, scale[:, None], E4M3), scale.reciprocal()


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and each row's scale_inv. `x` is not empty. Inf and NaN become NaN."""
    if not native.runs_kernels(x):
        return quantize_rows_reference(x.contiguous())
    x = native.with_dense_rows(x)
    data, scale_inv = x.new_empty(x.shape, dtype=E4M3), x.new_empty(len(x), dtype=torch.float32)
    native.kernels.quantize_rows(x, data.data_ptr(), scale_inv.data_ptr(), native.stream(x))
    return data, scale_inv


def dequantize_rows_reference(data: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> Tensor:
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return (data.float() * scale_inv[:, None]).clamp_(-largest, largest).to(dtype)


def dequantize_rows(data: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> Tensor:
    """A value that was rounded up past the dtype's range saturates."""
    out = data.new_empty(data.shape, dtype=dtype)
    if not native.runs_kernels(out):
        return dequantize_rows_reference(data, scale_inv, dtype)
    target = (torch.finfo(dtype).max, out.data_ptr(), native.TYPES[dtype])
    native.kernels.dequantize_rows(data, scale_inv.data_ptr(), *target, native.stream(out))
    return out
