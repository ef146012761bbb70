"""[norm,] linear[, activation, linear] as one autograd node, so that no FP8 tensor crosses an autograd edge."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from distfp8 import _torch, debug
from distfp8.derivatives import higher_order, transformed, transformed_backward, with_value
from distfp8.export import traced_for_onnx
from distfp8.functional import reports
from distfp8.functional.bypassing import Bypassing
from distfp8.functional.dense_config import DenseConfig, DenseKey, Gradients, LinearKey, Skip, Tensors, config_of
from distfp8.functional.dense_passes import dense_backward, dense_forward, run_weight_gradient
from distfp8.functional.dense_reference import Relay, dense_reference, reference_gradients
from distfp8.functional.inputs import compute_dtype, distinct
from distfp8.functional.norm import Norm
from distfp8.functional.onnx_dense import dense_for_onnx
from distfp8.functional.reports import LastRun
from distfp8.kernels.gathered import GatheredWeight
from distfp8.kernels.library import ORDINARY
from distfp8.quantization.slots import WEIGHT
from distfp8.quantization.stack import Mode, constant
from distfp8.settings import notice
from distfp8.tensor_parallel.config import Parallel
from distfp8.tensor_parallel.main_grad import Bypass
from distfp8.tensor_parallel.uneven import Shares
from userbuffers.errors import UnequalCounts

_OTHER_RECIPE = (
    "a weight that was gathered in FP8 is used outside FP8 or under another recipe, and keeps that rounding. "
    "Give enable_fp8_all_gather the recipe that the layers run under, or leave the layer out with its `filter`."
)


class LinearCall(NamedTuple):
    weights: tuple[Tensor, ...]  # ranges of the weight's rows
    scale_inv: Tensor | None  # of a weight that is stored in FP8
    biases: tuple[Tensor, ...]  # one for each range, or none
    handle: Tensor | None = None  # of a `ScalingState`
    parallel: Parallel | None = None
    recast: bool = False  # as in `WeightConfig`


def _payloads(tensors: Tensors) -> Tensors:
    """A weight that was gathered in FP8 is itself only to autograd."""
    return tuple([each.payload if type(each) is GatheredWeight else each for each in tensors])


def _for_autograd(key: DenseKey, found: Tensors, dy: Tensor) -> Tensors:
    """From `Gradients` to one for each of the `Inputs`."""
    dx, dgamma, dbeta, first_weight, first_bias, second_weight, second_bias = found
    flat: Any = (dx, dy if key.requires_grad[1] else None, dgamma, dbeta)
    for linear, dw, dbias in zip(key.linears, (first_weight, second_weight), (first_bias, second_bias)):
        if len(linear.shapes) == 1:
            flat += (dw, None, dbias) if linear.biased else (dw, None)
        else:
            flat += (*_parts(dw, linear), None, *(_parts(dbias, linear) if linear.biased else ()))
    return flat


def _parts(whole: Tensor | None, linear: LinearKey) -> Tensors:
    rows = [shape[0] for shape in linear.shapes]
    return (None,) * len(rows) if whole is None else whole.split_with_sizes(rows)


def constants(value: Any) -> Any:
    """The compiler may make any number symbolic that reaches a frame, or that has changed since it last did."""
    if isinstance(value, tuple):
        parts = [constants(each) for each in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return constant(value) if type(value) in (int, float) else value


@torch.compiler.assume_constant_result
def _for_compiler(wrapped: tuple[DenseKey]) -> tuple[str, str, tuple[bool, ...], int, bool, bool]:
    """The compiler hands a named tuple over whole only inside a plain one."""
    config = config_of(wrapped[0])
    stateful = config.delayed or config.caches or config.communicates_forward or config.communicates_backward
    return config.forward.digest, config.digest, config.saves, config.made, bool(config.differentiable), bool(stateful)


class _CompiledDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, key: DenseKey, handles: Tensors, *inputs: Any) -> Any:
        (forward, ctx.digest, saves, made, _, _), tensors = _for_compiler((key,)), _payloads(inputs)
        out, _, *results = dense_forward(forward, handles, tensors)
        ctx.key, ctx.handles = key, handles
        ctx.save_for_backward(*[each if saved else None for each, saved in zip(tensors, saves)], *results[:made])
        return (out, inputs[0].view_as(inputs[0])) if key.skip == Skip.FORK else out

    @staticmethod
    def backward(ctx: Any, dy: Tensor, skip: Tensor | None = None) -> Tensors:
        found = dense_backward(ctx.digest, ctx.handles, (dy, skip, *ctx.saved_tensors))
        return None, None, *_for_autograd(ctx.key, found, dy)


class _Call(NamedTuple):
    config: DenseConfig
    handles: Tensors
    bypasses: tuple[Bypass, ...]  # one for each linear, or none
    gathered: bool


class _Dense(torch.autograd.Function):
    """Its second output is empty. Second derivatives find their way back through it: see `dense_reference`."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Any) -> Any:
        config, handles, _, gathered = call
        tensors = _payloads(inputs) if gathered else inputs
        results = dense_forward(config.forward, handles, tensors)
        ctx.call = call
        ctx.save_for_backward(*config.saved((*tensors, *results, None)))
        ctx.set_materialize_grads(False)
        return (*results[:2], inputs[0]) if config.key.skip == Skip.FORK else results[:2]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _anchor: None, skip: Tensor | None = None) -> Tensors:
        call, relay = ctx.call, ctx.__dict__.get("relay")
        if relay is None and dy is not None and not higher_order(dy, skip):
            return None, *_backward(call, dy, skip, ctx.saved_tensors[:-1])
        relay = ctx.relay = relay or Relay()
        if dy is None:
            return None, *relay.added_to((skip, *[None] * (len(call.config.saves) - 1)))
        return None, *relay.added_to(_backward_of_any_order(call, dy, skip, ctx.saved_tensors, relay))


