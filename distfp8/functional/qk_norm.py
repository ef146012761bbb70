"""From a projection's output to Q and K that are normalized and rotated, and V, as one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8.derivatives import gradients_of, higher_order, transformed
from distfp8.functional.inputs import distinct
from distfp8.functional.norm import Norm, check_norm
from distfp8.functional.rope import are_learned, flattened
from distfp8.kernels import qk_norm as kernels
from distfp8.kernels.library import operation
from distfp8.kernels.qk_norm import Settings
from distfp8.kernels.rope import Angles, empty_parts
from distfp8.quantization.stack import constant
from userbuffers import plan


@operation(lambda mixed, *rest: empty_parts(mixed, rest[2][:2]))
def _norm_and_rotate(
    mixed: Tensor, rest: list[Tensor | None], token_dim: int, heads: list[int], eps: float, zero_centered: bool
) -> list[Tensor]:
    return list(plan.run(kernels.forward, Settings(token_dim, tuple(heads), eps, zero_centered), (mixed, *rest)))


@operation(lambda _dq, rest, *_: kernels.empty_gradients(*rest[2:5]))
def _norm_and_rotate_backward(
    dq: Tensor, rest: list[Tensor | None], token_dim: int, heads: list[int], eps: float, zero_centered: bool
) -> list[Tensor]:
    return list(plan.run(kernels.backward, Settings(token_dim, tuple(heads), eps, zero_centered), (dq, *rest)))


def _with_values(heads: Sequence[Tensor], mixed: Tensor, count: int) -> tuple[Tensor, ...]:
    """A view of V costs nothing, since the backward needs `mixed`."""
    return *heads, mixed[..., -count:, :]


class _NormedHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mixed: Tensor, q_weight: Tensor, k_weight: Tensor, angles: list[Any], given: list[Any]
    ) -> Any:
        ctx.given = given
        ctx.save_for_backward(mixed, q_weight, k_weight, *angles)
        return _with_values(_norm_and_rotate(mixed, [q_weight, k_weight, *angles], *given), mixed, given[1][2])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if not higher_order(*grads):
            return *_norm_and_rotate_backward(grads[0], [*grads[1:], *saved], *ctx.given), None, None
        angles, settings = Angles(*saved[3:]), Settings(*ctx.given)

        def reference(mixed: Tensor, *weights: Tensor) -> Sequence[Tensor]:
            return _with_values(kernels.reference(mixed, weights, angles, settings), mixed, settings.heads[2])

        return *gradients_of(reference, saved[:3], grads), None, None


def can_fuse(mixed: Tensor, norms: Sequence[Norm], angles: Angles) -> bool:
    """`norms` are Q's and K's."""
    weights = [each.weight for each in norms]
    alike = all([each.bias is None and each[2:] == norms[0][2:] for each in norms])
    followed = are_learned([angles]) or transformed(mixed, *weights, angles.table)
    return alike and not followed and kernels.fits(mixed, weights, angles)


def normed_heads(
    mixed: Tensor, heads: Sequence[int], token_dim: int, norms: Sequence[Norm], angles: Angles
) -> Sequence[Tensor]:
    """For what it `can_fuse`. `mixed` ends in the heads of Q, K and V, and their channels."""
    for norm in norms:
        check_norm(norm, mixed)
    given = [token_dim, list(heads), constant(norms[0].eps), norms[0].zero_centered]
    return _NormedHeads.apply(mixed, *distinct(*[each.weight for each in norms]), flattened([angles]), given)
