"""Experts as one autograd node, and `experts`, which calls it on any tensors."""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from distfp8 import _torch, debug
from distfp8.derivatives import refuse_higher_order, refuse_transforms
from distfp8.functional import collectives, reports
from distfp8.functional.bypassing import Bypassing
from distfp8.functional.dense import constants
from distfp8.functional.dense_config import Tensors
from distfp8.functional.experts_config import ExpertsKey, Inputs, Kept, config_of
from distfp8.functional.experts_operations import experts_backward, experts_forward
from distfp8.functional.experts_passes import run_weight_gradient
from distfp8.functional.inputs import activation_index, compute_dtype, described, distinct
from distfp8.functional.projections import handle_of, joins, pair_of_states, require_states
from distfp8.functional.reports import LastRun
from distfp8.kernels.activation import is_gated
from distfp8.quantization.slots import ScalingState
from distfp8.quantization.stack import Mode, active_mode
from distfp8.tensor_parallel.main_grad import Bypass
from userbuffers.workspace import Workspace


class ExpertsCall(NamedTuple):
    """This rank's experts."""

    fc1_weight: Tensor
    fc2_weight: Tensor
    fc1_bias: Tensor | None
    activation: int
    handles: Tensors = (None, None)  # of each GEMM's `ScalingState`
    interleaved: bool = False
    transposed: bool = False
    recast: bool = False  # as in `WeightConfig`
    group: int | None = None  # as in `ExpertsKey`
    capacity: float | None = None
    bypasses: tuple[Bypass, ...] = ()


@torch.compiler.assume_constant_result
def _for_compiler(wrapped: tuple[ExpertsKey]) -> tuple[str, tuple[bool, ...], bool]:
    config = config_of(wrapped[0])
    return config.digest, tuple(config.saves), config.differentiable


def _facts(key: ExpertsKey) -> tuple[Any, tuple[bool, ...], bool]:
    """The configuration as an operation takes it, the inputs that are saved, and whether there is a backward."""
    if is_dynamo_compiling():
        return _for_compiler((key,))
    return (config := config_of(key)), config.saves, config.differentiable


def _count(key: ExpertsKey, routes: int, first: int, second: int) -> None:
    """So many products with each weight. Among ranks, it counts this rank's routes, wherever they lead."""
    reports.count_products(routes, key.hidden * key.inner * (first * (1 + is_gated(key.activation)) + second))


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: ExpertsKey, handles: Tensors, bypasses: tuple[Bypass, ...], *inputs: Any) -> Tensor:
        ctx.config, saves, _ = _facts(key)
        out, *kept = experts_forward(ctx.config, handles, inputs)
        ctx.key, ctx.handles, ctx.bypasses = key, handles, bypasses
        ctx.save_for_backward(*[each if saved else None for each, saved in zip(inputs, saves)], *kept)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensors:
        refuse_higher_order("experts", dy)
        tensors, wanted = (dy, *ctx.saved_tensors), Inputs(*ctx.key.requires_grad)
        if reports.watched():
            _count(
                ctx.key,
                prod(dy.shape[:-1]) * _kept(tensors).route_rows.shape[1],
                wanted.x + wanted.fc1_weight,
                1 + wanted.fc2_weight,
            )
        if ctx.bypasses:
            found = _bypassing_backward(ctx, tensors)
        else:
            found = experts_backward(ctx.config, ctx.handles, tensors)
        return None, None, None, *found[:3], dy if wanted.addend else None, *found[4:]


def _kept(tensors: Tensors) -> Kept:
    return Kept(*tensors[1 + len(Inputs._fields) :])


def _bypassing_backward(ctx: Any, tensors: Tensors) -> Tensors:
    bypassing, kept = Bypassing(ctx.bypasses, ctx.config.wgrads), _kept(tensors)
    results = bypassing.run(experts_backward, ctx.config, ctx.handles, tensors)
    found, operands = Inputs(*results[: len(Inputs._fields)]), results[len(Inputs._fields) :]
    later = [functools.partial(run_weight_gradient, ctx.config, i, kept.counts, len(kept.hidden)) for i in range(2)]
    first, second = bypassing.finish((found.fc1_weight, found.fc2_weight), operands, later)
    return found._replace(fc1_weight=first, fc2_weight=second)


