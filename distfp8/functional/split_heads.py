"""The split into Q, K and V and their rotation, as one pass in each direction that saves only the angles.

Attention does this as its own prologue. These serve where something else must see the heads first.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8.derivatives import higher_order, transformed
from distfp8.kernels import rope
from distfp8.kernels.library import operation
from distfp8.kernels.rope import Angles, Parts
from userbuffers import plan

Split = Callable[[Tensor, Parts, list[Angles]], Sequence[Tensor]]


def _split_pass(parts: Parts, tensors: tuple[Any, ...]) -> list[Tensor]:
    mixed, *angles = tensors
    return rope.split_heads(mixed, parts, Angles.of(angles))


def _join_pass(parts: Parts, tensors: tuple[Any, ...]) -> list[Tensor]:
    count = len(parts.heads)
    return [rope.join_heads(list(tensors[:count]), parts, Angles.of(tensors[count:]))]


@operation(lambda mixed, *rest: rope.empty_parts(mixed, rest[-1]))
def split_heads(
    mixed: Tensor, angles: list[Tensor | None], groups: int, token_dim: int, interleaved: bool, heads: list[int]
) -> list[Tensor]:
    """The last four arguments are a `Parts`."""
    return list(plan.run(_split_pass, Parts(groups, token_dim, interleaved, tuple(heads)), (mixed, *angles)))


@operation(lambda first, *rest: rope.empty_mixed(first, rest[-1]))
def join_heads(
    first: Tensor, rest: list[Tensor | None], groups: int, token_dim: int, interleaved: bool, heads: list[int]
) -> Tensor:
    """`rest` is the other parts, and then the angles."""
    return plan.run(_join_pass, Parts(groups, token_dim, interleaved, tuple(heads)), (first, *rest))[0]


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixed: Tensor, angles: list[Tensor | None], parts: list[Any]) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*angles)
        ctx.parts, described = parts, Parts(*parts)
        return tuple(
            split_heads(mixed, angles, *parts) if angles or not described.are_views() else described.cut(mixed)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        if higher_order(*grads):
            return rope.join_reference(list(grads), Parts(*ctx.parts), Angles.of(ctx.saved_tensors)), None, None
        return join_heads(grads[0], [*grads[1:], *ctx.saved_tensors], *ctx.parts), None, None


def flattened(angles: list[Angles]) -> list[Tensor | None]:
    """End to end, and fit to be saved: autograd refuses a table from inference mode, as a cached one may be."""
    saved = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    fit = [(table.clone() if saved and table.is_inference() else table, positions) for table, positions in angles]
    return [tensor for each in fit for tensor in each]


def are_learned(angles: list[Angles]) -> bool:
    return torch.is_grad_enabled() and any([each.table.requires_grad for each in angles])


def split(mixed: Tensor, parts: Parts, angles: list[Angles]) -> Sequence[Tensor]:
    """Dense tensors, or views if nothing rotates and none of them needs a copy."""
    if are_learned(angles) or transformed(mixed, *[each.table for each in angles]):
        return rope.split_reference(mixed, parts, angles)  # which alone has a gradient for angles, and a forward mode
    return _Split.apply(mixed, flattened(angles), [parts.groups, parts.token_dim, parts.interleaved, list(parts.heads)])


def separated(q: Tensor, k: Any, v: Any, parts: Parts, angles: list[Angles], split: Split = split) -> Sequence[Tensor]:
    """Q, K and V, with the first two rotated. Without `k` and `v`, the last dimension of `q` holds all their heads."""
    if k is None:
        return split(q.unflatten(-1, (sum(parts.heads), -1)), parts, angles)
    if not angles:
        return q, k, v
    return split(q, parts.alone(q), angles[:1])[0], split(k, parts.alone(k), angles[-1:])[0], v
