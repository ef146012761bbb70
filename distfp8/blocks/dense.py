"""[norm,] linear[, activation, linear] as one autograd node, so that no FP8 tensor crosses an autograd edge.

The norm and the activation run inside the quantizer of the linear after them. Their outputs are never saved: the
backward makes them again from their inputs, which it needs anyway. A GEMM before an activation is left to that
quantizer too, which may be its epilogue.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from distfp8 import debug
from distfp8.blocks.norm import Norm
from distfp8.ops.norm import normalize_backward
from distfp8.ops.source import NORM, Source
from distfp8.scaling.caster import Operand, activation_source
from distfp8.tensor_parallel.linear import LinearStep, Needs, Tensors

_NOTHING = Needs(False, False, False)
_UNSAVED = (None, None, None, None)


class Skip:
    """A residual connection around the block, whose gradient the norm's backward adds."""

    NONE = 0
    ADD = 1  # the input is added to the output
    FORK = 2  # the input is returned beside the output, to be added later


class Dense(NamedTuple):
    norm: Norm | None
    first: LinearStep
    activation: int | None  # as in `activation.NAMES`
    second: LinearStep | None
    skip: int = Skip.NONE  # needs a norm
    saves_input: bool = False  # and casts it again, where something else holds it anyway


class _Plan(NamedTuple):
    block: Dense
    norm: Needs
    first: Needs
    second: Needs
    addend: bool


def _source(norm: Norm | None, x: Tensor, gamma: Any, beta: Any, statistics: Any) -> Source:
    return Source(x) if norm is None else Source(x, NORM, int(norm.zero_centered), norm.eps, (gamma, beta, statistics))


def _forward(plan: _Plan, x: Tensor, addend: Any, gamma: Any, beta: Any, first: Any, second: Any) -> Any:
    """The output, and what to save: four tensors each for the norm and the linears, and the activation's input."""
    block = plan.block
    saves_x = (block.saves_input and plan.first.weight) if block.norm is None else plan.first.input
    addend, source = x if block.skip == Skip.ADD else addend, _source(block.norm, x, gamma, beta, None)
    addend = None if addend is None else addend.contiguous()
    last = block.second is None
    y, statistics, kept = block.first.forward(source, first, addend if last else None, plan.first, saves_x, not last)
    saved = ((x, gamma, beta, statistics) if saves_x else _UNSAVED) + kept
    if block.second is None or block.activation is None:
        return y, saved
    saves_y = plan.second.input
    out, made, kept = block.second.forward(activation_source(y, block.activation), second, addend, plan.second, saves_y)
    return out, (*saved, *kept, (y if made is None else made) if saves_y else None)


def _second_backward(plan: _Plan, dy: Tensor, saved: Any) -> Any:
    """The first linear's dy as an operand, and the second's dw and dbias. That dw waits for the activation's backward,
    which makes its input again."""
    block, needs, (kept, y) = plan.block, plan.second, (saved[8:12], saved[12])
    assert block.second is not None and block.activation is not None
    operand = block.second.gradient(Source(dy), needs)
    dh, dy_columns = block.second.input_gradient(operand, kept, needs, plan.first.input or plan.first.weight)
    inner, h_columns = None, (kept[2], kept[3])
    if needs.input:
        source = activation_source(dh, block.activation, y)
        inner = block.first.gradient(source, plan.first, (kept[3],) if needs.weight else None)
        h_columns = inner.activation
        inner = Operand(inner.rows, inner.columns, inner.sums)  # frees those columns early
    dw = block.second.weight_gradient(dy_columns, h_columns) if needs.weight else None
    return inner, dw, operand.sums


