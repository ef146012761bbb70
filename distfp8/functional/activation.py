"""An activation as an autograd node of its own, where something must be added between it and a linear."""

from typing import Any

import torch
from torch import Tensor

from distfp8.derivatives import gradients_of, higher_order
from distfp8.kernels import activation as kernels
from distfp8.kernels.library import operation


@operation(kernels.empty_activation)
def _activate(x: Tensor, activation: int) -> Tensor:
    return kernels.activate(x, activation)


@operation(lambda _dy, x, _: x.new_empty(x.shape))
def _activate_backward(dy: Tensor, x: Tensor, activation: int) -> Tensor:
    return kernels.activate_backward(dy, x, activation)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: int) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x)
        return _activate(x, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None]:
        (x,), activation = ctx.saved_tensors, ctx.activation
        if higher_order(dy):
            return gradients_of(lambda x: [kernels.activate_reference(x, activation).to(x.dtype)], (x,), [dy])[0], None
        return _activate_backward(dy, x, activation), None


def activated(x: Tensor, activation: int) -> Tensor:
    return _Activate.apply(x.flatten(0, -2), activation).unflatten(0, x.shape[:-1])
