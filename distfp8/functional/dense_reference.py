"""A dense block in PyTorch's own operations, for the derivatives that its kernels lack.

A second derivative needs the block's inputs, with their places in the graph. Saving them would undo what FP8 saves in
memory. So the values come from the FP8 copies that the backward holds anyway, and stand-ins take the inputs' places:
they hang on an empty output of the block's node, which passes their gradients on as its own.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distfp8 import _torch
from distfp8.derivatives import gradients_of, with_value
from distfp8.functional import collectives
from distfp8.functional.dense_config import DenseConfig, DenseKey, Inputs, Made, Parameters, Skip, Tensors
from distfp8.functional.dense_passes import dense_forward
from distfp8.functional.norm import Norm, norm_reference
from distfp8.kernels.activation import activate_reference
from distfp8.kernels.matrix import dequantized
from distfp8.tensor_parallel.linear import Kept, Linear

Rounder = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]  # from a linear's number and its two operands


def _linear(
    key: DenseKey, number: int, x: Tensor, linears: Sequence[Parameters], cast: Rounder | None = None
) -> Tensor:
    (weights, scale_inv, biases), parallel = linears[number], key.linears[number].parallel
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    bias = torch.cat(biases).to(x.dtype) if biases else None
    weight = dequantized(weight, scale_inv, x.dtype) if weight.dtype.itemsize == 1 else weight
    x, weight = (x, weight) if cast is None else cast(number, x, weight)
    weight = weight.to(x.dtype)
    if parallel is None:
        return functional.linear(x, weight, bias)
    if parallel.column:
        enter = collectives.gathered if parallel.sequence else collectives.shared
        return functional.linear(enter(x, parallel.group), weight, bias)
    leave = collectives.scattered if parallel.sequence else collectives.summed
    y = leave(functional.linear(x, weight), parallel.group)
    return y if bias is None else y + bias


def _rowwise(function: Any, x: Tensor, *arguments: Any) -> Tensor:
    out = function(x.reshape(prod(x.shape[:-1]), x.shape[-1]), *arguments)
    return out.to(x.dtype).view(*x.shape[:-1], out.shape[-1])


def dense_reference(key: DenseKey, flat: Any, known: Tensor | None = None, cast: Rounder | None = None) -> Tensor:
    """Of `Inputs`, in x's dtype and less a forked input. `known` is the value of the activation's input."""
    x, addend, gamma, beta, linears = Inputs.take(key, iter(flat))
    y = x if key.eps is None else _rowwise(norm_reference, x, Norm(gamma, beta, key.eps, key.zero_centered))
    y = _linear(key, 0, y, linears, cast)
    if len(linears) > 1:
        y = y if known is None else with_value(y, known.view(y.shape))
        y = _linear(key, 1, _rowwise(activate_reference, y, key.activation), linears, cast)
    addend = x if key.skip == Skip.ADD else addend
    return y if addend is None else y + addend


class Relay:
    """Carries the stand-ins' gradients to the block's node, which autograd runs after theirs."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[tuple[int, Tensor]]] = {}  # by the run of autograd, which may fail halfway

    def put(self, place: int, gradient: Tensor) -> None:
        self._waiting.setdefault(_torch.graph_task_id(), []).append((place, gradient))

    def added_to(self, gradients: Tensors) -> Tensors:
        sums = list(gradients)
        for place, more in self._waiting.pop(_torch.graph_task_id(), ()):
            sums[place] = more if (held := sums[place]) is None else held + more
        return tuple(sums)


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
        ctx.relay.put(ctx.place, grad)
        return None, None, None, None


def _recovered(
    linear: Linear, kept: Kept, biased: bool, shape: tuple[int, ...], like: Tensor
) -> tuple[Tensor, Parameters]:
    """A linear's input, which has `shape` but for its features, and its parameters. What its forward did not keep has
    no bearing on any derivative, and is 0."""
    config, zero = linear.config, torch.zeros((), dtype=linear.config.dtype, device=like.device)
    (rows, columns), dtype = config.shape, config.dtype
    x, weight = zero.expand(*shape[:-1], columns), zero.expand(rows, columns)
    if kept.input is not None:
        operand, rowwise = linear.input_operand(kept), config.gathers_input is not None
        values = operand.dequantized(columns if rowwise else prod(shape[:-1]), dtype)
        x = (values if rowwise else values.t()).reshape(x.shape)
    if config.needs.input:
        weight = linear.weight.columnwise(kept.weight, kept.weight_scale_inv).dequantized(rows, dtype).t()
    parts = config.weight.rows
    return x, Parameters(weight.split(parts), None, zero.expand(rows).split(parts) if biased else ())


def reference_gradients(
    config: DenseConfig, handles: Tensors, dy: Tensor, skip: Tensor | None, saved: Tensors, relay: Relay
) -> Tensors:
    """Those of the block's `Inputs`, in a form that can be differentiated. The last of `saved` is the empty output."""
    key, given, shape = config.key, iter(saved), config.input_shape(dy.shape)
    inputs = Inputs.take(key, given)
    shapes = shape, (shape[0] * config.linears[0].input_shares, *shape[1:])
    with torch.no_grad():
        flat_made = dense_forward(config.recompute, handles, saved[:-1])[2:] if key.recomputes else given
        made = Made.take(key, iter(flat_made))
        sides = zip(config.bound(inputs), made.kept, [each.biased for each in key.linears], shapes)
        xs, linears = zip(*(_recovered(*side, dy) for side in sides))
    if inputs.x is None:  # then nothing before the first GEMM has a gradient
        key, inputs = key._replace(eps=None, skip=Skip.NONE), inputs._replace(x=xs[0])
    with torch.enable_grad():
        flat = [
            None if value is None else _StandIn.apply(saved[-1], value.detach(), relay, i) if flows else value.detach()
            for i, (value, flows) in enumerate(zip(inputs._replace(linears=linears).flat(), key.requires_grad))
        ]

    def outputs(*flat: Any) -> tuple[Tensor, ...]:
        if len(linears) > 1 and made.hidden is None:  # nor has anything before the second
            return (_linear(key, 1, xs[1], Inputs.take(key, iter(flat)).linears),)
        return dense_reference(key, flat, made.hidden), flat[0]

    dx, _, *rest = gradients_of(outputs, flat, (dy, skip))
    return dx, dy if config.wanted.addend else None, *rest
