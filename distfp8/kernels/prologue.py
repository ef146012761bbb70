"""A cheap function that the quantizer applies as it reads a matrix, so its result is never written in 16 bits."""

from typing import Any, NamedTuple

from torch import Tensor

from distfp8.kernels.activation import (
    activate,
    activate_backward,
    activate_backward_reference,
    activate_reference,
    is_gated,
)
from distfp8.kernels.matrix import dequantized
from distfp8.kernels.norm import normalize, normalize_reference


class Normalize(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    eps: float
    zero_centered: bool
    statistics: Tensor | None = None  # None has them computed


class Activate(NamedTuple):
    activation: int  # as in `activation.NAMES`


class ActivateBackward(NamedTuple):
    activation: int
    grad: Any  # of the activation's output


class Dequantize(NamedTuple):
    scale_inv: Tensor


Prologue = Normalize | Activate | ActivateBackward | Dequantize | None


def width_of(columns: int, prologue: Prologue) -> int:
    """Of its result, for an input with so many columns."""
    return columns // 2 if type(prologue) is Activate and is_gated(prologue.activation) else columns


def prologue_reference(x: Tensor, prologue: Prologue) -> tuple[Tensor, Tensor | None]:
    """The values, in FP32 at least if there is a prologue, and the statistics of a norm that was given none."""
    match prologue:
        case Normalize():
            y, statistics = normalize_reference(x, *prologue)
            return y, statistics if prologue.statistics is None else None
        case Activate(activation):
            return activate_reference(x, activation), None
        case ActivateBackward(activation, grad):
            return activate_backward_reference(grad, x, activation), None
        case Dequantize(scale_inv):
            return dequantized(x, scale_inv), None
    return x, None


def written(x: Tensor, prologue: Prologue) -> tuple[Tensor, Tensor | None]:
    """The values in x's dtype, and a norm's statistics."""
    match prologue:
        case Normalize(weight, bias, eps, zero_centered):
            return normalize(x, weight, bias, eps, zero_centered)
        case Activate(activation):
            return activate(x, activation), None
        case ActivateBackward(activation, grad):
            return activate_backward(grad, x, activation), None
    assert prologue is None
    return x, None
