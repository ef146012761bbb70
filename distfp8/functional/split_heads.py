"""The split into Q, K and V and their rotation, as one pass in each direction that saves only the angles."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8.derivatives import higher_order, refuse_transforms, transformed
from distfp8.kernels.rope import Angles, Parts, join_heads, join_reference, split_heads, split_reference


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mixed: Tensor, parts: list[int], angles: list[Tensor | None], as_views: bool
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*angles)
        ctx.parts = parts
        return tuple(Parts.of(parts).cut(mixed) if as_views else split_heads(mixed, parts, angles))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        parts, angles = ctx.parts, list(ctx.saved_tensors)
        if higher_order(*grads):
            return join_reference(list(grads), Parts.of(parts), Angles.of(angles)), None, None, None
        return join_heads(grads[0], list(grads[1:]), parts, angles), None, None, None


def flattened(angles: list[Angles]) -> list[Tensor | None]:
    """End to end, and fit to be saved: autograd refuses a table from inference mode, as a cached one may be."""
    saved = torch.is_grad_enabled() and not torch.compiler.is_compiling()
    fit = [(table.clone() if saved and table.is_inference() else table, positions) for table, positions in angles]
    return [tensor for each in fit for tensor in each]


def are_learned(angles: list[Angles]) -> bool:
    return torch.is_grad_enabled() and any([each.table.requires_grad for each in angles])


def split(mixed: Tensor, parts: Parts, angles: list[Angles]) -> Sequence[Tensor]:
    """Dense tensors, or views if nothing turns and none of them needs a copy."""
    if are_learned(angles) or transformed(mixed, *[each.table for each in angles]):
        return split_reference(mixed, parts, angles)  # which alone has a gradient for the angles, and a forward mode
    return _Split.apply(mixed, parts.flat(), flattened(angles), not angles and parts.are_views())


def split_unturned(mixed: Tensor, parts: Parts, angles: list[Tensor | None]) -> Sequence[Tensor]:
    """Views, for a reader that turns them itself and hands back the gradients of the turned tensors."""
    refuse_transforms("attention", mixed, *angles)
    return _Split.apply(mixed, parts.flat(), angles, True)
