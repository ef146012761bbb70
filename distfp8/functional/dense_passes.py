"""The passes of [norm,] linear[, activation, linear], and the two operations that run them. A pass runs once on
buffers, to build its plan. An operation does the little that each call needs, and then runs that plan.

The norm and the activation are prologues of the cast after them. Their outputs are never saved: the backward makes
them again from their inputs, which it needs anyway. A GEMM before an activation is left to that cast too, which may be
its epilogue. A record's tensors come end to end, in the order in which the pass takes them.

`handles` name each linear's `ScalingState`. They are tensors, so that equal layers share a compiled graph.
"""

import itertools
from math import prod
from typing import Any

from torch import Tensor

from distfp8 import debug
from distfp8.functional.dense_config import DenseConfig, Gradients, Inputs, Made, Skip, Tensors, Wgrad, take
from distfp8.kernels.gemm_quantize import Deferred
from distfp8.kernels.library import pass_operation
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.kernels.norm import normalize_backward
from distfp8.kernels.quantizer import Activate, ActivateBackward, Cast, Normalize
from distfp8.quantization.agreement import linears
from distfp8.quantization.cast import CURRENT, Scale, begin
from distfp8.quantization.slots import GRADIENT, INPUT, WEIGHT, table
from distfp8.quantization.weight import Casts, Weight, cached_casts
from distfp8.tensor_parallel import choosing
from distfp8.tensor_parallel.config import LinearConfig
from distfp8.tensor_parallel.linear import Kept, Linear
from distfp8.tensor_parallel.overlapped import Destination, column_backward
from distfp8.tensor_parallel.statement import agree
from userbuffers import plan
from userbuffers.workspace import Workspace

_NOT_CACHED = Casts()
_MOST_MADE = len(Made(None, None, [Kept(), Kept()]).flat())


def tokens_of(x: Any) -> Any:
    return None if x is None else x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _norm(config: DenseConfig, inputs: Inputs, statistics: Tensor | None = None) -> Normalize | None:
    eps = config.key.eps
    return None if eps is None else Normalize(inputs.gamma, inputs.beta, eps, config.key.zero_centered, statistics)


def _forward(config: DenseConfig, tensors: Tensors) -> Tensors:
    """From `Inputs`, the block's handle, and for each linear two `Scale`s and its cached `Casts`, to the output, an
    empty tensor and `Made`."""
    given = iter(tensors)
    inputs, handle = Inputs.take(config.key, given), next(given, None)
    states = [((take(Scale, given), take(Scale, given)), take(Casts, given)) for _ in config.linears]
    if config.communicates_forward and not inputs.x.is_meta:
        own_scale = config.delayed and config.linears[0].gathers_input is not None and states[0][0][0].stored is None
        agree(config.linears, handle, inputs.x, None, own_scale and config.precision is not None)
    (first, *rest), x = config.bound(inputs), tokens_of(inputs.x)
    addend = x if config.key.skip == Skip.ADD else tokens_of(inputs.addend)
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


def _backward(call: tuple[DenseConfig, tuple[Wgrad, ...]], tensors: Tensors) -> Tensors:
    """From the gradients of the output and of a forked input, `Inputs`, `Made`, the handle, each linear's `Scale`, and
    the tensors of each one's `Destination`, to `Gradients`. Then come four operands for each GEMM left for later.
    """
    (config, wgrads), given = call, iter(tensors)
    grad, skip = next(given), tokens_of(next(given))
    inputs, made = Inputs.take(config.key, given), Made.take(config.key, given)
    handle, scales = next(given), [take(Scale, given) for _ in wgrads]
    if config.communicates_backward and grad is not None:
        own_scale = config.delayed and config.linears[-1].gathers_gradient is not None and scales[-1].stored is None
        agree(config.linears, handle, grad, wgrads, own_scale and config.precision is not None)
    to = [Destination(next(given, None), next(given, None), [] if each == Wgrad.LATER else None) for each in wgrads]
    linears, dy, x = config.bound(inputs), tokens_of(grad), tokens_of(inputs.x)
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


def _weight_gradient(config: LinearConfig, tensors: Any) -> Tensors:
    """From the operands that a backward left for later, and the tensors of a `Destination`."""
    dy, dy_scale_inv, x, x_scale_inv, out, addend = tensors
    dy, x, to = QuantizedMatrix.of(dy, dy_scale_inv), QuantizedMatrix.of(x, x_scale_inv), Destination(out, addend)
    if config.gathers_input is None:
        return (to.weight_gradient(config, dy, x),)
    return column_backward(config, Cast(columnwise=dy), None, x, to)[1:]


