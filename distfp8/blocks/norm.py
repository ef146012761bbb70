"""A norm as an autograd node of its own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from distfp8.ops.norm import normalize, normalize_backward


class Norm(NamedTuple):
    eps: float
    zero_centered: bool


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        y, statistics = normalize(x, weight, bias, norm.eps, norm.zero_centered)
        ctx.zero_centered = norm.zero_centered
        ctx.save_for_backward(x, weight, statistics)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, statistics = ctx.saved_tensors
        return *normalize_backward(dy, x, weight, statistics, ctx.zero_centered, None), None


def run_norm(x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
    """`x` is a matrix of tokens."""
    return _Normalize.apply(x, weight, bias, norm)
