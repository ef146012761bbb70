"""A cheap function that the quantizer applies as it reads a matrix, so its result is never written in 16 bits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.activation import (
    activate,
    activate_backward,
    activate_backward_reference,
    activate_reference,
    is_gated,
)
from distfp8.kernels.matrix import BLOCK, dequantized
from distfp8.kernels.norm import normalize, normalize_reference
from userbuffers import plan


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


class Stack(NamedTuple):
    below: tuple[Tensor, ...]  # further rows


Prologue = Normalize | Activate | ActivateBackward | Dequantize | Stack | None
_MOST_STACKED = 4  # as in csrc/quantize/api.h


def stacked(parts: tuple[Tensor, ...]) -> tuple[Tensor, Stack | None]:
    """Matrices one below another, as the quantizer's input. They are copied only if one of its tiles would span two."""
    alike = all([each.dtype == parts[0].dtype and each.stride() == (each.shape[1], 1) for each in parts])
    if 1 < len(parts) <= _MOST_STACKED and alike and not any([each.shape[0] % BLOCK for each in parts[:-1]]):
        return parts[0], Stack(parts[1:])
    return plan.cat(parts), None


def height_of(rows: int, prologue: Prologue) -> int:
    return rows + sum([each.shape[0] for each in prologue.below]) if type(prologue) is Stack else rows


def width_of(columns: int, prologue: Prologue) -> int:
    """Of its result, for an input with so many columns."""
    return columns // 2 if type(prologue) is Activate and is_gated(prologue.activation) else columns


def prologue_reference(x: Tensor, prologue: Prologue) -> tuple[Tensor, Tensor | None]:
    """The values, in FP32 at least if they are computed, and the statistics of a norm that was given none."""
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
        case Stack(below):
            return torch.cat([x, *below]), None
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