@debug.ranged("linear backward")
def _backward(plan: _Plan, dy: Tensor, skip: Tensor | None, saved: Any) -> Tensors:
    block, needs, (x, gamma, beta, statistics), kept = plan.block, plan.first, saved[:4], saved[4:8]
    dx: Any = None
    operand, dgamma, dbeta, dw1, db1, dw2, db2 = None, None, None, None, None, None, None
    if block.second is not None and any(plan.second):
        operand, dw2, db2 = _second_backward(plan, dy, saved)
    elif block.second is None and any(needs):
        operand = block.first.gradient(Source(dy), needs)
    if operand is not None:
        plane: Any = kept[2:]
        if needs.weight and x is not None:
            plane = block.first.input_again(_source(block.norm, x, gamma, beta, statistics), kept)
        (dx, dw1), db1 = block.first.backward(operand, kept, plane, needs), operand.sums
    if block.norm is not None and needs.input:
        skip = dy if block.skip == Skip.ADD else skip
        dx, dgamma, dbeta = normalize_backward(dx, x, gamma, statistics, block.norm.zero_centered, skip)
        dx, dgamma, dbeta = [each if needed else None for each, needed in zip((dx, dgamma, dbeta), plan.norm)]
    return None, dx, dy if plan.addend else None, dgamma, dbeta, dw1, None, db1, dw2, None, db2


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, x: Tensor, addend: Any, gamma: Any, beta: Any, *linears: Any) -> Any:
        out, saved = _forward(plan, x, addend, gamma, beta, linears[:3], linears[3:])
        ctx.plan = plan
        ctx.save_for_backward(*saved)
        return (out, x.view_as(x)) if plan.block.skip == Skip.FORK else out

    @staticmethod
    def backward(ctx: Any, dy: Tensor, skip: Tensor | None = None) -> Tensors:
        if not is_dynamo_compiling() and torch.is_grad_enabled():
            return _backward_once(ctx, dy, skip)
        return _backward(ctx.plan, dy, skip, ctx.saved_tensors)


@once_differentiable
def _backward_once(ctx: Any, dy: Tensor, skip: Tensor | None) -> Tensors:
    return _backward(ctx.plan, dy, skip, ctx.saved_tensors)


# Function.apply spends 10 µs on functorch's behalf before it comes here.
_apply_directly = super(torch.autograd.Function, _Dense).apply


def _needs(flows: bool, weight: Tensor | None, bias: Tensor | None) -> Needs:
    return Needs(flows, weight is not None and weight.requires_grad, bias is not None and bias.requires_grad)


def run_dense(block: Dense, x: Tensor, addend: Tensor | None, norm: Tensors, first: Tensors, second: Tensors) -> Any:
    """`x` is a matrix of tokens, and `addend` one like the output. `norm` is its weight and bias, and each
    linear is its weight, that weight's scales and its bias. Those that a block lacks are None."""
    if torch.is_grad_enabled():
        flows = x.requires_grad
        for_norm = _NOTHING if block.norm is None else _needs(flows, *norm)
        for_first = _needs(flows or any(for_norm), first[0], first[2])
        for_second = _NOTHING if block.second is None else _needs(any(for_first), second[0], second[2])
        plan = _Plan(block, for_norm, for_first, for_second, addend is not None and addend.requires_grad)
        if plan.addend or any(for_first) or any(for_second):
            watched = is_dynamo_compiling() or torch._C._are_functorch_transforms_active()
            return (_Dense.apply if watched else _apply_directly)(plan, x, addend, *norm, *first, *second)
    # Not through the Function, which the compiler would inline, miscounting its variable arguments.
    out, _ = _forward(_Plan(block, _NOTHING, _NOTHING, _NOTHING, False), x, addend, norm[0], norm[1], first, second)
    return (out, x) if block.skip == Skip.FORK else out


def run_dense_checkpointed(block: Dense, x: Tensor, addend: Tensor | None, *parameters: Tensors) -> Any:
    """Saves only x. The recompute leaves out the second GEMM and its collective, as the compiler does by itself."""
    assert block.second is not None
    unused, replayed = [(block, addend)], block._replace(second=block.second._replace(multiplies=False))

    def run(x: Tensor) -> Any:
        now, added = unused[0] if is_dynamo_compiling() else unused.pop() if unused else (replayed, None)
        return run_dense(now, x, added, *parameters)

    return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False)