def check_routes(x: Tensor, index: Any, weights: Any) -> None:
    if not isinstance(index, Tensor) or index.dtype not in (torch.int32, torch.int64) or index.dim() == 0:
        raise ValueError(f"top_k_index is {described(index)}, but must be int32 or int64 [..., top_k].")
    if not isinstance(weights, Tensor) or not weights.is_floating_point() or weights.shape != index.shape:
        raise ValueError(f"top_k_weights is {described(weights)}, but must be floating point {list(index.shape)}.")
    if prod(index.shape[:-1]) != prod(x.shape[:-1]) or not index.shape[-1]:
        raise ValueError(
            f"top_k_index has shape {list(index.shape)}, but must have one route or more for each token of an input of "
            f"shape {list(x.shape)}."
        )
    if index.device != x.device or weights.device != x.device:
        raise ValueError(f"The input is on {x.device}, but top_k_index or top_k_weights is not. Move them.")


def plus_bias(addend: Tensor | None, x: Tensor, index: Tensor, weights: Tensor, bias: Tensor, group: Any) -> Tensor:
    """Adds the second GEMM's biases, as each token weighs them. They are few, so they come to the tokens."""
    bias = bias if group is None else _gathered(bias, group)
    count, index, dtype = len(bias), index.flatten(0, -2).long(), torch.promote_types(weights.dtype, torch.float32)
    index = index.where((index >= 0) & (index < count), count)
    shares = weights.new_zeros(len(index), count + 1, dtype=dtype).scatter_add(
        1, index, weights.flatten(0, -2).to(dtype)
    )
    term = (shares[:, :count].to(x.dtype) @ bias.to(x.dtype)).view(x.shape)
    return term if addend is None else addend + term


_gathered = _torch.disable_dynamo(collectives.gathered)


