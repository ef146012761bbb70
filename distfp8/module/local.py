"""A DTensor parameter's own memory, with its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from distfp8 import _torch
from distfp8.derivatives import higher_order, transformed


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameter: DTensor) -> Tensor:
        ctx.dtensor_spec, own = _torch.spec_of(parameter), _torch.local(parameter)
        ctx.set_materialize_grads(False)
        return own.view_as(own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> DTensor | None:
        if grad is None:
            return None
        spec, grad = ctx.dtensor_spec, grad.contiguous()
        if higher_order(grad):
            return DTensor.from_local(grad, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
        return DTensor(grad, spec, requires_grad=False)


_apply = _torch.apply_directly(_Local)


def local_of(parameter: Any) -> Tensor:
    """As `to_local`, whose backward works the layout out again, which takes longer than a small layer's launches."""
    usual = not (torch.compiler.is_compiling() or transformed(parameter)) and torch.is_grad_enabled()
    return _apply(parameter) if usual and _torch.local(parameter).is_contiguous() else parameter.to_local()
