"""Dropout as a pure function of a seed, so that ranks can share a mask or not, and the backward needs none saved."""

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.library import operation

_LEVELS = 1 << 16  # each element draws 16 bits


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _random_bits(key: Tensor, index: Tensor | int) -> Tensor:
    """The value at `index` of the SplitMix64 sequence that starts from `key`, in wrapping int64 arithmetic."""

    def fold(z: Tensor, shift: int) -> Tensor:
        return z ^ ((z >> shift) & ((1 << (64 - shift)) - 1))

    step = _signed(0x9E3779B97F4A7C15)
    z = key + (_signed(index * step) if isinstance(index, int) else index * step)
    z = fold(z, 30) * _signed(0xBF58476D1CE4E5B9)
    return fold(fold(z, 27) * _signed(0x94D049BB133111EB), 31)


def _threshold_and_gain(probability: float) -> tuple[int, float]:
    threshold = min(round(probability * _LEVELS), _LEVELS - 1)
    return threshold, _LEVELS / (_LEVELS - threshold)


def dropout_reference(
    x: Tensor, seed: Tensor, stream: int, probability: float, residual: Tensor | None = None
) -> Tensor:
    threshold, gain = _threshold_and_gain(probability)
    words = _random_bits(_random_bits(seed, stream), torch.arange((x.numel() + 3) // 4, device=x.device))
    draws = words.view(torch.int16)[: x.numel()].view(x.shape).int() & (_LEVELS - 1)
    dropped = x.contiguous() * ((draws >= threshold).float() * gain)
    return (dropped if residual is None else dropped.add_(residual)).to(x.dtype)


@operation(lambda x, *_: x.new_empty(x.shape))
def dropout(x: Tensor, seed: Tensor, stream: int, probability: float, residual: Tensor | None = None) -> Tensor:
    """`seed` is an int64 on x's device, and each `stream` gives its own mask. A dropped Inf stays visible, as NaN.

    `residual` has x's shape, dtype and device, and is added before the result is rounded.
    """
    if not native.runs_kernels(x):
        return dropout_reference(x, seed, stream, probability, residual)
    x, out, count = x.contiguous(), x.new_empty(x.shape), x.numel()
    residual = None if residual is None else residual.contiguous()
    row = x.data_ptr(), native.TYPES[x.dtype], 1, count, count
    addresses = native.address(residual), out.data_ptr(), seed.data_ptr()
    native.kernels.dropout(row, *addresses, stream, *_threshold_and_gain(probability), native.stream(x))
    return out
