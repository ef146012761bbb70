"""RMSNorm over each of Q's and K's heads and then their rotation, from a tensor that holds Q, K and V side by side."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.norm import normalize_backward_reference, normalize_reference
from distfp8.kernels.rope import Angles, Parts, empty_parts, in_packs, rotated, shape_of, strided
from userbuffers import plan


class Settings(NamedTuple):
    token_dim: int
    heads: tuple[int, ...]
    eps: float
    zero_centered: bool

    @property
    def parts(self) -> Parts:
        return Parts(1, self.token_dim, False, self.heads)


def fits(mixed: Tensor, weights: Sequence[Tensor], angles: Angles) -> bool:
    sizes = mixed.shape[-1] in (16, 32, 64, 128, 256) and angles.table.shape[3] == mixed.shape[-1]
    return sizes and mixed.dtype in native.TYPES and weights[0].dtype == weights[1].dtype in native.TYPES


def _normalized(x: Tensor, weight: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    out, statistics = normalize_reference(x.flatten(0, -2), weight, None, settings.eps, settings.zero_centered)
    return out.view(x.shape), statistics


def reference(mixed: Tensor, weights: Sequence[Tensor], angles: Angles, settings: Settings) -> list[Tensor]:
    """Autograd can follow it."""
    normalized = [_normalized(x, weight, settings)[0] for x, weight in zip(settings.parts.cut(mixed), weights)]
    return [each.to(mixed.dtype) for each in rotated(normalized, settings.parts, [angles], False)]


def _backward_reference(
    grads: Sequence[Tensor], mixed: Tensor, weights: Sequence[Tensor], angles: Angles, settings: Settings
) -> list[Tensor]:
    turned = rotated([each.float() for each in grads[:2]], settings.parts, [angles], True)
    found, places = empty_gradients(mixed, *weights), settings.parts.cut
    for grad, x, weight, dx, dweight in zip(turned, places(mixed), weights, places(found[0]), found[1:]):
        rest = weight, _normalized(x, weight, settings)[1], settings.zero_centered, None
        own = normalize_backward_reference(grad.flatten(0, -2), x.flatten(0, -2), *rest)
        dx.copy_(own[0].view(x.shape)), dweight.copy_(own[1])
    places(found[0])[2].copy_(grads[2])
    return found


def empty_gradients(*inputs: Tensor) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in inputs]


def _readable(x: Tensor) -> Tensor:
    return x if in_packs(x) else x.new_empty(x.shape).copy_(x)


def _described(
    mixed: Tensor, parts: Sequence[Tensor], weights: Sequence[Tensor], angles: Angles, settings: Settings
) -> tuple[Any, ...]:
    norms = *map(native.address, weights), native.TYPES[weights[0].dtype], settings.eps, settings.zero_centered
    heads = strided(mixed, mixed.shape[-2]), list(map(strided, parts, settings.heads))
    return shape_of(mixed), *heads, norms, angles.for_kernels(settings.token_dim)


def forward(settings: Settings, tensors: Any) -> list[Tensor]:
    """Q and K, from a tensor that `fits`, the two weights and the `Angles`."""
    mixed, weights, angles = tensors[0], tensors[1:3], Angles(*tensors[3:])
    empty = partial(empty_parts, mixed, settings.heads[:2])
    if not (native.runs_kernels(mixed) and mixed.numel()):
        return plan.produce(empty, reference, mixed, weights, angles, settings)
    mixed, weights, parts = _readable(mixed), [each.contiguous() for each in weights], empty()
    native.kernels.norm_and_rotate(*_described(mixed, parts, weights, angles, settings), native.stream(mixed))
    return parts


def backward(settings: Settings, tensors: Any) -> list[Tensor]:
    """The gradients of the forward's first three tensors, from those of Q, K and V and all that it took."""
    grads, mixed, weights, angles = tensors[:3], tensors[3], tensors[4:6], Angles(*tensors[6:])
    empty = partial(empty_gradients, mixed, *weights)
    if not (native.runs_kernels(mixed) and mixed.numel()):
        return plan.produce(empty, _backward_reference, grads, mixed, weights, angles, settings)
    (mixed, *grads), weights, found = map(_readable, (mixed, *grads)), [each.contiguous() for each in weights], empty()
    scratch = angles.table.new_empty(native.kernels.norm_and_rotate_scratch(shape_of(mixed)))
    results = strided(found[0], mixed.shape[-2]), *map(native.address, (*found[1:], scratch))
    described = _described(mixed, grads, weights, angles, settings)
    native.kernels.norm_and_rotate_backward(*described, *results, native.stream(mixed))
    return found
