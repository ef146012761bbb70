"""[norm,] linear[, activation, linear] as one autograd node, so that no FP8 tensor crosses an autograd edge.

The norm and the activation run inside the quantizer of the linear after them. Their outputs are never saved: the
backward makes them again from their inputs, which it needs anyway. A GEMM before an activation is left to that
quantizer too, which may be its epilogue.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from distfp8 import debug
from distfp8.derivatives import higher_order, transformed, transformed_backward, with_value
from distfp8.functional import flops
from distfp8.functional.dense_plan import Dense, Plan, Skip
from distfp8.functional.dense_reference import INPUTS, Relay, dense_reference, reference_gradients
from distfp8.functional.norm import Norm
from distfp8.kernels.norm import normalize_backward
from distfp8.kernels.prologue import NORM, Source
from distfp8.quantization.caster import Operand, activation_source
from distfp8.settings import notice
from distfp8.tensor_parallel.linear import Needs, Tensors

_NOTHING = Needs(False, False, False)
_UNSAVED = (None, None, None, None)


def _source(norm: Norm | None, x: Tensor, gamma: Any, beta: Any, statistics: Any) -> Source:
    return Source(x) if norm is None else Source(x, NORM, int(norm.zero_centered), norm.eps, (gamma, beta, statistics))


def _forward(plan: Plan, x: Tensor, addend: Any, gamma: Any, beta: Any, first: Any, second: Any) -> Any:
    """The output, and what to save: four tensors each for the norm and the linears, and the activation's input."""
    block = plan.block
    if flops.watched():
        flops.count_dense_forward(plan, x)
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


def _second_backward(plan: Plan, dy: Tensor, saved: Any) -> Any:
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
def _backward(plan: Plan, dy: Tensor, skip: Tensor | None, saved: Any) -> Tensors:
    block, needs, (x, gamma, beta, statistics), kept = plan.block, plan.first, saved[:4], saved[4:8]
    if flops.watched():
        flops.count_dense_backward(plan, dy)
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


class _CompiledDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, addend: Any, gamma: Any, beta: Any, *linears: Any) -> Any:
        out, saved = _forward(plan, x, addend, gamma, beta, linears[:3], linears[3:])
        ctx.plan = plan
        ctx.save_for_backward(*saved)
        return (out, x.view_as(x)) if plan.block.skip == Skip.FORK else out

    @staticmethod
    def backward(ctx: Any, dy: Tensor, skip: Tensor | None = None) -> Tensors:
        return _backward(ctx.plan, dy, skip, ctx.saved_tensors)


class _Dense(torch.autograd.Function):
    """Its second output is empty. Second derivatives find their way back through it: see `dense_reference`."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, x: Tensor, addend: Any, gamma: Any, beta: Any, *linears: Any) -> Any:
        out, saved = _forward(plan, x, addend, gamma, beta, linears[:3], linears[3:])
        ctx.plan, ctx.relay, anchor = plan, None, x.new_empty(0)
        ctx.save_for_backward(*saved, anchor)
        ctx.set_materialize_grads(False)
        return (out, anchor, x.view_as(x)) if plan.block.skip == Skip.FORK else (out, anchor)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _anchor: None, skip: Tensor | None = None) -> Tensors:
        if ctx.relay is None and dy is not None and not higher_order(dy, skip):
            return _backward(ctx.plan, dy, skip, ctx.saved_tensors)
        relay = ctx.relay = ctx.relay or Relay()
        if dy is None:
            return relay.added_to((None, skip, *[None] * (INPUTS - 2)))
        return relay.added_to(_backward_of_any_order(ctx.plan, dy, skip, ctx.saved_tensors, relay))


def _through_autograd(step: Any) -> Any:
    return step and step._replace(main_grad=None, postponed=None, bypassed=())


def _backward_of_any_order(plan: Plan, dy: Tensor, skip: Tensor | None, saved: Any, relay: Relay) -> Tensors:
    """The values of an ordinary backward, which also keeps the scales up to date, with the reference's derivatives."""
    references = reference_gradients(plan, dy, skip, saved, relay) if higher_order(dy, skip) else (None,) * INPUTS
    if transformed_backward(dy, skip):
        return references
    if not torch.autograd._is_checkpoint_valid():  # under autograd.grad, which must return gradients and add to nothing
        first, second = _through_autograd(plan.block.first), _through_autograd(plan.block.second)
        plan = plan._replace(block=plan.block._replace(first=first, second=second))
    with torch.no_grad():
        values = _backward(plan, dy, skip, saved)
    return tuple(v if v is None or r is None else with_value(r, v) for r, v in zip(references, values))


# Function.apply spends 10 µs on functorch's behalf before it comes here.
_apply_directly = super(torch.autograd.Function, _Dense).apply
_NEEDS = tuple(Needs(*each) for each in itertools.product((False, True), repeat=3))  # quicker to find than to make


def _needs(flows: bool, weight: Tensor | None, bias: Tensor | None) -> Needs:
    place = (4 if flows else 0) + (2 if weight is not None and weight.requires_grad else 0)
    return _NEEDS[place + 1 if bias is not None and bias.requires_grad else place]


def run_dense(block: Dense, x: Tensor, addend: Tensor | None, norm: Tensors, first: Tensors, second: Tensors) -> Any:
    """`x` is a matrix of tokens, and `addend` one like the output. `norm` is its weight and bias, and each
    linear is its weight, that weight's scales and its bias. Those that a block lacks are None."""
    inputs = (x, addend, *norm, *first, *second)
    by_reference, precision = transformed(*inputs), block.first.caster.precision
    if block.last_run is not None:
        block.last_run.note_linear(None if by_reference else precision, x, by_reference)
    if by_reference:
        if precision is not None and not is_dynamo_compiling():
            notice("under torch.func's transforms and forward-mode differentiation, linears do not run in FP8.")
        out = dense_reference(block, x, addend, norm, first, second)
        return (out, x) if block.skip == Skip.FORK else out
    if torch.is_grad_enabled():
        flows = x.requires_grad
        for_norm = _NOTHING if block.norm is None else _needs(flows, *norm)
        for_first = _needs(flows or any(for_norm), first[0], first[2])
        for_second = _NOTHING if block.second is None else _needs(any(for_first), second[0], second[2])
        adds = addend is not None and addend.requires_grad
        if adds or any(for_first) or any(for_second):
            fields = (block, for_norm, for_first, for_second, adds)
            if is_dynamo_compiling():
                return _CompiledDense.apply(Plan(*fields), *inputs)
            results = _apply_directly(tuple.__new__(Plan, fields), *inputs)
            return (results[0], results[2]) if block.skip == Skip.FORK else results[0]
    # Not through the Function, which the compiler would inline, miscounting its variable arguments.
    out, _ = _forward(Plan(block, _NOTHING, _NOTHING, _NOTHING, False), x, addend, norm[0], norm[1], first, second)
    return (out, x) if block.skip == Skip.FORK else out


def run_dense_checkpointed(block: Dense, x: Tensor, addend: Tensor | None, *parameters: Tensors) -> Any:
    """Saves only x. The recompute leaves out the second GEMM and its collective, as the compiler does by itself."""
    assert block.second is not None
    unused, replayed = [(block, addend)], block._replace(second=block.second._replace(multiplies=False))

    def run(x: Tensor) -> Any:
        now, added = unused[0] if is_dynamo_compiling() else unused.pop() if unused else (replayed, None)
        return run_dense(now, x, added, *parameters)

    return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False)
