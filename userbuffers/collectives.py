"""Collectives along dimension 0. Sums are taken in FP32 and rounded once, so error does not grow with the group.

The `start_` functions trust their caller to have checked that the ranks agree.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from userbuffers.transports import Pending
from userbuffers.workspace import Workspace


def sum_partials(partials: Tensor) -> Tensor:
    """Add one slot per source rank. The order is fixed by the slots, never by arrival."""
    wide = torch.promote_types(partials.dtype, torch.float32) if partials.is_floating_point() else partials.dtype
    return partials.sum(0, dtype=wide).to(partials.dtype)


def start_all_gather(shard: Tensor, workspace: Workspace) -> Pending[Tensor]:
    full = shard.new_empty(workspace.size * len(shard), *shard.shape[1:])
    arriving = workspace.transport.all_gather(full, shard.contiguous())

    def finish() -> Tensor:
        arriving.wait()
        return full

    return Pending(finish)


def start_reduce_scatter(partial: Tensor, workspace: Workspace) -> Pending[Tensor]:
    chunks = partial.contiguous().view(workspace.size, len(partial) // workspace.size, *partial.shape[1:])
    slots = torch.empty_like(chunks)
    peers = [peer for peer in range(workspace.size) if peer != workspace.rank]
    arriving = workspace.transport.exchange([(p, chunks[p]) for p in peers], [(p, slots[p]) for p in peers])
    slots[workspace.rank] = chunks[workspace.rank]

    def finish() -> Tensor:
        arriving.wait()
        return sum_partials(slots)

    return Pending(finish)


def start_all_reduce(partial: Tensor, workspace: Workspace) -> Pending[Tensor]:
    """Each element is summed by one rank and then shared, so all ranks hold the same bits."""
    flat, shape = partial.reshape(-1), partial.shape
    if padding := -len(flat) % workspace.size:
        flat = torch.cat([flat, flat.new_zeros(padding)])
    mine = start_reduce_scatter(flat, workspace)
    return Pending(lambda: start_all_gather(mine.wait(), workspace).wait()[: shape.numel()].view(shape))


def _agreed(operation: str, tensor: Tensor, group: dist.ProcessGroup | None) -> Workspace:
    workspace = Workspace.of(dist.distributed_c10d._get_default_group() if group is None else group)
    workspace.agree(f"{operation} of {tensor.dtype} {list(tensor.shape)}")
    return workspace


def all_gather(shard: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's shard, joined along dimension 0 in rank order."""
    return start_all_gather(torch.atleast_1d(shard.detach()), _agreed("all_gather", shard, group)).wait()


def reduce_scatter(partial: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """This rank's part, along dimension 0, of the sum over the ranks."""
    workspace = _agreed("reduce_scatter", partial, group)
    if partial.dim() == 0 or len(partial) % workspace.size:
        raise ValueError(f"Dimension 0 of shape {list(partial.shape)} does not divide among {workspace.size} ranks.")
    return start_reduce_scatter(partial.detach(), workspace).wait()


def all_reduce(partial: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """The sum over the ranks, with the same bits on each."""
    return start_all_reduce(partial.detach(), _agreed("all_reduce", partial, group)).wait()
