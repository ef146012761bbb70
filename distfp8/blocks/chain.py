"""Norms, activations and linears in a row, as one autograd node, so that no FP8 tensor crosses an autograd edge."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from distfp8.ops.activation import activate, activate_backward
from distfp8.ops.norm import normalize, normalize_backward
from distfp8.tensor_parallel.linear import LinearStep, Needs, Tensors


class NormStep(NamedTuple):
    eps: float
    zero_centered: bool

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, needs: Needs) -> tuple[Tensor, Tensors]:
        y, statistics = normalize(x, weight, bias, self.eps, self.zero_centered)
        return y, (x, weight, statistics) if any(needs) else ()

    def backward(self, dy: Tensor, saved: Any, needs: Needs) -> Tensors:
        dx, dweight, dbias = normalize_backward(dy, saved[0], saved[1], saved[2], self.zero_centered, None)
        return dx if needs.input else None, dweight if needs.weight else None, dbias if needs.bias else None


class ActivationStep(NamedTuple):
    name: int

    def forward(self, x: Tensor, weight: None, bias: None, needs: Needs) -> tuple[Tensor, Tensors]:
        return activate(x, self.name), (x,) if needs.input else ()

    def backward(self, dy: Tensor, saved: Any, needs: Needs) -> Tensors:
        return activate_backward(dy, saved[0], self.name), None, None


class Link(NamedTuple):
    """A step with its parameters."""

    step: NormStep | ActivationStep | LinearStep
    weight: Tensor | None = None
    bias: Tensor | None = None


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: tuple[Any, ...], needs: tuple[Needs, ...], x: Tensor, *parameters: Any) -> Tensor:
        saved: list[Tensor | None] = []
        bounds = [0]
        for i, step in enumerate(steps):
            x, kept = step.forward(x, parameters[2 * i], parameters[2 * i + 1], needs[i])
            saved.extend(kept)
            bounds.append(len(saved))
        ctx.steps, ctx.needs, ctx.bounds = steps, needs, tuple(bounds)
        ctx.save_for_backward(*saved)
        return x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Any) -> Tensors:
        saved = ctx.saved_tensors
        gradients: list[Tensor | None] = []
        for i in reversed(range(len(ctx.steps))):
            dweight, dbias = None, None
            if any(ctx.needs[i]):
                dy, dweight, dbias = ctx.steps[i].backward(dy, saved[ctx.bounds[i] : ctx.bounds[i + 1]], ctx.needs[i])
            gradients = [dweight, dbias, *gradients]
        return (None, None, dy, *gradients)


def run_chain(x: Tensor, links: Sequence[Link]) -> Tensor:
    """`x` is a matrix of tokens."""
    enabled = torch.is_grad_enabled()
    flows, needs, parameters = enabled and x.requires_grad, [], []
    for link in links:
        weight, bias = [enabled and p is not None and p.requires_grad for p in (link.weight, link.bias)]
        needs.append(Needs(flows, weight, bias))
        parameters += [link.weight, link.bias]
        flows = flows or weight or bias
    if not flows:  # the compiler would inline the Function, and miscount its variable arguments
        for link, nothing in zip(links, needs):
            step: Any = link.step
            x, _ = step.forward(x, link.weight, link.bias, nothing)
        return x
    return _Chain.apply(tuple([link.step for link in links]), tuple(needs), x, *parameters)
