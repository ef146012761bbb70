"""Multiplies a large tensor by a number on the device, which is often 1."""

from torch import Tensor

from distfp8.kernels import native


def rescale_(values: Tensor, factor: Tensor) -> Tensor:
    """In FP32 or wider, whatever the values are stored in."""
    if not (native.runs_kernels(values) and values.is_contiguous()):
        return values.mul_(factor.reshape(1))  # without dimensions, it would first be rounded to their dtype
    factor = factor.float()
    described = values.data_ptr(), native.TYPES[values.dtype], values.numel()
    native.kernels.rescale(*described, factor.data_ptr(), native.stream(values))
    return values
