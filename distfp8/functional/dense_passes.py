"""The passes of [norm,] linear[, activation, linear]. Each runs once on buffers, to build its plan.

The norm and the activation are prologues of the cast after them. Their outputs are never saved: the backward makes
them again from their inputs, which it needs anyway. A GEMM before an activation is left to that cast too, which may be
its epilogue. A record's tensors come end to end, in the order in which the pass takes them.
"""

from math import prod
from typing import Any

from torch import Tensor

from distfp8.functional.dense_config import DenseConfig, Gradients, Inputs, Made, Skip, Tensors, Wgrad, take
from distfp8.kernels.gemm_quantize import Deferred
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.kernels.norm import normalize_backward
from distfp8.kernels.prologue import Activate, ActivateBackward, Normalize
from distfp8.kernels.quantizer import Cast
from distfp8.quantization.cast import Scale
from distfp8.quantization.weight import Casts
from distfp8.tensor_parallel.config import LinearConfig
from distfp8.tensor_parallel.linear import Linear
from distfp8.tensor_parallel.overlapped import Destination, column_backward
from distfp8.tensor_parallel.statement import agree


def _tokens(x: Any) -> Any:
    return None if x is None else x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _norm(config: DenseConfig, inputs: Inputs, statistics: Tensor | None = None) -> Normalize | None:
    eps = config.key.eps
    return None if eps is None else Normalize(inputs.gamma, inputs.beta, eps, config.key.zero_centered, statistics)


def forward(config: DenseConfig, tensors: Tensors) -> Tensors:
    """From `Inputs`, the block's handle, and for each linear two `Scale`s and its cached `Casts`, to the output, an
    empty tensor and `Made`."""
    given = iter(tensors)
    inputs, handle = Inputs.take(config.key, given), next(given, None)
    states = [((take(Scale, given), take(Scale, given)), take(Casts, given)) for _ in config.linears]
    if config.communicates_forward and not inputs.x.is_meta:
        own_scale = config.delayed and config.linears[0].gathers_input is not None and states[0][0][0].stored is None
        agree(config.linears, handle, inputs.x, None, own_scale and config.precision is not None)
    (first, *rest), x = config.bound(inputs), _tokens(inputs.x)
    addend = x if config.key.skip == Skip.ADD else _tokens(inputs.addend)
    addend = None if addend is None else addend.contiguous()
    y, kept, statistics, _ = first.forward(x, _norm(config, inputs), *states[0], None if rest else addend, bool(rest))
    made = Made(statistics if first.config.saves_input else None, None, [kept])
    for second in rest:
        activation: Any = config.key.activation
        source = Deferred(y[0], y[1], activation) if type(y) is tuple else y
        y, also_kept, _, hidden = second.forward(source, Activate(activation), *states[1], addend)
        made = Made(made.statistics, hidden if second.config.saves_input else None, [kept, also_kept])
    return None if y is None else y.view(config.output_shape(inputs.x.shape)), x.new_empty(0), *made.flat()


def _dbias(linear: Linear, gradient: Cast) -> Tensor | None:
    return None if gradient.sums is None else gradient.sums.to(linear.config.dbias_dtype)


def _through_second(
    config: DenseConfig,
    linears: list[Linear],
    dy: Tensor,
    made: Made,
    scales: list[Scale],
    to: Destination,
    wgrad: Wgrad,
) -> tuple[Cast | None, Tensor | None, Tensor | None]:
    """The first linear's dy, and the second's dw and dbias. That dw waits for the activation's backward, which makes
    its input again."""
    (first, second), kept, inner = linears, made.kept[1], None
    needs, defers = second.config.needs, first.config.needs.input or first.config.needs.weight
    gradient = second.cast_gradient(dy, None, scales[1])
    dh, columnwise = second.input_gradient(gradient, kept, defers)
    if needs.input:
        activation: Any = config.key.activation
        source: Any = Deferred(dh[0], dh[1], activation, made.hidden) if type(dh) is tuple else made.hidden
        after = (second, kept) if needs.weight else None
        inner = first.cast_gradient(source, ActivateBackward(activation, dh), scales[0], after)
    dw = None
    if wgrad:
        dw = to.weight_gradient(second.config, columnwise, inner.activation if inner else second.input_operand(kept))  # type: ignore[arg-type]
    return inner and inner._replace(activation=None), dw, _dbias(second, gradient)


def backward(call: tuple[DenseConfig, tuple[Wgrad, ...]], tensors: Tensors) -> Tensors:
    """From the gradients of the output and of a forked input, `Inputs`, `Made`, the handle, each linear's `Scale`, and
    the tensors of each one's `Destination`, to `Gradients`. Then come four operands for each GEMM left for later.
    """
    (config, wgrads), given = call, iter(tensors)
    grad, skip = next(given), _tokens(next(given))
    inputs, made = Inputs.take(config.key, given), Made.take(config.key, given)
    handle, scales = next(given), [take(Scale, given) for _ in wgrads]
    if config.communicates_backward and grad is not None:
        own_scale = config.delayed and config.linears[-1].gathers_gradient is not None and scales[-1].stored is None
        agree(config.linears, handle, grad, wgrads, own_scale and config.precision is not None)
    to = [Destination(next(given, None), next(given, None), [] if each == Wgrad.LATER else None) for each in wgrads]
    linears, dy, x = config.bound(inputs), _tokens(grad), _tokens(inputs.x)
    first, needs, gradient = linears[0], config.linears[0].needs, None
    dx = dgamma = dbeta = dw = dbias = second_dw = second_dbias = None
    if len(linears) > 1 and any(config.linears[1].needs):
        gradient, second_dw, second_dbias = _through_second(config, linears, dy, made, scales, to[1], wgrads[1])
    elif any(needs):
        gradient = first.cast_gradient(dy, None, scales[0])
    if gradient is not None:
        operand = first.input_operand(made.kept[0], x, _norm(config, inputs, made.statistics)) if wgrads[0] else None
        (dx, dw), dbias = first.backward(gradient, made.kept[0], operand, to[0]), _dbias(first, gradient)
        del operand, gradient
    if config.has_norm and dx is not None and made.statistics is not None:
        skip = dy if config.key.skip == Skip.ADD else skip
        dx, dgamma, dbeta = normalize_backward(dx, x, inputs.gamma, made.statistics, config.key.zero_centered, skip)
    wanted = config.wanted
    dx = dx.view(config.input_shape(grad.shape)) if wanted.x and dx is not None and grad is not None else None
    found = Gradients(
        dx, dgamma if wanted.gamma else None, dbeta if wanted.beta else None, dw, dbias, second_dw, second_dbias
    )
    return *found, *(operand for each in to for operand in each.waiting or ())


def weight_gradient(config: LinearConfig, tensors: Any) -> Tensors:
    """From the operands that a backward left for later, and the tensors of a `Destination`."""
    dy, dy_scale_inv, x, x_scale_inv, out, addend = tensors
    dy, x, to = QuantizedMatrix.of(dy, dy_scale_inv), QuantizedMatrix.of(x, x_scale_inv), Destination(out, addend)
    if config.gathers_input is None:
        return (to.weight_gradient(config, dy, x),)
    return column_backward(config, Cast(columnwise=dy), None, x, to)[1:]
