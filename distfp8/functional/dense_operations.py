"""A dense block's two operations: the little that is done at every call, and then the pass's plan.

`handles` name each linear's `ScalingState`. They are tensors, so that equal layers share a compiled graph.
"""

import itertools
from typing import Any

from torch import Tensor

from distfp8 import debug
from distfp8.functional import dense_passes
from distfp8.functional.dense_config import DenseConfig, Gradients, Inputs, Made, Tensors, Wgrad
from distfp8.kernels.library import pass_operation
from distfp8.quantization.agreement import linears
from distfp8.quantization.cast import CURRENT, begin
from distfp8.quantization.slots import GRADIENT, INPUT, WEIGHT, table
from distfp8.quantization.weight import Casts, Weight
from distfp8.quantization.weight_cache import cached_casts
from distfp8.tensor_parallel import choosing
from distfp8.tensor_parallel.config import LinearConfig
from distfp8.tensor_parallel.linear import Kept
from userbuffers import plan
from userbuffers.workspace import Workspace

_NOT_CACHED = Casts()
_MOST_MADE = len(Made(None, None, [Kept(), Kept()]).flat())


def _forward_state(config: DenseConfig, handles: Any, tensors: Any) -> Tensors:
    """The scales and the cached casts."""
    key, state, device, delayed = config.key, tuple[Any, ...](), tensors[0].device, config.delayed
    parameters = Inputs.take(key, iter(tensors)).linears if config.caches else ()
    for i, linear in enumerate(config.linears):
        slots, weight = table.slots[handles[i].tolist()].linear, linear.weight
        group = None if config.precision is None else linear.gathers_input
        state += begin(slots, INPUT, device, key.trains, group) if delayed else CURRENT
        if config.caches and not (weight.stored or weight.regathered):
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
        return dense_passes.forward(config, tensors)


@pass_operation(_shapes_of_forward, results=2 + _MOST_MADE)
def dense_forward(config: DenseConfig, handles: Tensors, tensors: Tensors) -> Tensors:
    """From `Inputs` to the output, an empty tensor and `Made`."""
    state = _forward_state(config, handles, tensors) if config.delayed or config.caches else ()
    results = plan.run(dense_passes.forward, config, (*tensors, handles[0], *state))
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
    results = plan.run(dense_passes.backward, call, (*tensors, handles[0], *scales, *targets))
    if debug.LEVEL:
        _log(handles, True)
    return results


def run_weight_gradient(config: LinearConfig, handle: Tensor, operands: Tensors, target: Tensors) -> Tensor:
    """One that a backward left for later. Under sequence parallelism a column layer's input has waited ungathered."""
    x: Any = operands[2]
    if config.gathers_input is not None:
        doing = f"the gradient of a {list(config.shape)} weight, gathering {len(x)} tokens of {x.dtype}"
        linears(Workspace.from_handle(config.gathers_input)).agree(int(handle), doing)
    return plan.run(dense_passes.weight_gradient, config, operands + target)[0]
