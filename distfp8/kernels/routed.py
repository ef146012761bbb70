"""The activation of experts' rows times each row's routing weight, its gradients, and their casts.

The weight comes before the second GEMM, so the backward needs none of that GEMM's results. The usual activations are
prologues of the cast. The others are written first, as all are outside FP8.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.activation import activate_backward_reference, activate_reference, clamp_of, in_kernels, is_gated
from distfp8.kernels.grouped_quantize import (
    Launch,
    amax_of_groups,
    empty_cast,
    measure,
    quantize_groups,
    quantize_groups_reference,
    run,
)
from distfp8.kernels.groups import Groups
from distfp8.kernels.matrix import ALIGNMENT, BLOCK, blocks_in
from distfp8.kernels.quantize import amax_reference
from distfp8.kernels.quantizer import COLUMNWISE, Cast, Quantizer, Wanted
from userbuffers import plan

Scaling = Callable[[Quantizer, Callable[[], Tensor]], Quantizer]  # gives a cast its scale, if need be from its amax


class Routed(NamedTuple):
    x: Tensor
    activation: int
    interleaved: bool  # each gate lies just before what it multiplies
    weights: Tensor  # one for each row, in FP32 at least
    groups: Groups
    grad: Tensor | None = None  # of the result, and of x's dtype. With it, the values are x's gradient

    @property
    def width(self) -> int:
        return self.x.shape[1] // (1 + is_gated(self.activation))


class Written(NamedTuple):
    values: Tensor
    activation: Tensor | None = None  # beside a gradient
    dots: Tensor | None = None  # the weights' gradients


def routed_reference(routed: Routed) -> Written:
    """Not rounded to x's dtype, and zeros outside the groups."""
    x, index, interleaved, weights, groups, grad = routed
    x, weights = groups.zeroed_outside(x), groups.zeroed_outside(weights)[:, None]
    x = torch.cat([x[:, ::2], x[:, 1::2]], 1) if interleaved else x
    activation = activate_reference(x, index)
    if grad is None:
        return Written(activation * weights)
    values = activate_backward_reference(grad := groups.zeroed_outside(grad), x, index) * weights
    values = torch.stack(values.chunk(2, 1), 2).flatten(1) if interleaved else values
    return Written(values, activation * weights, (activation * grad).sum(1))


def _written_reference(routed: Routed) -> Written:
    values, activation, dots = routed_reference(routed)
    return Written(values.to(routed.x.dtype), None if activation is None else activation.to(routed.x.dtype), dots)


def written(routed: Routed) -> Written:
    x, index, interleaved, weights, groups, grad = routed

    def empty() -> Written:
        activation = x.new_empty(x.shape[0], routed.width)
        return (
            Written(activation)
            if grad is None
            else Written(x.new_empty(x.shape), activation, weights.new_empty(x.shape[0]))
        )

    if not native.runs_kernels(x):
        return plan.produce(empty, _written_reference, routed)
    out, gating = empty(), (index, interleaved, *clamp_of(index))
    to = map(native.address, (out.values, None, None) if grad is None else (out.activation, out.values, out.dots))
    native.kernels.activate_routed(x, grad, gating, weights.data_ptr(), groups.for_kernels(), *to, native.stream(x))
    return out


def _is_prologue(routed: Routed, quantizer: Quantizer) -> bool:
    """Whether a tile of the input makes whole tiles of the results."""
    halves = routed.grad is not None and is_gated(routed.activation)
    whole = not halves or routed.width % (BLOCK if quantizer.block_height else ALIGNMENT) == 0
    return in_kernels(routed.activation) and not routed.interleaved and whole


def _launch(routed: Routed, dots: Tensor | None) -> Launch:
    (x, index, _, weights, groups, grad), kernels = routed, native.kernels
    address, table, stream = weights.data_ptr(), groups.for_kernels(), native.stream(x)
    if grad is None:
        return lambda job, _: kernels.quantize_routed(x, index, address, table, job, stream)
    partial = None if dots is None else dots.new_empty(blocks_in(routed.width), len(dots))
    return lambda job, again: kernels.quantize_routed_backward(
        x, grad, index, address, native.address(partial), native.address(dots), table, again, job, stream
    )


def routed_amax_reference(routed: Routed) -> Tensor:
    """A weight that is not finite spoils its own row, and not the scale of all the others."""
    return amax_reference(routed_reference(routed._replace(weights=routed.weights.nan_to_num(0, 0, 0))).values)


def quantize_routed_reference(routed: Routed, quantizer: Quantizer, wanted: Wanted) -> tuple[Cast, Tensor | None]:
    values, activation, dots = routed_reference(routed)
    if quantizer.measures():
        quantizer = quantizer._replace(amax=routed_amax_reference(routed))
    cast = quantize_groups_reference(values, routed.groups, quantizer, wanted)
    if activation is None or wanted.activation is None:
        return cast, dots
    again = quantize_groups_reference(activation, routed.groups, wanted.activation, COLUMNWISE)
    return cast._replace(activation=again.columnwise), dots


def quantize_routed(routed: Routed, quantizer: Quantizer, wanted: Wanted, scaling: Scaling) -> tuple[Cast, Any]:
    """As `quantize_groups`. A gradient's comes with the weights' gradients."""
    x, groups, backward = routed.x, routed.groups, routed.grad is not None
    if not _is_prologue(routed, quantizer):
        values, activation, dots = written(routed)
        quantizer = scaling(quantizer, lambda: amax_of_groups(values, groups))
        cast = quantize_groups(values, groups, quantizer, wanted._replace(activation=None))
        if activation is None or wanted.activation is None:
            return cast, dots
        return cast._replace(activation=quantize_groups(activation, groups, wanted.activation, COLUMNWISE).only()), dots

    def largest() -> Tensor:
        if native.runs_kernels(x):
            return measure(_launch(routed, None), x)
        return plan.produce(lambda: x.new_empty((), dtype=torch.float32), routed_amax_reference, routed)

    def empty() -> tuple[Cast, Tensor | None]:
        cast = empty_cast(x, x.shape[1] if backward else routed.width, groups, quantizer, wanted, routed.width)
        return cast, routed.weights.new_empty(x.shape[0]) if backward else None

    quantizer = scaling(quantizer, largest)
    if not native.runs_kernels(x):
        return plan.produce(empty, quantize_routed_reference, routed, quantizer, wanted)
    cast, dots = empty()
    return run(_launch(routed, dots), cast, groups, quantizer, wanted), dots
