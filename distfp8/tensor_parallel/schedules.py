"""A GEMM joined to its collective, whole or cut into one chunk per rank so that transfers hide behind the math."""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.ops.gemm import gemm_into
from distfp8.ops.quantize import Plane
from userbuffers.collectives import start_all_gather, start_all_reduce, start_reduce_scatter, sum_partials
from userbuffers.transports import Pending
from userbuffers.workspace import Workspace

_PAYING_ROWS = 1024  # smaller chunks fill too few SMs, and lose more GEMM time than they hide


class Product(NamedTuple):
    """The part of a @ b.T + bias that stays on this rank."""

    b: Plane
    bias: Tensor | None
    dtype: torch.dtype
    fast: bool

    def empty(self, *rows: int) -> Tensor:
        return self.b.data.new_empty((*rows, len(self.b.data)), dtype=self.dtype)

    def of(self, a: Plane, out: Tensor | None = None) -> Tensor:
        return gemm_into(self.empty(len(a.data)) if out is None else out, a, self.b, self.bias, self.fast)


def uses_ring(overlap: bool | None, data: Tensor, rows_per_rank: int) -> bool:
    return data.is_cuda and rows_per_rank >= _PAYING_ROWS if overlap is None else overlap


def gather_then_multiply(shard: Plane, product: Product, workspace: Workspace, ring: bool) -> tuple[Tensor, Tensor]:
    """product(all ranks' rows), and those rows. The ranks share `shard.scale_inv`."""
    if not ring:
        full = start_all_gather(shard.data, workspace).wait()
        return product.of(Plane(full, shard.scale_inv)), full
    rank, size, rows = workspace.rank, workspace.size, len(shard.data)
    full, out = shard.data.new_empty(size * rows, shard.data.shape[1]), product.empty(size * rows)
    chunks, results = full.unflatten(0, (size, rows)), out.unflatten(0, (size, rows))
    chunks[rank] = shard.data
    for step in range(size):
        held, following = (rank + step) % size, (rank + step + 1) % size
        sends, receives = [((rank - 1) % size, chunks[held])], [((rank + 1) % size, chunks[following])]
        arriving = workspace.transport.exchange(sends, receives) if following != rank else None
        product.of(Plane(chunks[held], shard.scale_inv), results[held])
        if arriving:
            arriving.wait()
    return out, full


def multiply_then_scatter(a: Plane, product: Product, workspace: Workspace, ring: bool) -> Pending[Tensor]:
    """This rank's rows of the sum of all ranks' products.

    The ring sends each chunk straight to its owner, so a partial sum is rounded once however many ranks there are.
    """
    if not ring:
        return start_reduce_scatter(product.of(a), workspace)
    rank, size, rows = workspace.rank, workspace.size, len(a.data) // workspace.size
    chunks, slots, transfers = a.data.unflatten(0, (size, rows)), product.empty(size, rows), []
    for step in range(1, size):
        owner, source = (rank + step) % size, (rank - step) % size
        partial = product.of(Plane(chunks[owner], a.scale_inv))
        transfers.append(workspace.transport.exchange([(owner, partial)], [(source, slots[source])]))
    product.of(Plane(chunks[rank], a.scale_inv), slots[rank])

    def finish() -> Tensor:
        for transfer in transfers:
            transfer.wait()
        return sum_partials(slots)

    return Pending(finish)


def multiply_then_reduce(
    a: Plane, product: Product, workspace: Workspace, scatter: bool, overlap: bool | None
) -> Pending[Tensor]:
    """The sum of all ranks' products: this rank's rows of it if `scatter`, else all."""
    if not scatter:
        return start_all_reduce(product.of(a), workspace)
    return multiply_then_scatter(a, product, workspace, uses_ring(overlap, a.data, len(a.data) // workspace.size))
