"""LayerNorm and RMSNorm over the rows of a matrix. A norm without a bias is RMSNorm.

Its statistics are [1, rows], the reciprocal standard deviations, or for LayerNorm [2, rows], with the means second.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.settings import BWD_LAYERNORM_SM_MARGIN, FWD_LAYERNORM_SM_MARGIN, INF_LAYERNORM_SM_MARGIN
from userbuffers import plan


def _statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def empty_statistics(x: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((1 if bias is None else 2, x.shape[0]), dtype=_statistics_dtype(x))


def _unit(promoted: Tensor, statistics: Tensor) -> Tensor:
    return (promoted if len(statistics) == 1 else promoted - statistics[1, :, None]) * statistics[0, :, None]


def normalize_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool, statistics: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The result, not rounded to x's dtype, and the statistics."""
    promoted = x.contiguous().to(_statistics_dtype(x))
    if statistics is None:
        means = [] if bias is None else [promoted.mean(1)]
        centered = promoted - means[0][:, None] if means else promoted
        statistics = torch.stack([(centered.square().mean(1) + eps).rsqrt(), *means])
    out = _unit(promoted, statistics) * (weight.to(promoted.dtype) + zero_centered)
    return out if bias is None else out + bias, statistics


def readable(parameter: Tensor) -> Tensor:
    """The kernels take any of their three dtypes, whatever x's is."""
    return (parameter if parameter.dtype in native.TYPES else parameter.float()).contiguous()


def forward_spec(
    weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool, statistics: Tensor, known: bool
) -> tuple[float, ...]:
    """`NormSpec` in csrc/norm/api.h, of `readable` tensors."""
    # Autograd turns grad mode off inside every forward, so that cannot tell inference from training.
    margin = INF_LAYERNORM_SM_MARGIN() if plan.guarded(torch.is_inference_mode_enabled) else FWD_LAYERNORM_SM_MARGIN()
    offset = (0, 0) if bias is None else (bias.data_ptr(), native.TYPES[bias.dtype])
    gain = weight.data_ptr(), native.TYPES[weight.dtype]
    return *gain, *offset, eps, zero_centered, statistics.data_ptr(), known, margin


def _rounded_reference(x: Tensor, *norm: Any) -> tuple[Tensor, Tensor]:
    out, statistics = normalize_reference(x, *norm)
    return out.to(x.dtype), statistics


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool) -> tuple[Tensor, Tensor]:
    """The result and the statistics."""

    def empty() -> tuple[Tensor, Tensor]:
        return x.new_empty(x.shape), empty_statistics(x, bias)

    if not native.runs_kernels(x):
        return plan.produce(empty, _rounded_reference, x, weight, bias, eps, zero_centered)
    x, (out, statistics) = native.with_dense_rows(x), empty()
    weight, bias = readable(weight), None if bias is None else readable(bias)
    spec = forward_spec(weight, bias, eps, zero_centered, statistics, False)
    native.kernels.normalize(x, spec, out.data_ptr(), native.stream(x))
    return out, statistics


def normalize_backward_reference(
    grad: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, zero_centered: bool, skip: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad, unit = grad.contiguous().to(statistics.dtype), _unit(x.contiguous().to(statistics.dtype), statistics)
    scaled, centered = grad * (weight.to(statistics.dtype) + zero_centered), len(statistics) == 2
    dx = scaled - unit * (scaled * unit).mean(1, keepdim=True)
    if centered:
        dx -= scaled.mean(1, keepdim=True)
    dx *= statistics[0, :, None]
    if skip is not None:
        dx += skip
    return dx.to(x.dtype), (grad * unit).sum(0).to(weight.dtype), grad.sum(0).to(weight.dtype) if centered else None


def empty_gradients(x: Tensor, weight: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    dbias = weight.new_empty(weight.shape) if statistics.shape[0] == 2 else None
    return x.new_empty(x.shape), weight.new_empty(weight.shape), dbias


def _backward_kernel(
    grad: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, zero_centered: bool, skip: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`grad` and `skip` have x's dtype."""
    grad, x, statistics = native.with_dense_rows(grad), native.with_dense_rows(x), statistics.contiguous()
    skip = None if skip is None else native.with_dense_rows(skip)
    gradients, stream = empty_gradients(x, weight, statistics), native.stream(x)
    scratch = statistics.new_empty(native.kernels.normalize_backward_scratch(x, gradients[2] is not None, stream))
    gain = weight.data_ptr(), native.TYPES[weight.dtype]
    spec = *gain, 0, 0, 0.0, zero_centered, statistics.data_ptr(), True, BWD_LAYERNORM_SM_MARGIN()
    native.kernels.normalize_backward(x, grad, skip, spec, *map(native.address, gradients), scratch.data_ptr(), stream)
    return gradients


def normalize_backward(
    grad: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, zero_centered: bool, skip: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of x, the weight and any bias. `skip`, the gradient of a residual connection, is added to x's."""
    if not native.runs_kernels(x) or weight.dtype not in native.TYPES:
        arguments = grad, x, weight, statistics, zero_centered, skip
        return plan.produce(lambda: empty_gradients(x, weight, statistics), normalize_backward_reference, *arguments)
    if grad.dtype == x.dtype and (skip is None or skip.dtype == x.dtype):
        return _backward_kernel(grad, x, weight.contiguous(), statistics, zero_centered, skip)
    skip = None if skip is None else skip.float()
    dx, dweight, dbias = _backward_kernel(grad.float(), x.float(), weight.contiguous(), statistics, zero_centered, skip)
    return dx.to(x.dtype), dweight, dbias
