"""A dense block's two operations: the little that is done at every call, and then the pass's plan.

`handles` name each linear's `ScalingState`. They are tensors, so that equal layers share a compiled graph.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from distfp8 import debug
from distfp8.functional import dense_passes
from distfp8.functional.dense_config import DenseConfig, Gradients, Inputs, Made, Tensors, Wgrad
from distfp8.kernels.library import pass_operation
from distfp8.quantization.agreement import linears
from distfp8.quantization.cast import CURRENT, begin
from distfp8.quantization.slots import GRADIENT, INPUT, WEIGHT, Slot, table
from distfp8.quantization.weight import Casts, Weight
from distfp8.quantization.weight_cache import cached_casts
from distfp8.tensor_parallel import choosing
from distfp8.tensor_parallel.config import LinearConfig
from distfp8.tensor_parallel.linear import Kept
from distfp8.tensor_parallel.statement import agree
from userbuffers import plan
from userbuffers.workspace import Workspace

_NOT_CACHED = Casts()
_MOST_MADE = len(Made(None, None, [Kept(), Kept()]).flat())


def _slots(config: LinearConfig, index: int) -> tuple[Slot, ...]:
    """A state that no module holds joins its group here."""
    slots = table.slots[index].linear
    if config.parallel is not None and not slots[INPUT].groups:
        for slot in slots:
            slot.assign(groups=(config.parallel.group,))
        linears(Workspace.from_handle(config.parallel.group)).enrol(index, slots[INPUT].label)
    return slots


def _forward_state(config: DenseConfig, indices: Sequence[int], tensors: Tensors) -> tuple[Tensors, bool]:
    """The scales and the cached casts, and whether a gathered input has no stored scale."""
    key, state, own_scale = config.key, tuple[Any, ...](), False
    device, delayed, trains = tensors[0].device, config.delayed, key.trains  # type: ignore[union-attr]
    parameters = Inputs.take(key, iter(tensors)).linears if config.caches else ()
    for i, linear in enumerate(config.linears):
        slots, weight = _slots(linear, indices[i]), linear.weight
        group = None if config.precision is None else linear.gathers_input
        of_input = begin(slots, INPUT, device, trains, group) if delayed else CURRENT
        own_scale |= delayed and group is not None and of_input.stored is None
        if config.caches and not (weight.stored or weight.regathered):
            whole = Weight(weight, parameters[i].weights, None)
            casts: Tensors = cached_casts(whole, slots, trains, bool(key.first_microbatch))
            if key.copies_cached:
                casts = tuple(None if each is None else each.clone() for each in casts)
            state += of_input + CURRENT + casts
        else:
            of_weight = begin(slots, WEIGHT, device, trains) if delayed and not weight.stored else CURRENT
            state += of_input + of_weight + _NOT_CACHED
    return state, own_scale


def _note_decisions(config: DenseConfig, indices: Sequence[Any], backward: bool) -> None:
    for linear, index in zip(config.linears, indices):
        if (decision := linear.decisions[backward]) is not None:
            choosing.taken[index, backward] = decision
            if debug.LEVEL:
                decision.log(index)


def _indices(handles: Tensors) -> list[Any]:
    return [None if handle is None else handle.item() for handle in handles]


def _shapes_of_forward(config: DenseConfig, tensors: Tensors) -> Tensors:
    with plan.shapes_only():
        return dense_passes.forward(config, tensors)


@pass_operation(_shapes_of_forward, results=1 + _MOST_MADE)
def dense_forward(config: DenseConfig, handles: Tensors, tensors: Tensors) -> Tensors:
    """From `Inputs` to the output and `Made`."""
    if not (config.delayed or config.caches or config.communicates_forward):
        return plan.run(dense_passes.forward, config, tensors)
    indices, state, own_scale = _indices(handles), tuple[Any, ...](), False
    if config.delayed or config.caches:
        state, own_scale = _forward_state(config, indices, tensors)
    if not config.communicates_forward:
        return plan.run(dense_passes.forward, config, tensors + state)
    agree(config.linears, indices[0], tensors[0], None, own_scale)  # type: ignore[arg-type]
    results = plan.run(dense_passes.forward, config, tensors + state)
    _note_decisions(config, indices, False)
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


def run_backward(
    config: DenseConfig, handles: Tensors, tensors: Tensors, wgrads: tuple[Wgrad, ...], targets: Tensors = ()
) -> Tensors:
    """As `dense_passes.backward`. A block that recomputes has no `Made` among its tensors."""
    if config.key.recomputes:
        config = config.recompute
        tensors += dense_forward(config, handles, tensors[2:])[1 : 1 + config.made]
    if not (config.delayed or config.communicates_backward or targets):
        return plan.run(dense_passes.backward, (config, wgrads), tensors)
    dy: Any = tensors[0]
    indices, scales, own_scale = _indices(handles), tuple[Any, ...](), False
    for i, linear in enumerate(config.linears):
        scale = CURRENT
        if config.delayed and config.casts_gradient[i]:
            group = None if config.precision is None else linear.gathers_gradient
            scale = begin(table.slots[indices[i]].linear, GRADIENT, dy.device, True, group)
            own_scale |= group is not None and scale.stored is None
        scales += scale
    if not config.communicates_backward:
        return plan.run(dense_passes.backward, (config, wgrads), tensors + scales + targets)
    agree(config.linears, indices[0], dy, wgrads, own_scale)
    results = plan.run(dense_passes.backward, (config, wgrads), tensors + scales + targets)
    _note_decisions(config, indices, True)
    return results


@pass_operation(_shapes_of_backward, results=len(Gradients._fields), shows_views=False)
def dense_backward(config: DenseConfig, handles: Tensors, tensors: Tensors) -> Tensors:
    """From the gradients of the output and of a forked input, the saved `Inputs` and `Made`, to `Gradients`."""
    return run_backward(config, handles, tensors, config.wgrads)


def run_weight_gradient(config: LinearConfig, handle: Tensor, operands: Tensors, target: Tensors) -> Tensor:
    """One that a backward left for later. Under sequence parallelism a column layer's input has waited ungathered."""
    x: Any = operands[2]
    if config.gathers_input is not None:
        doing = f"the gradient of a {list(config.shape)} weight, gathering {len(x)} tokens of {x.dtype}"
        linears(Workspace.from_handle(config.gathers_input)).agree(int(handle), doing)
    return plan.run(dense_passes.weight_gradient, config, operands + target)[0]
