"""Collectives with derivatives of any order. `group` is a workspace's handle.

A tensor that all ranks hold alike has its whole gradient on each of them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import userbuffers
from distfp8.derivatives import higher_order, linear_map, transformed
from distfp8.quantization.stack import constant
from distfp8.tensor_parallel.operations import all_gather, reduce_scatter, sum_gradient
from distfp8.tensor_parallel.uneven import Shares
from userbuffers.workspace import Workspace


def _gather(group: int, shard: Tensor) -> Tensor:
    return all_gather(shard.contiguous(), group)


def _scatter(group: int, summand: Tensor) -> Tensor:
    return reduce_scatter(summand.contiguous(), group)


def _sum(group: int, summand: Tensor) -> Tensor:
    return userbuffers.all_reduce(summand.contiguous(), Workspace.from_handle(group).group)


@torch.compiler.assume_constant_result
def _rank_and_size(group: int) -> tuple[int, int]:
    workspace = Workspace.from_handle(group)
    return workspace.rank, workspace.size


def _own(group: int, whole: Tensor) -> Tensor:
    rank, size = _rank_and_size(int(constant(group)))
    return whole.chunk(size)[rank].clone(memory_format=torch.contiguous_format)


def joined(shard: Tensor, group: int) -> Tensor:
    """All the ranks' rows, for all to use alike."""
    return linear_map(shard, partial(_gather, group), partial(_own, group))


class _Parted(torch.autograd.Function):
    """`parted`, in a form that the compiler can trace."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: int) -> Tensor:
        ctx.group = group
        return _own(group, whole)

    @staticmethod
    def backward(ctx: Any, shard: Tensor) -> tuple[Tensor, None]:
        return _gather(ctx.group, shard), None


def parted(whole: Tensor, group: int) -> Tensor:
    """This rank's equal share of the rows that all hold alike."""
    if torch.compiler.is_dynamo_compiling():
        return _Parted.apply(whole, group)
    return linear_map(whole, partial(_own, group), partial(_gather, group))


def joined_without_lane(shard: Tensor, group: int, alike: bool) -> Tensor:
    """`joined` if all use it `alike`, and else `gathered`."""
    workspace = Workspace.from_handle(group)

    def own_sum(whole: Tensor) -> Tensor:
        workspace.sum_(whole := whole.clone(memory_format=torch.contiguous_format))
        return _own(group, whole)

    return linear_map(shard, workspace.gathered, partial(_own, group) if alike else own_sum)


def gathered(shard: Tensor, group: int) -> Tensor:
    """All the ranks' tokens, for each to use in its own way."""
    return linear_map(shard, partial(_gather, group), partial(_scatter, group))


def scattered(summand: Tensor, group: int) -> Tensor:
    """This rank's tokens of the sum."""
    return linear_map(summand, partial(_scatter, group), partial(_gather, group))


def shared(x: Tensor, group: int) -> Tensor:
    """What all ranks hold alike, for each to use in its own way."""
    return linear_map(x, Tensor.clone, partial(_sum, group))


def summed(summand: Tensor, group: int) -> Tensor:
    return linear_map(summand, partial(_sum, group), Tensor.clone)


class _GatherTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: int) -> Tensor:
        ctx.group = group
        return all_gather(shard, group)

    @staticmethod
    def backward(ctx: Any, partial: Tensor) -> tuple[Tensor, None]:
        return (scattered if higher_order(partial) else reduce_scatter)(partial, ctx.group), None


def gather_tokens(shard: Tensor, group: int) -> Tensor:
    gather = gathered if transformed(shard) else _GatherTokens.apply
    shares = None if torch.compiler.is_dynamo_compiling() else Shares.compared(shard.shape[0], group)
    if shares is None or shares.sizes[0] == shares.sizes[-1]:
        return gather(shard, group)
    return shares.trimmed(gather(shares.padded(shard, False), group), True)


class SumGradient(torch.autograd.Function):
    """`shared`, in a form that the compiler can trace."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, group: int) -> Tensor:
        ctx.group = group
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, partial: Tensor) -> tuple[Tensor, None]:
        if higher_order(partial):
            return summed(partial, ctx.group), None
        return sum_gradient(partial, ctx.group), None
