"""The plain collectives, as operations. `group` is a workspace's handle."""

from torch import Tensor

import userbuffers
from distfp8.kernels.library import operation
from userbuffers.workspace import Workspace


def _size(group: int) -> int:
    return Workspace.from_handle(group).size


@operation(lambda shard, group: shard.new_empty(_size(group) * shard.shape[0], *shard.shape[1:]))
def all_gather(shard: Tensor, group: int) -> Tensor:
    return userbuffers.all_gather(shard, Workspace.from_handle(group).group)


@operation(lambda partial, group: partial.new_empty(partial.shape[0] // _size(group), *partial.shape[1:]))
def reduce_scatter(partial: Tensor, group: int) -> Tensor:
    return userbuffers.reduce_scatter(partial, Workspace.from_handle(group).group)
