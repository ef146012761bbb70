"""The dropout between the blocks of a layer, with their residual connection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfp8.derivatives import higher_order, transformed
from distfp8.export import refuse_export
from distfp8.functional.inputs import distinct
from distfp8.kernels.dropout import dropout, dropout_reference
from distfp8.tensor_parallel.operations import all_gather


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: Tensor, stream: int, probability: float, residual: Tensor | None) -> Tensor:
        ctx.save_for_backward(seed)
        ctx.stream, ctx.probability, ctx.adds = stream, probability, residual is not None
        return dropout(x, seed, stream, probability, residual)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None, None, Tensor | None]:
        run = dropout_reference if higher_order(dy) else dropout
        dx = run(dy, ctx.saved_tensors[0], ctx.stream, ctx.probability)
        return dx, None, None, None, dy if ctx.adds else None


def drop(x: Tensor, probability: float, stream: int, replicas: int | None, residual: Tensor | None = None) -> Tensor:
    """residual + dropout(x), in one pass if the two are alike.

    Ranks with different streams get different masks. The ranks of the group `replicas` hold the same x and pass
    the same stream, and get the same mask however they were seeded.

    The seed comes from the device's generator, which checkpointing restores and CUDA graphs advance.
    """
    refuse_export("dropout", "Call eval() first")
    seed = torch.randint(2**62, (1,), device=x.device)
    if replicas is not None:
        seed = all_gather(seed, replicas)[:1]
    if transformed(x, residual):
        dropped = dropout_reference(x, seed, stream, probability)
        return dropped if residual is None else residual + dropped
    if residual is None or (residual.shape, residual.dtype, residual.device) == (x.shape, x.dtype, x.device):
        return _Dropout.apply(x, seed, stream, probability, distinct(x, residual)[1])
    return residual + _Dropout.apply(x, seed, stream, probability, None)


def drop_path(
    x: Tensor, probability: float, stream: int, replicas: int | None, residual: Tensor, sharers: Sequence[int]
) -> Tensor:
    """residual + x, less whole entries of x's dimension 0. The ranks of the groups `sharers` hold other parts of the
    same entries, and drop the same ones. The other arguments are `drop`'s."""
    kept = x.new_ones(x.shape[0], 1, dtype=torch.float32)
    kept = kept.zero_() if probability == 1 else drop(kept, probability, stream, replicas)
    for group in sharers:
        kept = all_gather(kept, group)[: x.shape[0]]
    total = torch.addcmul(residual, x, kept.view(x.shape[0], *[1] * (x.dim() - 1)))
    return total.to(torch.promote_types(residual.dtype, x.dtype))
