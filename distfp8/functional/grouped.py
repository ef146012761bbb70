"""A linear for each group of rows as one autograd node, and `grouped_linear`, which calls it on any tensors."""

import functools
import operator
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from distfp8 import debug
from distfp8.derivatives import refuse_higher_order, refuse_transforms
from distfp8.functional import reports
from distfp8.functional.bypassing import Bypassing
from distfp8.functional.dense import constants
from distfp8.functional.dense_config import Tensors
from distfp8.functional.grouped_config import Gradients, GroupedKey, Inputs, Kept, config_of
from distfp8.functional.grouped_passes import grouped_backward, grouped_forward, weight_gradient
from distfp8.functional.inputs import compute_dtype, described, distinct
from distfp8.functional.projections import Parts, handle_of, require_states
from distfp8.functional.reports import LastRun
from distfp8.kernels.gathered import GatheredWeight
from distfp8.quantization.slots import ScalingState, capturing
from distfp8.quantization.stack import Mode, active_mode
from distfp8.tensor_parallel.main_grad import Bypass

Counts = Sequence[int] | Tensor


class GroupedCall(NamedTuple):
    weights: tuple[Tensor, ...]  # one tensor of three dimensions, or a matrix for each group
    bias: Tensor | None  # [groups, output features]
    handle: Tensor | None = None  # of a `ScalingState`
    transposed: bool = False
    spare_rows: bool = False
    scale_inv: Tensor | None = None  # of weights that are stored in FP8, stacked
    recast: bool = False  # as in `WeightConfig`
    saves_input: bool = False
    bypasses: tuple[Bypass, ...] = ()  # one, or none

    @property
    def groups(self) -> int:
        return self.weights[0].shape[0] if self.weights[0].dim() == 3 else len(self.weights)


@torch.compiler.assume_constant_result
def _for_compiler(wrapped: tuple[GroupedKey]) -> tuple[str, bool, bool]:
    config = config_of(wrapped[0])
    return config.digest, config.keeps_x, config.keeps_parts


def _facts(key: GroupedKey) -> tuple[Any, bool, bool]:
    """The configuration as an operation takes it, and whether the input and the weight's parts are saved."""
    if is_dynamo_compiling():
        return _for_compiler((key,))
    return (config := config_of(key)), config.keeps_x, config.keeps_parts


def _payloads(key: GroupedKey, parts: Any) -> Tensors:
    """A weight that was gathered in FP8 is itself only to autograd."""
    return tuple([each.payload for each in parts]) if key.stored and type(parts[0]) is GatheredWeight else parts


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: GroupedKey, handles: Tensors, bypasses: tuple[Bypass, ...], *tensors: Any) -> Tensor:
        inputs, parts = Inputs(*tensors[: len(Inputs._fields)]), _payloads(key, tensors[len(Inputs._fields) :])
        ctx.config, keeps_x, keeps_parts = _facts(key)
        out, *kept = grouped_forward(ctx.config, handles, (*inputs, *parts))
        ctx.key, ctx.handles, ctx.bypasses = key, handles, bypasses
        saved = inputs.x if keeps_x else None, inputs.scale_inv, *Kept(*kept)
        ctx.save_for_backward(*saved, *(parts if keeps_parts else ()))
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensors:
        refuse_higher_order("a grouped linear", dy)
        key, tensors, wanted = ctx.key, (dy, *ctx.saved_tensors), Gradients(*ctx.key.requires_grad)
        if reports.watched():
            reports.count_products(len(dy), prod(key.matrix) * (wanted.x + wanted.weight))
        if ctx.bypasses:
            dx, dbias, dw = _bypassing_backward(ctx, tensors)
        else:
            dx, dbias, dw = grouped_backward(ctx.config, ctx.handles, tensors)
        parts = (dw,) if key.stacked else (None,) * key.groups if dw is None else dw.split(key.matrix[0])
        return None, None, None, dx, None, dbias, None, *parts


def _bypassing_backward(ctx: Any, tensors: Any) -> Tensors:
    bypassing = Bypassing(ctx.bypasses, ctx.config.wgrads)
    dx, dbias, dw, *operands = bypassing.run(grouped_backward, ctx.config, ctx.handles, tensors)
    later = functools.partial(weight_gradient, ctx.config, Kept(*tensors[3:4]).counts, len(tensors[0]))
    return dx, dbias, *bypassing.finish((dw,), tuple(operands), (later,))


def host_counts(name: str, counts: Any, groups: int, rows: int | None, spare_rows: bool = False) -> list[int]:
    """As checked integers. It waits for a tensor's device. With `rows=None` any total will do."""
    given = counts.tolist() if hasattr(counts, "tolist") else counts
    try:
        found = list(map(operator.index, given))
    except TypeError:
        found = []
    fits = rows is None or (sum(found) <= rows if spare_rows else sum(found) == rows)
    if len(found) != groups or min(found) < 0 or not fits:
        total = "" if rows is None else f" that add up to {'at most ' * spare_rows}{rows} tokens"
        raise ValueError(f"{name}={given} must be {groups} counts{total}.")
    return found


def counts_on(device: torch.device, counts: list[int]) -> Tensor:
    """Without a wait for the device."""
    if device.type == "cuda" and capturing():  # a replay would read the host's memory, long after it was freed
        return torch.stack([torch.full((), each, dtype=torch.int32, device=device) for each in counts])
    return torch.tensor(counts, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def _placed_counts(name: str, counts: Any, call: GroupedCall, x: Tensor) -> tuple[Tensor, bool]:
    """On the input's device, and whether the host has checked them."""
    if is_compiling() and isinstance(counts, list | tuple):
        counts = torch.tensor(counts, device=x.device)
    if not isinstance(counts, Tensor) or (type(counts) is Tensor and counts.is_cpu and not is_compiling()):
        return counts_on(x.device, host_counts(name, counts, call.groups, len(x), call.spare_rows)), True
    if counts.shape != (call.groups,) or counts.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} is {described(counts)}, but must be int32 or int64 [{call.groups}].")
    return counts.to(x.device), False


