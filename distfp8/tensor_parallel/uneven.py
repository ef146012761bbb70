"""Sequence parallelism over a dimension 0 that the ranks do not divide.

Every rank's share is padded to the longest, so all that communicates sees equal ones. Autograd gives the padding a
gradient of zero, which keeps it out of the parameters' gradients.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from userbuffers.workspace import Workspace

_COUNT = struct.Struct("q")

_chunked: set[tuple[int, int]] = set()  # groups and lengths that were last seen split as `torch.chunk` does


def _as_tensor_split(total: int, ranks: int) -> tuple[int, ...]:
    return tuple([total // ranks + (rank < total % ranks) for rank in range(ranks)])


def _as_chunk(total: int, ranks: int) -> tuple[int, ...]:
    most = -(-total // ranks)
    return tuple([min(most, max(0, total - rank * most)) for rank in range(ranks)])


@torch.compiler.assume_constant_result
def _place(group: int) -> tuple[int, int]:
    workspace = Workspace.from_handle(group)
    return workspace.rank, workspace.size


def expect_chunks(total: int, group: int) -> None:
    """For a row layer whose output is a DTensor's `Shard`."""
    if not _as_chunk(total, ranks := _place(group)[1])[-1]:  # torch's SequenceParallel would take that for Replicate
        raise ValueError(
            f"Shard cuts {total} tokens so that the last of {ranks} ranks has none, and PyTorch's own styles then fall "
            f"out of step. Pad the sequence to {total + -total % ranks} tokens."
        )
    _chunked.add((group, total))


def _padded(x: Tensor, rows: int) -> Tensor:
    """With its last row again, which cannot raise an amax, not even after a norm."""
    filler = x[-1:].detach() if x.shape[0] else x.new_zeros(1, *x.shape[1:])
    return x if x.shape[0] == rows else torch.cat([x, filler.expand(rows - x.shape[0], *x.shape[1:])])


class Shares(NamedTuple):
    sizes: tuple[int, ...]
    rank: int

    @staticmethod
    def of_whole(total: int, group: int) -> "Shares":
        """As `torch.tensor_split` cuts it, unless the group has been given that length in chunks."""
        rank, ranks = _place(group)
        return Shares((_as_chunk if (group, total) in _chunked else _as_tensor_split)(total, ranks), rank)

    @staticmethod
    def compared(own: int, group: int) -> "Shares":
        """Collective. Any other split is more likely a mistake, such as ranks that read different batches."""
        workspace = Workspace.from_handle(group)
        sizes = tuple([size for (size,) in map(_COUNT.unpack, workspace.channel.all_gather(_COUNT.pack(own)))])
        if sizes == _as_tensor_split(total := sum(sizes), len(sizes)):
            _chunked.discard((group, total))
        elif sizes == _as_chunk(total, len(sizes)):
            _chunked.add((group, total))
        else:
            other = next(rank for rank, size in enumerate(sizes) if size != sizes[0])
            raise ValueError(
                f"Ranks disagree: rank {workspace.ranks[0]} has {sizes[0]} tokens along dimension 0, but rank "
                f"{workspace.ranks[other]} has {sizes[other]} tokens. Sequence parallelism takes the shares that "
                f"torch.tensor_split or torch.chunk makes, and {list(sizes)} are neither."
            )
        return Shares(sizes, workspace.rank)

    def padded(self, x: Tensor, whole: bool) -> Tensor:
        """This rank's share or, if it is `whole`, each one's within it."""
        most = self.sizes[0]
        return torch.cat([_padded(part, most) for part in x.split(list(self.sizes))]) if whole else _padded(x, most)

    def trimmed(self, x: Tensor, whole: bool) -> Tensor:
        """Undoes `padded`."""
        if not whole:
            return x[: self.sizes[self.rank]]
        return torch.cat([part[:size] for part, size in zip(x.split(self.sizes[0]), self.sizes)])
