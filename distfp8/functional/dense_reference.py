"""A dense block in PyTorch's own operations, for the derivatives that its kernels lack.

A second derivative needs the block's inputs, with their places in the graph. Saving them would undo what FP8 saves in
memory. So the values come from the FP8 copies that the backward holds anyway, and stand-ins take the inputs' places:
they hang on an empty output of the block's node, which passes their gradients on as its own.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distfp8.derivatives import gradients_of, with_value
from distfp8.functional import collectives
from distfp8.functional.dense_plan import Dense, Plan, Skip, token_shares
from distfp8.functional.norm import norm_reference
from distfp8.kernels.activation import activate_reference
from distfp8.kernels.matrix import E4M3, Pair, dequantized
from distfp8.tensor_parallel.linear import LinearStep, Needs, Tensors

INPUTS = 11  # of the block's Function: the plan, x, the addend, the norm's two parameters, and three for each linear


def _linear(step: LinearStep, x: Tensor, weight: Tensor, scale_inv: Tensor | None, bias: Tensor | None) -> Tensor:
    weight = (weight if scale_inv is None else dequantized(weight.view(E4M3), scale_inv)).to(x.dtype)
    bias, parallel = None if bias is None else bias.to(x.dtype), step.parallel
    if parallel is None:
        return functional.linear(x, weight, bias)
    if parallel.column:
        enter = collectives.gathered if parallel.sequence else collectives.shared
        return functional.linear(enter(x, parallel.group), weight, bias)
    leave = collectives.scattered if parallel.sequence else collectives.summed
    y = leave(functional.linear(x, weight), parallel.group)
    return y if bias is None else y + bias


def dense_reference(
    block: Dense, x: Tensor, addend: Tensor | None, norm: Any, first: Any, second: Any, known: Tensor | None = None
) -> Tensor:
    """As `run_dense`, in x's dtype and less a forked input. `known` is the value of the activation's input."""
    y = x if block.norm is None else norm_reference(x, norm[0], norm[1], block.norm)
    y = _linear(block.first, y, *first)
    if block.second is not None and block.activation is not None:
        y = y if known is None else with_value(y, known)
        y = _linear(block.second, activate_reference(y, block.activation).to(x.dtype), *second)
    addend = x if block.skip == Skip.ADD else addend
    return y if addend is None else y + addend


class Relay:
    """Carries the stand-ins' gradients to the block's node, which autograd runs after theirs."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[Tensors]] = {}  # by the run of autograd, since one may have failed halfway

    def put(self, gradients: Tensors) -> None:
        self._waiting.setdefault(torch._C._current_graph_task_id(), []).append(gradients)

    def added_to(self, gradients: Tensors) -> Tensors:
        for more in self._waiting.pop(torch._C._current_graph_task_id(), ()):
            gradients = tuple(b if a is None else a if b is None else a + b for a, b in zip(gradients, more))
        return gradients


class _StandIn(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(anchor: Tensor, value: Tensor, relay: Relay, place: int) -> Tensor:
        return value.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
        ctx.relay, ctx.place = inputs[2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.relay.put(tuple(grad if place == ctx.place else None for place in range(INPUTS)))
        return None, None, None, None


def _values(plane: Pair, columns: int, dtype: torch.dtype) -> Tensor:
    data, scale_inv = plane
    return (data if scale_inv is None else dequantized(data, scale_inv))[:, :columns].to(dtype)


def _recovered(step: LinearStep, needs: Needs, kept: Any, tokens: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A linear's input, weight and bias. What its forward did not keep has no bearing on any derivative, and is 0."""
    (rows, columns), dtype, shares = step.weight_shape, step.caster.dtype, token_shares(step, True)
    x, weight, bias = (
        torch.zeros((), dtype=dtype, device=like.device).expand(shape)
        for shape in ((tokens // shares, columns), (rows, columns), (rows,))
    )
    if kept[2] is not None:
        x = _values(kept[2:], columns, dtype) if shares > 1 else _values(kept[2:], tokens, dtype).t()
    if needs.input:
        weight = _values(step.caster.weight_columns(kept[0], kept[1]), rows, dtype).t()
    return x, weight, bias


def reference_gradients(plan: Plan, dy: Tensor, skip: Tensor | None, saved: Any, relay: Relay) -> Tensors:
    """Those of the block's Function, in a form that can be differentiated. The last of `saved` is the empty output."""
    block, (x, gamma, beta, _), known = plan.block, saved[:4], None
    tokens = dy.shape[0] * token_shares(block.second or block.first, False)
    with torch.no_grad():
        first, second = _recovered(block.first, plan.first, saved[4:8], tokens, dy), (None, None, None)
        if block.second is not None:
            second, known = _recovered(block.second, plan.second, saved[8:12], tokens, dy), saved[12]  # type: ignore[assignment]
    if x is None:  # then nothing before the first GEMM has a gradient
        x, block = first[0], block._replace(norm=None, skip=Skip.NONE)
    values = [None, x, None, gamma, beta, first[1], None, first[2], second[1], None, second[2]]
    for_x = plan.first.input if plan.block.norm is None else plan.norm.input
    wanted = [False, for_x, False, *plan.norm[1:], plan.first.weight, False, plan.first.bias]
    wanted += [plan.second.weight, False, plan.second.bias]
    with torch.enable_grad():
        inputs = [
            None if value is None else _StandIn.apply(saved[-1], value.detach(), relay, i) if flows else value.detach()
            for i, (value, flows) in enumerate(zip(values, wanted))
        ]

    def outputs(_plan: None, x: Tensor, _addend: None, gamma: Any, beta: Any, *linears: Any) -> tuple[Tensor, ...]:
        if block.second is not None and known is None:  # nor has anything before the second
            return (_linear(block.second, second[0], *linears[3:]),)  # type: ignore[arg-type]
        return dense_reference(block, x, None, (gamma, beta), linears[:3], linears[3:], known), x

    gradients = gradients_of(outputs, inputs, (dy, skip))
    gradients[2] = dy if plan.addend else None
    return tuple(gradients)
