"""The passes of experts.

Tokens are cast once, and their bytes then go to each route's row. The backward does that again, so that only the
activation's input is saved for each route.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.expert_parallel.exchange import Exchange, Local, Spread, send_at_once
from distfp8.expert_parallel.sizes import Sizes, to_ranks
from distfp8.functional.dense_config import Tensors, Wgrad, take
from distfp8.functional.dense_passes import tokens_of
from distfp8.functional.experts_config import ExpertsConfig, Inputs, Kept
from distfp8.kernels import routes
from distfp8.kernels.grouped_gemm import gemm_by_depth, gemm_by_rows
from distfp8.kernels.grouped_quantize import amax_of_groups, sums_of_groups, take_columns
from distfp8.kernels.groups import Groups
from distfp8.kernels.matrix import BLOCK, QuantizedMatrix
from distfp8.kernels.quantizer import ROWWISE, Cast, Quantizer, Wanted
from distfp8.kernels.routed import Routed, quantize_routed, written
from distfp8.quantization.cast import Scale, calibrate, cast, scaled, unquantized
from distfp8.quantization.slots import GRADIENT, INPUT
from distfp8.quantization.specs import Precision
from distfp8.quantization.weight import Casts
from userbuffers import plan
from userbuffers.workspace import Workspace

_OVERFLOW = "The routing exceeds the experts' `capacity`. Raise it, or pass None to size each call by its counts."


def _cast_tokens(config: ExpertsConfig, precision: Precision | None, role: int, x: Tensor, scale: Scale) -> Any:
    if precision is None:
        return unquantized(x, config.key.dtype, None, ROWWISE, scale).only()
    return cast(x, precision.quantizers[role].for_gather(), None, ROWWISE, scale, config.key.group).only()


def cast_input(config: ExpertsConfig, tensors: Any) -> Tensors:
    """A pass of its own, so that it runs while the host reads the counts. Outside FP8 it has no results."""
    tokens = _cast_tokens(config, config.precision, INPUT, tokens_of(tensors[0]), Scale(*tensors[1:]))
    return (None, None) if config.precision is None else tokens[:2]


class _Activations:
    """Casts them, or their gradients. Each part has its own scale, and the backward needs one that fits them all."""

    def __init__(self, precision: Precision | None, scale: Scale, parts: int = 1) -> None:
        self._precision, self._scale, self._parts = precision, scale, parts
        self._amaxes: list[Tensor] = []
        self._scales: list[Tensor] = []

    def _scaled(self, quantizer: Quantizer, measure: Callable[[], Tensor]) -> Quantizer:
        def noted() -> Tensor:
            self._amaxes.append(measure())
            return self._amaxes[-1]

        quantizer = scaled(quantizer, noted, self._scale)
        return quantizer._replace(amax=noted()) if self._parts > 1 and quantizer.measures() else quantizer

    def cast(self, routed: Routed, wanted: Wanted = ROWWISE) -> tuple[Cast, Any]:
        """A gradient's comes with those of the routing weights."""
        if self._precision is None:
            values, activation, dots = written(routed)
            calibrate(self._scale, lambda: amax_of_groups(values, routed.groups))
            sums = sums_of_groups(values, routed.groups) if wanted.sums else None
            columns = None if activation is None else QuantizedMatrix(activation.t())
            return Cast(QuantizedMatrix(values), QuantizedMatrix(values.t()), sums, None, columns), dots
        quantizer = self._precision.quantizers[INPUT if routed.grad is None else GRADIENT]
        quantizer = quantizer._replace(block_height=int(self._precision.blocks))
        made, dots = quantize_routed(routed, quantizer, wanted, self._scaled)
        if not self._precision.blocks:
            self._scales.append(made.only().scale_inv)  # type: ignore[arg-type]
        return made, dots

    def scale_inv(self) -> Tensor | None:
        """That of the part with the largest amax. A part of zeros has a scale of 1, which may be the smallest."""
        if len(self._amaxes) < 2:
            return self._scales[0] if self._scales else None
        return plan.produce(lambda: self._scales[0].new_empty(()), _at_largest, self._scales, self._amaxes)


def _at_largest(values: list[Tensor], keys: list[Tensor]) -> Tensor:
    return torch.stack(values).gather(0, torch.stack(keys).argmax(0, keepdim=True)).squeeze(0)


def _exchange(config: ExpertsConfig, parts: int, route_slots: Any, slot_tokens: Any) -> Exchange:
    if config.key.group is None:
        return Local()
    transport = Workspace.from_handle(config.key.group).transport(slot_tokens.device)
    return Spread(transport, parts, route_slots, slot_tokens)


def _check_room(slots: Tensor, slot: int, counts: Tensor, rows: int) -> None:
    assert_async((slots.amax() <= slot) & (counts.sum() <= rows), _OVERFLOW)


def forward(call: tuple[ExpertsConfig, Sizes], tensors: Tensors) -> Tensors:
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
    outbox = exchange.collect(placed.route_rows, key.hidden, inputs.x, inputs.addend)
    activations = _Activations(config.precision, scale, sizes.parts)
    hidden: Any = None
    margin = exchange.sm_margin
    for part in (range(i, i + 1) for i in range(sizes.parts)):
        groups = Groups.of(found.counts, sizes.rows, part)
        rows = routes.take_rows(inbox.after(part), placed.row_tokens, groups)
        hidden = gemm_by_rows(rows, fc1, groups, key.dtype, bias, config.fast[0], hidden, margin)
        routed = Routed(hidden, key.activation, key.interleaved, placed.row_weights, groups)  # type: ignore[arg-type]
        del rows
        rows = activations.cast(routed)[0].only()
        outbox.add(gemm_by_rows(rows, fc2, groups, key.dtype, None, config.fast[0], None, margin), part)
        del rows
    inbox.close()
    if not config.differentiable:
        return (outbox.total().view(shape),)
    activation_scale_inv = activations.scale_inv()
    return outbox.total().view(shape), hidden, activation_scale_inv, found.counts, *placed, *slots


def _multiply_columns(config: ExpertsConfig, i: int, dy: Any, x: Any, groups: Groups, target: Any) -> Tensor:
    a, b = (x, dy) if config.key.transposed else (dy, x)
    return gemm_by_depth(a, b, groups, config.dw_dtypes[i], config.fast[2], *target)


def backward(call: tuple[ExpertsConfig, tuple[Wgrad, ...]], tensors: Any) -> Tensors:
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
    (dh_rows, dh_columns, sums, _, activation), dots = _Activations(precision, scales[0]).cast(routed, sides)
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
        arrived = tokens.after(everything)
        weight_gradient(0, dh_columns, take_columns(arrived, key.hidden, kept.row_tokens, groups, BLOCK))
        tokens.close()
    dx, dweights = dx and dx.total().view(dy.shape), dweights and dweights.total()
    return dx, None, dweights, None, *dw, sums, *waiting[0], *waiting[1]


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
