"""The plain collectives, as operations. `group` is a workspace's handle."""

from torch import Tensor

import userbuffers
from distfp8.kernels.library import operation
from userbuffers import plan
from userbuffers.collectives import start_all_reduce
from userbuffers.workspace import Workspace


def _size(group: int) -> int:
    return Workspace.from_handle(group).size


@operation(lambda shard, group: shard.new_empty(_size(group) * shard.shape[0], *shard.shape[1:]))
def all_gather(shard: Tensor, group: int) -> Tensor:
    return userbuffers.all_gather(shard, Workspace.from_handle(group).group)


@operation(lambda partial, group: partial.new_empty(partial.shape[0] // _size(group), *partial.shape[1:]))
def reduce_scatter(partial: Tensor, group: int) -> Tensor:
    return userbuffers.reduce_scatter(partial, Workspace.from_handle(group).group)


def _sum(group: int, tensors: tuple[Tensor]) -> tuple[Tensor]:
    return (start_all_reduce(tensors[0], Workspace.from_handle(group).transport(tensors[0].device)).wait(),)


@operation(lambda partial, group: partial.new_empty(partial.shape))
def sum_gradient(partial: Tensor, group: int) -> Tensor:
    """A parameter's. That has the same shape at every step, so it is worth a plan."""
    workspace = Workspace.from_handle(group)
    workspace.agree(f"the sum of a gradient of {partial.dtype} {list(partial.shape)}")
    (total,) = plan.run(_sum, group, (partial.contiguous(),))
    workspace.raise_if_faulted()
    return total