@debug.ranged("grouped linear")
def grouped(
    caller: object,
    x: Tensor,
    counts: Counts,
    call: GroupedCall,
    mode: Mode,
    first_microbatch: bool | None = None,
    last_run: LastRun | None = None,
    counts_name: str = "counts",
) -> Tensor:
    """The parameters have been checked."""
    parts, scale_inv, (height, width) = call.weights, call.scale_inv, call.weights[0].shape[-2:]
    in_features, out_features = (height, width) if call.transposed else (width, height)
    dtype, leading, tokens = compute_dtype(caller, x, parts[0], in_features), x.shape[:-1], prod(x.shape[:-1])
    x = x.to(dtype).reshape(tokens, in_features)
    counts, checked = _placed_counts(counts_name, counts, call, x)
    refuse_transforms("a grouped linear", x, call.bias, *parts)
    if not call.transposed and parts[0].dim() == 2 and all(type(each) is GatheredWeight for each in parts):
        scale_inv = torch.stack([each.scale_inv for each in parts])  # type: ignore[attr-defined]
    precision, differentiates = mode.precision, is_grad_enabled()
    trained = call.bias is not None and call.bias.requires_grad, any(each.requires_grad for each in parts)
    key = GroupedKey(
        call.groups,
        (height, width),
        parts[0].dim() == 3,
        call.transposed,
        parts[0].dtype,
        scale_inv is not None,
        call.recast or (first_microbatch is not None and is_compiling()),
        call.saves_input,
        True if tokens == 0 else call.spare_rows,
        checked,
        dtype,
        None if precision is None else precision.name,
        mode.calibrating,
        differentiates or mode.checkpointed or mode.calibrating,
        None if first_microbatch is None else bool(first_microbatch),
        (x.requires_grad, *trained) if differentiates else (),
    )
    key = constants(key) if is_dynamo_compiling() else key
    if last_run is not None:
        last_run.note_linear(precision, x, False)
    if reports.watched():
        reports.count_products(tokens, height * width)
    # The kernels take no empty matrix, and the weights still need their gradients of zero.
    inputs = Inputs(torch.nn.functional.pad(x, (0, 0, 0, 2)) if tokens == 0 else x, counts, call.bias, scale_inv)
    if any(key.requires_grad):
        tensors = distinct(*inputs, *parts) if is_dynamo_compiling() else (*inputs, *parts)
        out = _Grouped.apply(key, (call.handle,), call.bypasses, *tensors)
    else:
        out = grouped_forward(_facts(key)[0], (call.handle,), (*inputs, *_payloads(key, parts)))[0]
    return (out[:0] if tokens == 0 else out).view(*leading, out_features)


def check_alike(name: str, parts: Sequence[Any], dims: int) -> None:
    """One tensor with a first dimension for the groups, or one of `dims` dimensions for each."""
    first = parts[0] if parts else None
    if not isinstance(first, Tensor) or first.dim() not in (dims, dims + (len(parts) == 1)) or not first.numel():
        raise ValueError(f"{name} must be a tensor of {dims + 1} dimensions, or a sequence of tensors of {dims}.")
    shape, dtype, device = first.shape, first.dtype, first.device
    for each in parts:
        if not isinstance(each, Tensor) or each.shape != shape or each.dtype != dtype or each.device != device:
            raise ValueError(
                f"Each group's {name} must be alike and on {device}, but one is {described(first)} and another "
                f"{described(each)}."
            )


def _parts(name: str, given: Parts, dims: int) -> tuple[Tensor, ...]:
    several = isinstance(given, tuple | list | torch.nn.ParameterList)
    parts: Any = tuple(given) if several else (given,)
    check_alike(name, parts, dims)
    if parts[0].dim() != dims + (not several) or not parts[0].is_floating_point() or parts[0].itemsize == 1:
        raise ValueError(
            f"{name} is {described(parts[0])}, but needs {dims + (not several)} dimensions and 16 bits or more."
        )
    return parts


def grouped_linear(
    x: Tensor,
    weight: Parts,
    counts: Counts,
    bias: Parts | None = None,
    *,
    transposed: bool = False,
    spare_rows: bool = False,
    state: ScalingState | None = None,
    is_first_microbatch: bool | None = None,
) -> Tensor:
    """The next counts[g] rows of x times weight[g].T, plus bias[g], for each group in turn. In FP8 inside `autocast`.

    `weight` is [groups, output features, input features], or `transposed`, or a sequence of such matrices. Counts on a
    GPU are never read by the host. With `spare_rows` they may add up to less than the rows: the last rows are then
    ignored, and their outputs and gradients are zero. Delayed scaling and `is_first_microbatch` need a `state`.
    """
    weights, mode, handle = _parts("weight", weight, 2), active_mode(None), handle_of(state)
    if bias is not None:
        biases = _parts("bias", bias, 1)
        bias = biases[0] if biases[0].dim() == 2 else torch.stack(biases)
    call = GroupedCall(weights, bias, handle, bool(transposed), bool(spare_rows))
    shape, device = (call.groups, weights[0].shape[-1 if transposed else -2]), weights[0].device
    if bias is not None and (bias.shape != shape or bias.device != device):
        raise ValueError(f"bias is {described(bias)} on {bias.device}, but must be {list(shape)} on {device}.")
    require_states("grouped_linear", (handle,), mode, is_first_microbatch)
    return grouped("grouped_linear", x, counts, call, mode, is_first_microbatch)
