"""A norm as an autograd node of its own."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.derivatives import gradients_of, higher_order, transformed
from distfp8.functional.inputs import check_eps, described, distinct
from distfp8.kernels import norm as kernels
from distfp8.kernels.library import operation
from distfp8.quantization.stack import constant


class Norm(NamedTuple):
    """Over the last dimension: LayerNorm if it has a bias, and otherwise RMSNorm. With `zero_centered` it multiplies by
    1 + weight."""

    weight: Tensor
    bias: Tensor | None = None
    eps: float = 1e-5
    zero_centered: bool = False


def check_norm(norm: Norm, x: Tensor) -> None:
    if not isinstance(norm, Norm):
        raise ValueError(f"norm is a {type(norm).__name__}. Pass distfp8.functional.Norm(weight, bias, eps).")
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.dim() == 0:
        raise ValueError(f"A norm's input is {described(x)}. Pass a floating-point tensor that ends in the features.")
    if not isinstance(norm.weight, Tensor) or not isinstance(norm.bias, Tensor | None):
        raise ValueError(
            f"The norm's weight is {described(norm.weight)} and its bias {described(norm.bias)}. "
            "Pass a tensor as the weight, and a tensor or None as the bias."
        )
    check_eps("eps", norm.eps)
    for name, each in (("weight", norm.weight), ("bias", norm.bias)):
        if each is not None and (each.shape != x.shape[-1:] or each.device != x.device or not each.is_floating_point()):
            raise ValueError(
                f"The norm's {name} is {each.dtype} {list(each.shape)} on {each.device}, but must be floating point "
                f"and, like the input's features, {list(x.shape[-1:])} on {x.device}."
            )


def norm_reference(x: Tensor, norm: Norm) -> Tensor:
    """Of a matrix, in PyTorch's own operations."""
    return kernels.normalize_reference(x, *norm)[0].to(x.dtype)


@operation(lambda x, weight, bias, *_: (x.new_empty(x.shape), kernels.empty_statistics(x, bias)))
def _norm_forward(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    return kernels.normalize(x, weight, bias, eps, centered)


@operation(lambda _dy, x, weight, statistics, _: kernels.empty_gradients(x, weight, statistics))
def _norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, statistics: Tensor, centered: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    return kernels.normalize_backward(dy, x, weight, statistics, centered, None)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, zero_centered: bool) -> Tensor:
        y, statistics = _norm_forward(x, weight, bias, eps, zero_centered)
        ctx.eps, ctx.zero_centered = eps, zero_centered
        ctx.save_for_backward(x, weight, statistics)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, statistics), options = ctx.saved_tensors, (ctx.eps, ctx.zero_centered)
        if not higher_order(dy):
            return *_norm_backward(dy, x, weight, statistics, ctx.zero_centered), None, None
        bias = torch.zeros_like(weight) if len(statistics) == 2 else None  # no derivative depends on its value
        dx, dweight = gradients_of(lambda x, w: [norm_reference(x, Norm(w, bias, *options))], (x, weight), [dy])
        return dx, dweight, None if bias is None else dy.sum(0, dtype=statistics.dtype), None, None


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """The norm alone, in x's dtype. `linear` and `mlp` take one too, and fuse it with their cast."""
    check_norm(norm, x)
    tokens = x if x.dim() == 2 else x.reshape(prod(x.shape[:-1]), x.shape[-1])
    if transformed(x, norm.weight, norm.bias):
        y = norm_reference(tokens, norm)
    else:
        y = _Normalize.apply(tokens, *distinct(norm.weight, norm.bias), constant(norm.eps), norm.zero_centered)
    return y if x.dim() == 2 else y.view(x.shape)