def _forward_state(config: DenseConfig, handles: Any, tensors: Any) -> Tensors:
    """The scales and the cached casts."""
    key, state, device, delayed = config.key, tuple[Any, ...](), tensors[0].device, config.delayed
    parameters = Inputs.take(key, iter(tensors)).linears if config.caches else ()
    for i, linear in enumerate(config.linears):
        slots, weight = table.slots[handles[i].tolist()].linear, linear.weight
        group = None if config.precision is None else linear.gathers_input
        state += begin(slots, INPUT, device, key.trains, group) if delayed else CURRENT
        if config.caches and not (weight.stored or weight.recast):
            whole = Weight(weight, parameters[i].weights, None)
            casts: Tensors = cached_casts(whole, slots, key.trains, bool(key.first_microbatch))
            state += CURRENT + (tuple(None if x is None else x.clone() for x in casts) if key.copies_cached else casts)
        else:
            state += begin(slots, WEIGHT, device, key.trains) if delayed and not weight.stored else CURRENT
            state += _NOT_CACHED
    return state


def _log(handles: Any, backward: bool) -> None:
    taken = () if handles[0] is None else choosing.taken.get((int(handles[0]), backward), ())
    for handle, (decision,) in zip(handles, taken):
        if decision is not None:
            decision.log(int(handle))


def _shapes_of_forward(config: DenseConfig, tensors: Tensors) -> Tensors:
    with plan.shapes_only():
        return _forward(config, tensors)


@pass_operation(_shapes_of_forward, results=2 + _MOST_MADE)
def dense_forward(config: DenseConfig, handles: Tensors, tensors: Tensors) -> Tensors:
    """From `Inputs` to the output, an empty tensor and `Made`."""
    state = _forward_state(config, handles, tensors) if config.delayed or config.caches else ()
    results = plan.run(_forward, config, (*tensors, handles[0], *state))
    if debug.LEVEL:
        _log(handles, False)
    return results


def _shapes_of_backward(config: DenseConfig, tensors: Any) -> Tensors:
    dy, wanted, found = tensors[0], config.wanted, list[Any]()
    gamma = Inputs.take(config.key, itertools.islice(tensors, 2, None)).gamma
    found += [dy.new_empty(config.input_shape(dy.shape)) if wanted.x else None]
    found += [gamma.new_empty(gamma.shape) if each else None for each in (wanted.gamma, wanted.beta)]
    for linear in config.linears:
        found.append(dy.new_empty(linear.shape, dtype=linear.dw_dtype) if linear.needs.weight else None)
        found.append(dy.new_empty(linear.shape[0], dtype=linear.dbias_dtype) if linear.needs.bias else None)
    return Gradients(*found)


@pass_operation(_shapes_of_backward, results=len(Gradients._fields), shows_views=False)
def dense_backward(
    config: DenseConfig, handles: Any, tensors: Any, wgrads: tuple[Wgrad, ...] = (), targets: Tensors = ()
) -> Tensors:
    """From the gradients of the output and of a forked input, the saved `Inputs` and `Made`, to `Gradients`. A block
    that recomputes has no `Made`. The last two arguments are for `Bypass`es, and so no part of the operation."""
    if config.key.recomputes:
        config = config.recompute
        tensors += dense_forward(config, handles, tensors[2:])[2 : 2 + config.made]
    scales: Any = ()
    scaled = handles if config.delayed or targets else ()
    for linear, casts, handle in zip(config.linears, config.casts_gradient, scaled):
        if config.delayed and casts:
            group = None if config.precision is None else linear.gathers_gradient
            scales += begin(table.slots[handle.tolist()].linear, GRADIENT, tensors[0].device, True, group)
        else:
            scales += CURRENT
    call = config, wgrads or config.wgrads
    results = plan.run(_backward, call, (*tensors, handles[0], *scales, *targets))
    if debug.LEVEL:
        _log(handles, True)
    return results


def run_weight_gradient(config: LinearConfig, handle: Tensor, operands: Tensors, target: Tensors) -> Tensor:
    """One that a backward left for later. Under sequence parallelism a column layer's input has waited ungathered."""
    x: Any = operands[2]
    if config.gathers_input is not None:
        doing = f"the gradient of a {list(config.shape)} weight, gathering {len(x)} tokens of {x.dtype}"
        linears(Workspace.from_handle(config.gathers_input)).agree(int(handle), doing)
    return plan.run(_weight_gradient, config, operands + target)[0]
