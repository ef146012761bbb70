"""A norm as an autograd node of its own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.derivatives import gradients_of, higher_order, transformed
from distfp8.kernels.norm import normalize, normalize_backward, normalize_reference


class Norm(NamedTuple):
    eps: float
    zero_centered: bool


def norm_reference(x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
    """As `run_norm`, in PyTorch's own operations."""
    return normalize_reference(x, weight, bias, norm.eps, norm.zero_centered)[0].to(x.dtype)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
        y, statistics = normalize(x, weight, bias, norm.eps, norm.zero_centered)
        ctx.norm = norm
        ctx.save_for_backward(x, weight, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, statistics), norm = ctx.saved_tensors, ctx.norm
        if not higher_order(dy):
            return *normalize_backward(dy, x, weight, statistics, norm.zero_centered, None), None
        bias = torch.zeros_like(weight) if len(statistics) == 2 else None  # no derivative depends on its value
        dx, dweight = gradients_of(lambda x, weight: [norm_reference(x, weight, bias, norm)], (x, weight), [dy])
        return dx, dweight, None if bias is None else dy.sum(0, dtype=statistics.dtype), None


def run_norm(x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
    """`x` is a matrix of tokens."""
    if transformed(x, weight, bias):
        return norm_reference(x, weight, bias, norm)
    return _Normalize.apply(x, weight, bias, norm)
