"""Rows that are sorted into groups, such as each expert's tokens. Only the device knows how many each group has.

Groups lie one below another with no padding. The last rows of a matrix may belong to none, and then hold anything.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.matrix import BLOCK


def in_kernels(tensor: Tensor) -> bool:
    """For a tensor of any dtype."""
    return tensor.is_cuda and native.has_kernels(tensor.get_device())


class Groups(NamedTuple):
    """A group's rows are a run for each of its parts. These groups are the runs of parts `first` to `last`."""

    counts: Tensor  # int32 [groups, parts]
    rows: int  # of the matrices
    first: int
    last: int
    table: Tensor | None  # for the kernels, as csrc/groups/table.cuh lays it out

    @staticmethod
    def of(counts: Tensor, rows: int, parts: range | None = None) -> "Groups":
        (count, all_parts), table = counts.shape, None
        first, last = (0, all_parts - 1) if parts is None else (parts[0], parts[-1])
        if in_kernels(counts):
            table = counts.new_empty(1 + 3 * count + rows // BLOCK + rows // (2 * BLOCK), 4)
            groups = table, count, rows
            native.kernels.tabulate_groups(counts.data_ptr(), all_parts, first, last, groups, native.stream(counts))
        return Groups(counts, rows, first, last, table)

    @property
    def size(self) -> int:
        return self.counts.shape[0]

    @property
    def most_tiles(self) -> int:
        """A group's rows are cut in tiles of 128, from its first. An empty group has one, of no rows."""
        return self.rows // BLOCK + self.size

    def for_kernels(self) -> tuple[Tensor | None, int, int]:
        return self.table, self.size, self.rows

    def spans(self) -> list[slice]:
        """Each group's rows. For references: it waits for the device, as the methods below do."""
        parts = self.counts.shape[1]
        ends = [min(end, self.rows) for end in accumulate(self.counts.clamp(min=0).flatten().tolist(), initial=0)]
        return [slice(ends[i + self.first], ends[i + self.last + 1]) for i in range(0, len(ends) - 1, parts)]

    def tile_spans(self) -> list[slice]:
        ends = list(accumulate((max(1, -((span.start - span.stop) // BLOCK)) for span in self.spans()), initial=0))
        return list(map(slice, ends, ends[1:]))

    def places(self) -> Tensor:
        """The row at each place of the tiles, or -1."""
        rows = torch.full((self.most_tiles * BLOCK,), -1, device=self.counts.device)
        for span, tiles in zip(self.spans(), self.tile_spans()):
            rows[tiles.start * BLOCK :][: span.stop - span.start] = torch.arange(span.start, span.stop, device="cpu")
        return rows

    def zeroed_outside(self, x: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for span in self.spans():
            out[span] = x[span]
        return out
