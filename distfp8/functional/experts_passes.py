"""The passes of experts, and the two operations that run them. They are to dense_passes.py as experts are to an MLP.

Tokens are cast once, and their bytes then go to each route's row. The backward does that again, so that only the
activation's input is saved for each route.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.expert_parallel.exchange import Exchange, Local, Spread, send_at_once
from distfp8.expert_parallel.sizes import Sizes, start_counting, to_ranks
from distfp8.functional.dense_config import Tensors, Wgrad, take
from distfp8.functional.dense_passes import tokens_of
from distfp8.functional.experts_config import ExpertsConfig, Inputs, Kept
from distfp8.kernels import routes
from distfp8.kernels.grouped_gemm import gemm_by_depth, gemm_by_rows
from distfp8.kernels.grouped_quantize import amax_of_groups, sums_of_groups, take_columns
from distfp8.kernels.groups import Groups
from distfp8.kernels.library import pass_operation
from distfp8.kernels.matrix import BLOCK, QuantizedMatrix
from distfp8.kernels.quantizer import ROWWISE, Cast, Wanted
from distfp8.kernels.routed import Routed, quantize_routed, written
from distfp8.quantization.agreement import SAME_CALLS, linears, state
from distfp8.quantization.cast import CURRENT, Scale, begin, calibrate, cast, scaled, unquantized
from distfp8.quantization.slots import GRADIENT, INPUT, WEIGHT, table
from distfp8.quantization.specs import Precision, described
from distfp8.quantization.weight import Casts
from userbuffers import plan
from userbuffers.workspace import Workspace

_OVERFLOW = "The routing exceeds the experts' `capacity`. Raise it, or pass None to size each call by its counts."


def _cast_tokens(config: ExpertsConfig, precision: Precision | None, role: int, x: Tensor, scale: Scale) -> Any:
    if precision is None:
        return unquantized(x, config.key.dtype, None, ROWWISE, scale).only()
    return cast(x, precision.quantizers[role].for_gather(), None, ROWWISE, scale, config.key.group).only()


def _cast_input(config: ExpertsConfig, tensors: Any) -> Tensors:
    """A pass of its own, so that it runs while the host reads the counts. Outside FP8 it has no results."""
    tokens = _cast_tokens(config, config.precision, INPUT, tokens_of(tensors[0]), Scale(*tensors[1:]))
    return (None, None) if config.precision is None else tokens[:2]


def _activate(precision: Precision | None, routed: Routed, wanted: Wanted, scale: Scale) -> tuple[Cast, Any]:
    """Or its gradient, with those of the routing weights."""
    if precision is None:
        values, activation, dots = written(routed)
        calibrate(scale, lambda: amax_of_groups(values, routed.groups))
        sums = sums_of_groups(values, routed.groups) if wanted.sums else None
        columns = None if activation is None else QuantizedMatrix(activation.t())
        return Cast(QuantizedMatrix(values), QuantizedMatrix(values.t()), sums, None, columns), dots
    quantizer = precision.quantizers[INPUT if routed.grad is None else GRADIENT]
    quantizer = quantizer._replace(block_height=min(quantizer.block_height, 1))
    return quantize_routed(routed, quantizer, wanted, functools.partial(scaled, scale=scale))


def _exchange(config: ExpertsConfig, parts: int, route_slots: Any, slot_tokens: Any) -> Exchange:
    if config.key.group is None:
        return Local()
    transport = Workspace.from_handle(config.key.group).transport(slot_tokens.device)
    return Spread(transport, parts, route_slots, slot_tokens)


def _check_room(slots: Tensor, slot: int, counts: Tensor, rows: int) -> None:
    assert_async((slots.amax() <= slot) & (counts.sum() <= rows), _OVERFLOW)


def _forward(call: tuple[ExpertsConfig, Sizes], tensors: Tensors) -> Tensors:
    """From `Inputs`, the cast tokens, the activation's `Scale`, each weight's `Casts` and the tokens that are `Counted`
    for each rank, to the output and the first of `Kept`."""
    (config, sizes), given = call, iter(tensors)
    key, inputs, data, scale_inv = config.key, take(Inputs, given), next(given), next(given)
    scale, casts, counted = take(Scale, given), [take(Casts, given), take(Casts, given)], tuple(given)
    shape, inputs = inputs.x.shape, inputs._replace(x=tokens_of(inputs.x), addend=tokens_of(inputs.addend))
    tokens = QuantizedMatrix(inputs.x) if data is None else QuantizedMatrix(data, scale_inv, int(scale_inv.dim() == 2))  # type: ignore[union-attr]
    slots: Any = None, None
    if counted:
        keys = to_ranks(key.experts, ranks := len(counted[0]))  # type: ignore[arg-type]
        slots = routes.place(inputs.index, keys, routes.Counted(*counted), None, ranks * sizes.slot, sizes.slot)[:2]  # type: ignore[arg-type]
    exchange = _exchange(config, sizes.parts, *slots)
    choices = send_at_once(exchange, inputs.index), send_at_once(exchange, inputs.weights)
    inbox, keys = exchange.send(tokens), exchange.keys(key.experts)
    index, weights = (each.after(range(sizes.parts)).data for each in choices)
    found = routes.count(index, keys)
    placed = routes.place(index, keys, found, weights, sizes.rows)
    for each in choices:
        each.close()
    if counted and key.capacity is not None and key.capacity < torch.inf:
        plan.call(_check_room, counted[0], sizes.slot, found.counts, sizes.rows)
    fc1, fc2 = (config.layers.rowwise((weight,), each) for weight, each in zip(inputs[4:6], casts))
    bias = None if inputs.fc1_bias is None else inputs.fc1_bias.to(key.dtype)
    outbox, scales = exchange.collect(placed.route_rows, key.hidden, inputs.x, inputs.addend), []
    hidden: Any = None
    margin = exchange.sm_margin
    for part in (range(i, i + 1) for i in range(sizes.parts)):
        groups = Groups.of(found.counts, sizes.rows, part)
        rows = routes.take_rows(inbox.after(part), placed.row_tokens, groups)
        hidden = gemm_by_rows(rows, fc1, groups, key.dtype, bias, config.fast[0], hidden, margin)
        routed = Routed(hidden, key.activation, key.interleaved, placed.row_weights, groups)  # type: ignore[arg-type]
        del rows
        rows = _activate(config.precision, routed, ROWWISE, scale)[0].only()
        scales += [] if rows.scale_inv is None or rows.block_height else [rows.scale_inv]
        outbox.add(gemm_by_rows(rows, fc2, groups, key.dtype, None, config.fast[0], None, margin), part)
        del rows
    inbox.close()
    if not config.differentiable:
        return (outbox.total().view(shape),)
    largest = _largest(scales)  # under which the backward can cast all parts at once
    return outbox.total().view(shape), hidden, largest, found.counts, *placed, *slots


def _largest(scales: list[Tensor]) -> Tensor | None:
    if len(scales) < 2:
        return scales[0] if scales else None
    return plan.produce(lambda: scales[0].new_empty(()), lambda each: torch.stack(each).amax(), scales)


def _multiply_columns(config: ExpertsConfig, i: int, dy: Any, x: Any, groups: Groups, target: Any) -> Tensor:
    a, b = (x, dy) if config.key.transposed else (dy, x)
    return gemm_by_depth(a, b, groups, config.dw_dtypes[i], config.fast[2], *target)


def _backward(call: tuple[ExpertsConfig, tuple[Wgrad, ...]], tensors: Any) -> Tensors:
    """From the output's gradient, the saved `Inputs`, `Kept`, each GEMM's `Scale` and the targets of the weights'
    gradients, to the gradients of the `Inputs`. Then come four operands for each GEMM that is left for later."""
    (config, wgrads), given = call, iter(tensors)
    dy, inputs, kept = next(given), take(Inputs, given), take(Kept, given)
    scales, targets = [take(Scale, given) for _ in wgrads], [(next(given, None), next(given, None)) for _ in wgrads]
    key, precision, wanted = config.key, config.backward_precision, config.wanted
    exchange = _exchange(config, kept.counts.shape[1], kept.route_slots, kept.slot_tokens)
    everything, rows = range(exchange.parts), len(kept.hidden)
    gradients = exchange.send(_cast_tokens(config, precision, GRADIENT, tokens_of(dy), scales[1]))
    tokens = exchange.send(_saved_tokens(config, inputs, kept)) if wgrads[0] else None
    groups = Groups.of(kept.counts, rows)
    fc2 = config.layers.columnwise((inputs.fc2_weight,), kept.fc2, kept.fc2_scale_inv)
    grad: Any = None
    half = 0 if precision is None else exchange.parts // 2  # this GEMM is too short to gain from more parts
    for part in filter(None, (everything[:half], everything[half:])):
        some = groups if part == everything else Groups.of(kept.counts, rows, part)
        taken = routes.take_rows(gradients.after(part), kept.row_tokens, some)
        grad = gemm_by_rows(taken, fc2, some, key.dtype, None, config.fast[1], grad, exchange.sm_margin)
    taken, fc2 = taken if precision is None else None, None  # type: ignore[assignment]

    again = None
    if wgrads[1] and precision is not None:
        again = precision.quantizers[INPUT].again(kept.activation_scale_inv)
        again = again._replace(block_height=again.block_height and BLOCK)
    routed = Routed(kept.hidden, key.activation, key.interleaved, kept.row_weights, groups, grad)
    sides = Wanted(wanted.x or not wgrads[0], bool(wgrads[0]), wanted.fc1_bias, again)
    (dh_rows, dh_columns, sums, _, activation), dots = _activate(precision, routed, sides, scales[0])
    del routed, grad
    dweights: Any = None
    dx: Any = None
    if wanted.weights:
        dweights = exchange.collect(kept.route_rows, kept.route_rows.shape[1], dots)
        dweights.add(dots, everything)
    if wanted.x:
        fc1 = config.layers.columnwise((inputs.fc1_weight,), kept.fc1, kept.fc1_scale_inv)
        dx = exchange.collect(kept.route_rows, key.hidden, kept.hidden)
        dx.add(gemm_by_rows(dh_rows, fc1, groups, key.dtype, None, config.fast[1]), everything)  # type: ignore[arg-type]
        del fc1
    del dh_rows

    # These hide the way back. One side of each has blocks of 128 x 128, with which the GEMM is faster.
    dw: Any = [None, None]
    waiting: Any = [(), ()]

    def weight_gradient(i: int, dy: Any, x: Any) -> None:
        if wgrads[i] == Wgrad.LATER:
            waiting[i] = *dy[:2], *x[:2]
        else:
            dw[i] = _multiply_columns(config, i, dy, x, groups, targets[i])

    if wgrads[1]:
        source = (gradients.tokens, key.hidden, kept.row_tokens) if taken is None else (taken, key.hidden, None)
        weight_gradient(1, take_columns(*source, groups), activation)
        del source
    gradients.close()
    del activation, taken
    if tokens is not None:
        weight_gradient(
            0, dh_columns, take_columns(tokens.after(everything), key.hidden, kept.row_tokens, groups, BLOCK)
        )
        tokens.close()
    return (
        dx and dx.total().view(dy.shape),
        None,
        dweights and dweights.total(),
        None,
        *dw,
        sums,
        *waiting[0],
        *waiting[1],
    )


def _saved_tokens(config: ExpertsConfig, inputs: Inputs, kept: Kept) -> QuantizedMatrix:
    if kept.tokens is None or kept.tokens_scale_inv is None:
        return QuantizedMatrix(tokens_of(inputs.x))
    tokens = QuantizedMatrix(kept.tokens, kept.tokens_scale_inv, int(kept.tokens_scale_inv.dim() == 2))
    if config.backward_precision is not None:
        return tokens
    return QuantizedMatrix(tokens.dequantized(config.key.hidden, config.key.dtype))


def _weight_gradient(call: tuple[ExpertsConfig, int, int], tensors: Any) -> Tensors:
    (config, i, rows), (dy, dy_scale_inv, x, x_scale_inv, counts, *target) = call, tensors
    blocks = config.backward_precision is not None and config.backward_precision.blocks
    dy, x = QuantizedMatrix(dy, dy_scale_inv, int(blocks)), QuantizedMatrix(x, x_scale_inv, blocks * BLOCK)
    return (_multiply_columns(config, i, dy, x, Groups.of(counts, rows), target),)


def run_weight_gradient(config: ExpertsConfig, i: int, counts: Tensor, rows: int, operands: Any, target: Any) -> Tensor:
    """One that a backward left for later."""
    return plan.run(_weight_gradient, (config, i, rows), (*operands, counts, *target))[0]


def _agree(config: ExpertsConfig, handle: Any, doing: str, scale: Scale, tokens: int) -> int:
    """Collective. Returns the most tokens that any rank has."""
    key, precision = config.key, config.precision
    recipe = described(None) if precision is None else precision.description
    facts = [f"{doing} {recipe}", f"{key.experts} experts of {key.hidden} x {key.inner} in {key.dtype}"]
    facts += [f"capacity={key.capacity}"] + ["no stored scale"] * (config.delayed and scale.stored is None)
    workspace = Workspace.from_handle(key.group)  # type: ignore[arg-type]
    if handle is None:
        return state(workspace, ", ".join(facts), SAME_CALLS, tokens)
    return linears(workspace).agree(handle.tolist(), ", ".join(facts), number=tokens)


def _run_forward(config: ExpertsConfig, handles: Any, tensors: Any) -> Tensors:
    key, inputs, scales = config.key, Inputs(*tensors), [CURRENT, CURRENT]
    slots: Any = [None if handle is None else table.slots[handle.tolist()].linear for handle in handles]
    if config.delayed and handles[0] is not None:
        groups = None if config.precision is None else key.group, None
        scales = [begin(each, INPUT, inputs.x.device, key.trains, group) for each, group in zip(slots, groups)]
    counted: Any = ()
    if key.group is not None:
        doing = f"a forward of {inputs.index.shape[1]} {inputs.index.dtype} routes a token"
        most = _agree(config, handles[0], doing, scales[0], len(inputs.index))
        counted, finish = start_counting(
            inputs.index, key.experts, Workspace.from_handle(key.group), key.capacity, most
        )
    tokens = (
        plan.run(_cast_input, config, (inputs.x, *scales[0])) if config.precision or config.delayed else (None, None)
    )
    caches = key.first_microbatch is not None and handles[0] is not None
    needed = (key.trains,) * 2 if caches else (config.wanted.x, config.differentiable)
    casts = [
        config.layers.casts((weight,), backward, each[WEIGHT] if caches else None, bool(key.first_microbatch))
        for weight, backward, each in zip(inputs[4:6], needed, slots)
    ]
    sizes = Sizes(0, torch.sym_max(inputs.index.numel(), 1), 1) if key.group is None else finish()
    sizes = sizes._replace(parts=1) if config.precision is None else sizes  # PyTorch's GEMM takes whole groups
    results = plan.run(_forward, (config, sizes), (*tensors, *tokens, *scales[1], *casts[0], *casts[1], *counted))
    if not config.differentiable:
        return results
    fc1, fc2 = (config.layers.kept(each) for each in casts)
    # A compiled graph may reuse the memory of an operation's results.
    fc1, fc2 = ((None, None),) * 2 if key.first_microbatch is not None and key.recast else (fc1, fc2)
    nothing = None, None
    return *results, *(tokens if config.keeps_tokens else nothing), *(fc1 if config.wanted.x else nothing), *fc2


def _shapes_of_forward(config: ExpertsConfig, tensors: Tensors) -> Tensors:
    with plan.shapes_only():
        return _run_forward(config, (None, None), tensors)


@pass_operation(_shapes_of_forward, results=1 + len(Kept._fields))
def experts_forward(config: ExpertsConfig, handles: Tensors, tensors: Tensors) -> Tensors:
    """From `Inputs` to the output and `Kept`."""
    return _run_forward(config, handles, tensors)


def _shapes_of_backward(config: ExpertsConfig, tensors: Any) -> Tensors:
    dy, kept, key = tensors[0], Kept(*tensors[1 + len(Inputs._fields) :]), config.key
    dw = [
        dy.new_empty(key.experts, *(shape[::-1] if key.transposed else shape), dtype=dtype)
        for shape, dtype in zip(config.widths, config.dw_dtypes)
    ]
    dweights, dbias = map(kept.row_weights.new_empty, (kept.route_rows.shape, (key.experts, config.widths[0][0])))
    found = Inputs(dy.new_empty(dy.shape), None, dweights, None, dw[0], dw[1], dbias)
    return tuple([each if wanted else None for each, wanted in zip(found, config.wanted)])


@pass_operation(_shapes_of_backward, results=len(Inputs._fields), shows_views=False)
def experts_backward(
    config: ExpertsConfig, handles: Any, tensors: Any, wgrads: tuple[Wgrad, ...] = (), targets: Tensors = ()
) -> Tensors:
    """From the output's gradient, the saved `Inputs` and `Kept`, to the gradients of the `Inputs` but the addend's."""
    key, scales, wgrads = config.key, [CURRENT, CURRENT], wgrads or config.wgrads
    if config.delayed and (config.precision is None or config.backward_precision is not None):
        for i, group in enumerate((None, None if config.precision is None else key.group)):
            scales[i] = begin(table.slots[handles[i].tolist()].linear, GRADIENT, tensors[0].device, True, group)
    if key.group is not None:
        needs = zip(("input", "routing weights", "fc1_weight"), (config.wanted.x, config.wanted.weights, wgrads[0]))
        _agree(config, handles[0], f"a backward to {[name for name, wanted in needs if wanted]}", scales[1], 0)
    return plan.run(_backward, (config, wgrads), (*tensors, *scales[0], *scales[1], *targets))
