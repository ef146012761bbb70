"""An activation as an autograd node of its own, where something must be added between it and a linear."""

from typing import Any

import torch
from torch import Tensor

from distfp8.derivatives import gradients_of, higher_order
from distfp8.kernels import activation as kernels


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: int) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(x)
        return kernels.activate(x, activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None]:
        (x,), activation = ctx.saved_tensors, ctx.activation
        if higher_order(dy):
            return gradients_of(lambda x: [kernels.activate_reference(x, activation).to(x.dtype)], (x,), [dy])[0], None
        return kernels.activate_backward(dy, x, activation), None


def activated(x: Tensor, activation: int) -> Tensor:
    return _Activate.apply(x.flatten(0, -2), activation).unflatten(0, x.shape[:-1])
