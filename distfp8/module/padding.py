"""Fp8Padding and Fp8Unpadding."""

from itertools import accumulate

from torch import Tensor, nn

from distfp8._torch import disable_dynamo
from distfp8.functional.grouped import Counts, counts_on, host_counts
from distfp8.functional.inputs import check_sizes
from distfp8.functional.routed_rows import check_rows, collect, map_of_chunks, routes_of, spread


class _Aligning(nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        check_sizes(num_gemms=num_gemms, align_size=1 if align_size is None else align_size)
        self.num_gemms, self.align_size = num_gemms, align_size

    def _padded(self, counts: list[int]) -> list[int]:
        return [each + -each % (self.align_size or 1) for each in counts]

    def _row_map(self, like: Tensor, counts: list[int]) -> Tensor:
        starts = list(accumulate(self._padded(counts[:-1]), initial=0))
        return map_of_chunks(*counts_on(like.device, counts + starts).view(2, -1), sum(counts))  # type: ignore[call-arg]

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, align_size={self.align_size}"


class Fp8Padding(_Aligning):
    """Puts zeros after each run of tokens, up to a multiple of `align_size`.

    Without one it pads nothing, since `GroupedLinear` takes any counts.
    """

    @disable_dynamo  # its result's shape depends on the counts
    def forward(self, inp: Tensor, m_splits: Counts) -> tuple[Tensor, Counts]:
        """The tokens and the counts, both padded."""
        if self.align_size is None:
            return inp, m_splits
        check_rows("inp", inp)
        counts = host_counts("m_splits", m_splits, self.num_gemms, len(inp))
        if (padded := self._padded(counts)) == counts:
            return inp, padded
        row_map = self._row_map(inp, counts)
        return spread(inp, row_map, routes_of(row_map, sum(padded))), padded


class Fp8Unpadding(_Aligning):
    """Undoes an `Fp8Padding` of the same arguments."""

    @disable_dynamo
    def forward(self, inp: Tensor, m_splits: Counts) -> Tensor:
        """`m_splits` are the counts without the padding."""
        if self.align_size is None:
            return inp
        check_rows("inp", inp)
        counts = host_counts("m_splits", m_splits, self.num_gemms, None)
        if (rows := sum(self._padded(counts))) != len(inp):
            raise ValueError(f"m_splits={counts}, padded to {self.align_size}, are {rows} tokens, not {len(inp)}.")
        return inp if rows == sum(counts) else collect(inp, self._row_map(inp, counts))