@debug.ranged("experts")
def mixture(
    caller: object,
    x: Tensor,
    index: Tensor,
    weights: Tensor,
    call: ExpertsCall,
    mode: Mode,
    addend: Tensor | None = None,
    first_microbatch: bool | None = None,
    last_run: LastRun | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, plus `addend`. The routes have been checked."""
    if is_dynamo_compiling() and (call.group is not None or call.bypasses):  # sizes and buffers are known only eagerly
        return _eagerly(caller, x, index, weights, call, mode, addend, first_microbatch, last_run)
    count, *sizes = call.fc2_weight.shape
    hidden, inner = sizes[::-1] if call.transposed else sizes
    dtype, shape, tokens = compute_dtype(caller, x, call.fc1_weight, hidden), x.shape, prod(x.shape[:-1])
    adds = addend is not None and addend.shape == shape and addend.dtype == dtype and addend.device == x.device
    x, routes = x.to(dtype), (tokens, index.shape[-1])
    inputs = Inputs(
        x,
        index.reshape(routes).contiguous(),
        weights.reshape(routes).to(torch.promote_types(dtype, torch.float32)).contiguous(),
        addend.contiguous() if addend is not None and adds else None,
        *call[:3],
    )
    refuse_transforms("experts", *inputs)
    precision, differentiates = mode.precision, is_grad_enabled()
    key = ExpertsKey(
        count,
        hidden,
        inner,
        call.activation,
        call.interleaved,
        call.transposed,
        (call.fc1_weight.dtype, call.fc2_weight.dtype),
        call.recast or (first_microbatch is not None and is_compiling()),
        call.group,
        call.capacity,
        dtype,
        None if precision is None else precision.name,
        mode.calibrating,
        differentiates or mode.checkpointed or mode.calibrating,
        None if first_microbatch is None else bool(first_microbatch),
        tuple([each is not None and each.requires_grad for each in inputs]) if differentiates else (),
    )
    key = constants(key) if is_dynamo_compiling() else key
    if last_run is not None:
        last_run.note_linear(precision, x, False)
    if reports.watched():
        _count(key, index.numel(), 1, 1)
    config, _, differentiable = _facts(key)
    if differentiable:
        out = _Experts.apply(key, call.handles, call.bypasses, *distinct(*inputs))
    else:
        out = experts_forward(config, call.handles, tuple(inputs))[0]
    return out if adds or addend is None else out + addend


_eagerly = _torch.disable_dynamo(mixture)


def check_capacity(capacity: float | None) -> None:
    if capacity is not None and not (isinstance(capacity, int | float) and capacity >= 1):
        raise ValueError(f"capacity={capacity!r} must be None, or a multiple of the mean load from 1 to math.inf.")


def _check_parameters(x: Tensor, parameters: dict[str, Any], gated: bool, transposed: bool) -> None:
    for name, each in parameters.items():
        dims = 3 if name.endswith("weight") else 2
        fits = isinstance(each, Tensor) and each.dim() == dims and each.is_floating_point() and each.itemsize > 1
        if not (fits and each.numel() and each.device == x.device) and (each is not None or dims == 3):
            raise ValueError(
                f"{name} is {described(each)}, but needs {dims} dimensions, 16 bits or more, and {x.device}."
            )
    count, hidden, inner = (parameters["fc2_weight"].mT if transposed else parameters["fc2_weight"]).shape
    width = inner * (1 + gated)
    shapes = (count, hidden, width) if transposed else (count, width, hidden), (count, width), (count, hidden)
    for name, shape in zip(("fc1_weight", "fc1_bias", "fc2_bias"), shapes):
        if parameters[name] is not None and parameters[name].shape != shape:
            raise ValueError(
                f"{name} has shape {list(parameters[name].shape)}, but with this activation and an fc2_weight of "
                f"{list(parameters['fc2_weight'].shape)} it must be {list(shape)}."
            )


def experts(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    fc1_weight: Tensor,
    fc2_weight: Tensor,
    fc1_bias: Tensor | None = None,
    fc2_bias: Tensor | None = None,
    *,
    activation: str = "swiglu",
    activation_params: dict[str, Any] | None = None,
    interleaved: bool = False,
    transposed: bool = False,
    residual: Tensor | None = None,
    ep_group: dist.ProcessGroup | None = None,
    capacity: float | None = None,
    state: Sequence[ScalingState] | None = None,
    is_first_microbatch: bool | None = None,
) -> Tensor:
    """For each token, the sum over its routes of weight * fc2(activation(fc1(x))), plus `residual`.

    Weights are [experts, output features, input features], or `transposed`. A gated `fc1_weight` has the gates and
    then what they multiply, or the two `interleaved`. A route whose index names no expert adds nothing. Under
    `ep_group` the parameters are this rank's experts, and indices count all ranks'. `state` is a pair, as in `mlp`.
    """
    index, mode = activation_index(activation, activation_params), active_mode(None)
    if interleaved and not is_gated(index):
        raise ValueError(f"interleaved=True needs a gated activation, not {activation!r}.")
    check_routes(x, top_k_index, top_k_weights)
    parameters = {"fc1_weight": fc1_weight, "fc2_weight": fc2_weight, "fc1_bias": fc1_bias, "fc2_bias": fc2_bias}
    _check_parameters(x, parameters, is_gated(index), transposed)
    check_capacity(capacity)
    handles = tuple([handle_of(each) for each in pair_of_states("experts", state)])
    require_states("experts", handles, mode, is_first_microbatch)
    group = None if ep_group is None else _joined(ep_group, state)
    if fc2_bias is not None:
        like = x.to(compute_dtype("experts", x, fc1_weight, fc2_bias.shape[1]))
        residual = plus_bias(residual, like, top_k_index, top_k_weights, fc2_bias, group)
    call = ExpertsCall(
        fc1_weight, fc2_weight, fc1_bias, index, handles, interleaved, transposed, False, group, capacity
    )
    return mixture("experts", x, top_k_index, top_k_weights, call, mode, residual, is_first_microbatch)


@_torch.disable_dynamo
def _joined(ep_group: dist.ProcessGroup, states: Sequence[ScalingState] | None) -> int | None:
    if (workspace := Workspace.of(ep_group)).size == 1:
        return None
    if not all([joins(each.index, workspace.handle) for each in states or ()]):
        raise ValueError("A ScalingState of these experts has served another group. Give each group its own.")
    return workspace.handle