_apply = _torch.apply_directly(_Dense)


def last_linear_of(node: Any) -> LinearKey | None:
    """If this autograd node is a dense block's."""
    return call.config.key.linears[-1] if isinstance(call := getattr(node, "call", None), _Call) else None


@debug.ranged("linear backward")
def _backward(call: _Call, dy: Tensor, skip: Tensor | None, saved: Tensors) -> Tensors:
    if _torch.dispatch_modes():
        reports.count_dense_backward(call.config, dy)
    if call.bypasses:
        return _for_autograd(call.config.key, _bypassing_backward(call, (dy, skip, *saved)), dy)
    return _for_autograd(call.config.key, dense_backward(call.config, call.handles, (dy, skip, *saved)), dy)


def _bypassing_backward(call: _Call, tensors: Tensors) -> Tensors:
    """Of a block whose weights' gradients go to a trainer's buffers, or are left for later."""
    config, bypassing = call.config, Bypassing(call.bypasses, call.config.wgrads)
    results = bypassing.run(dense_backward, config, call.handles, tensors)
    found, operands = Gradients(*results[: len(Gradients._fields)]), results[len(Gradients._fields) :]
    later = [functools.partial(run_weight_gradient, *each) for each in zip(config.linears, call.handles)]  # type: ignore[arg-type]
    first, second = bypassing.finish((found.first_weight, found.second_weight), operands, later)
    return found._replace(first_weight=first, second_weight=second)


def _backward_of_any_order(call: _Call, dy: Tensor, skip: Tensor | None, saved: Tensors, relay: Relay) -> Tensors:
    """The values of an ordinary backward, which also keeps the scales up to date, with the reference's derivatives."""
    config, references = call.config, (None,) * len(call.config.saves)
    if higher_order(dy, skip):
        references = reference_gradients(config, call.handles, dy, skip, saved, relay)  # type: ignore[assignment]
    if transformed_backward(dy, skip):
        return references
    if not _torch.is_checkpoint_valid():  # under autograd.grad, which must return gradients and add to nothing
        call = call._replace(bypasses=())
    with torch.no_grad():
        values = _backward(call, dy, skip, saved[:-1])
    return tuple(v if v is None or r is None else with_value(r, v) for r, v in zip(references, values))


def _with_other_types(linear: LinearCall, mode: Mode) -> tuple[LinearCall, Tensor | None]:
    """Subclasses join their parts themselves. Returns the scale_inv of a weight that was gathered in FP8.

    The parts of that stay apart if they share it: a joined copy would be kept until the backward, past FSDP2's release.
    """
    first: Any = linear.weights[0]
    apart = type(first) is GatheredWeight and not is_compiling() and all(map(first._shares_scale, linear.weights))
    if len(linear.weights) > 1 and not apart:
        joined = (torch.cat(linear.weights),), (torch.cat(linear.biases),) if linear.biases else ()
        linear = LinearCall(joined[0], linear.scale_inv, joined[1], linear.handle, linear.parallel, linear.recast)
    if type(weight := linear.weights[0]) is not GatheredWeight:
        return linear, linear.scale_inv
    if not is_compiling() and (mode.precision is None or mode.precision.quantizers[WEIGHT] != weight.quantizer):
        notice(_OTHER_RECIPE)
    return linear, weight.scale_inv


