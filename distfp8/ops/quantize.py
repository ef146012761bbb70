"""Casting to FP8 under one scale: q = fp8(x * scale), and x is about q * scale_inv."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.ops import native

ALIGNMENT = 16  # the FP8 GEMM's unit along the contracted dimension


class Plane(NamedTuple):
    """A GEMM operand, contracted along its rows. In FP8 the rows are zero-padded to 16; otherwise it has no scale."""

    data: Tensor
    scale_inv: Tensor | None


class FromAmax(NamedTuple):
    """A scale to be derived from an amax."""

    amax: Tensor
    epsilon: float = 0.0
    power_of_two: bool = False


def aligned(size: int) -> int:
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def empty_planes(x: Tensor, dtype: torch.dtype, rows: bool, columns: bool) -> tuple[Tensor, Tensor, Tensor]:
    """What `quantize` returns, unwritten."""
    height, width = x.shape
    return (
        x.new_empty((height, aligned(width)) if rows else 0, dtype=dtype),
        x.new_empty((width, aligned(height)) if columns else 0, dtype=dtype),
        x.new_empty((), dtype=torch.float32),
    )


def usable(amax: Tensor) -> Tensor:
    return (amax > 0) & amax.isfinite()


def scale_for(amax: Tensor, limit: float) -> Tensor:
    """Bounded so that both the scale and its inverse are normal numbers."""
    return (torch.full_like(amax, limit) / amax).clamp(2.0**-126, 2.0**126)


def current_scale(amax: Tensor, dtype: torch.dtype, power_of_two: bool) -> Tensor:
    scale = torch.where(usable(amax), scale_for(amax, torch.finfo(dtype).max), 1.0)
    return (scale.view(torch.int32) & 0x7F800000).view(torch.float32) if power_of_two else scale


def to_fp8(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """torch's own cast saturates Inf in some versions, and turns large finite values into NaN in others."""
    limit = torch.finfo(dtype).max
    return torch.where(x.isfinite(), (x.float() * scale).clamp_(-limit, limit), torch.nan).to(dtype)


def amax_reference(x: Tensor) -> Tensor:
    if not x.numel():
        return x.new_zeros((), dtype=torch.float32)
    return x.abs().amax().float().nan_to_num(nan=torch.inf, posinf=torch.inf)


def amax(x: Tensor) -> Tensor:
    """max |x| of a matrix. NaN counts as +Inf, which a MAX collective cannot drop."""
    if not native.runs_kernels(x):
        return amax_reference(x)
    x, result = native.with_dense_rows(x), x.new_empty((), dtype=torch.float32)
    native.kernels.amax(native.matrix(x), result.data_ptr(), native.queue(x))
    return result


def _padded(data: Tensor) -> Tensor:
    width = data.shape[1]
    padded = pad(data.view(torch.uint8), (0, aligned(width) - width)) if width % ALIGNMENT else data.view(torch.uint8)
    return padded.clone(memory_format=torch.contiguous_format).view(data.dtype)


def quantize_reference(
    x: Tensor, dtype: torch.dtype, scale: Tensor | FromAmax, rows: bool, columns: bool, record: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if isinstance(scale, FromAmax):
        scale = current_scale(scale.amax.clamp(min=scale.epsilon), dtype, scale.power_of_two)
    if record is not None:
        torch.maximum(record, amax_reference(x), out=record)
    data = to_fp8(x, scale, dtype)
    return (
        _padded(data) if rows else data.new_empty(0),
        _padded(data.t()) if columns else data.new_empty(0),
        scale.reciprocal(),
    )


def quantize(
    x: Tensor, dtype: torch.dtype, scale: Tensor | FromAmax, rows: bool, columns: bool, record: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The FP8 matrix and its transpose, each empty unless asked for, and scale_inv.

    Finite values saturate; Inf and NaN become NaN. `record` is raised to x's amax in the same pass.
    """
    if not native.runs_kernels(x):
        return quantize_reference(x, dtype, scale, rows, columns, record)
    x, planes = native.with_dense_rows(x), empty_planes(x, dtype, rows, columns)
    if isinstance(scale, FromAmax):
        source = (0, scale.amax.data_ptr(), scale.epsilon, scale.power_of_two)
    else:
        source = (scale.data_ptr(), 0, 0.0, False)
    outputs = map(native.address, (*planes, record))
    native.kernels.quantize(native.matrix(x), native.TYPES[dtype], source, *outputs, native.queue(x))
    return planes


def transpose_reference(data: Tensor, width: int) -> Tensor:
    return _padded(data[:, :width].t())


def transpose(plane: Plane, width: int) -> Plane:
    """The same values as an operand along the other dimension. `width` is the length of a row without padding."""
    data, scale_inv = plane
    if scale_inv is None:
        return Plane(data.t(), None)
    if not native.runs_kernels(data):
        return Plane(transpose_reference(data, width), scale_inv)
    columns = data.new_empty(width, aligned(len(data)))
    native.kernels.transpose(native.matrix(data[:, :width]), columns.data_ptr(), native.queue(data))
    return Plane(columns, scale_inv)