def _in_even_shares(shares: Shares, caller: object, x: Tensor, linears: tuple[LinearCall, ...], *rest: Any) -> Any:
    """`dense`, with its tokens padded on the way in and trimmed on the way out."""
    first: Any = linears[0].parallel
    last: Any = linears[-1].parallel
    mode, norm, activation, addend, skip, *options = rest
    addend = None if addend is None else shares.padded(addend, last.column)
    block = mode, norm, activation, addend, Skip.NONE if skip == Skip.FORK else skip
    out = shares.trimmed(dense(caller, shares.padded(x, not first.column), linears, *block, *options), last.column)
    return (out, x) if skip == Skip.FORK else out


def dense(
    caller: object,
    x: Tensor,
    linears: tuple[LinearCall, ...],
    mode: Mode,
    norm: Norm | None = None,
    activation: int | None = None,
    addend: Tensor | None = None,
    skip: int = Skip.NONE,
    first_microbatch: bool | None = None,
    saves_input: bool = False,
    recomputes: bool = False,
    last_run: LastRun | None = None,
    bypasses: tuple[Bypass, ...] = (),
) -> Any:
    """The block's output plus `addend`; under `Skip.FORK`, also its input. `caller` is named in errors, and the options
    are as in `DenseKey`."""
    weight, parallel, compiling = linears[0].weights[0], linears[0].parallel, is_dynamo_compiling()
    dtype = compute_dtype(caller, x, weight, weight.shape[-1])
    x = x if x.dtype == dtype else x.to(dtype)
    rest = mode, norm, activation, addend, skip, first_microbatch, saves_input, recomputes, last_run, bypasses
    if parallel is not None and parallel.sequence:
        if x.dim() < 2:
            raise ValueError(f"sequence_parallel=True splits dimension 0, but the input has shape {list(x.shape)}.")
        if not parallel.column and x.shape[0] % parallel.ranks:
            return _in_even_shares(Shares.of_whole(x.shape[0], parallel.group), caller, x, linears, *rest)
    inputs: Any = (x, addend, None, None) if norm is None else (x, addend, norm.weight, norm.bias)
    keys: Any = ()
    handles: Any = ()
    gathered = False
    for linear in linears:
        scale_inv = linear.scale_inv
        if type(linear.weights[0]) not in ORDINARY:
            linear, scale_inv = _with_other_types(linear, mode)
            gathered = gathered or scale_inv is not linear.scale_inv
        weights, _, biases, handle, parallel, recast = linear
        shapes: Any = tuple([each.shape for each in weights])
        keys += (LinearKey(shapes, weights[0].dtype, scale_inv is not None, len(biases) > 0, parallel, recast),)
        inputs += (*weights, scale_inv, *biases)
        handles += (handle,)
    precision, differentiates = mode.precision, is_grad_enabled()
    key = DenseKey(
        keys,
        activation,
        None if norm is None else norm.eps,
        norm is not None and norm.zero_centered,
        skip,
        saves_input,
        recomputes and differentiates,
        dtype,
        None if precision is None else precision.name,
        mode.calibrating,
        differentiates or mode.checkpointed or mode.calibrating,
        None if first_microbatch is None else bool(first_microbatch),
        first_microbatch is not None and is_compiling(),
        tuple([each is not None and each.requires_grad for each in inputs]) if differentiates else (),
    )
    key, by_reference = constants(key) if compiling else key, transformed(*inputs)
    if last_run is not None:
        last_run.note_linear(None if by_reference else precision, x, by_reference)
    if by_reference and traced_for_onnx():
        out = dense_for_onnx(key, handles, inputs)
    elif by_reference:
        if precision is not None and not compiling:
            notice("under torch.func's transforms and forward-mode differentiation, linears do not run in FP8.")
        out = dense_reference(key, inputs)
    elif compiling:
        digest, _, _, _, differentiable, stateful = _for_compiler((key,))
        handles = handles if stateful else (None,) * len(handles)  # so that its CUDA graphs get no host tensor
        if differentiable:
            return _CompiledDense.apply(key, handles, *distinct(*inputs))
        # Not through the Function, which the compiler would inline, miscounting its variable arguments.
        out = dense_forward(digest, handles, _payloads(inputs))[0]
    else:
        config = config_of(key)
        if _torch.dispatch_modes():
            reports.count_dense_forward(config, x)
        try:
            if config.differentiable:
                results = _apply(_Call(config, handles, bypasses, gathered), *inputs)
                return (results[0], results[2]) if skip == Skip.FORK else results[0]
            out = dense_forward(config.forward, handles, _payloads(inputs) if gathered else inputs)[0]
        except UnequalCounts:  # which the pass's own comparison finds at no cost, before anything is sent
            out = None
        if out is None and parallel is not None:
            return _in_even_shares(Shares.compared(x.shape[0], parallel.group), caller, x, linears, *rest)
    return (out, x) if skip == Skip.FORK else out
