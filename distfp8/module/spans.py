"""What a tensor-parallel rank uses of a DTensor, where that need not be the shard that it stores."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Partial

from distfp8.module.local import local_of


class Spans(NamedTuple):
    """Ranges of the split dimension, end to end, and then zeros."""

    ranges: tuple[tuple[int, int], ...]  # starts and lengths
    padding: int  # zeros after each range
    stored: bool  # on every rank, the one range is its shard

    @staticmethod
    def of(sections: tuple[tuple[int, int], ...], rank: int, ranks: int) -> "Spans":
        """Each section has a length and a number of parts: one for each rank, or fewer, which neighbours then share.

        Sections that their parts do not divide are cut as `torch.chunk` does, and must be equally long.
        """
        ranges, before, padding = [], 0, 0
        for length, parts in sections:
            most = -(-length // parts)
            start = min(length, rank * parts // ranks * most)
            ranges.append((before + start, min(most, length - start)))
            before, padding = before + length, most - ranges[-1][1]
        return Spans(tuple(ranges), padding, len(sections) == 1 and sections[0][1] == ranks)

    @property
    def length(self) -> int:
        return sum(length + self.padding for _, length in self.ranges)

    def take(self, parameter: Any, dim: int) -> Tensor:
        """Collective, unless they are `stored`."""
        if not self.stored:
            # In inference mode, torch 2.11 can neither gather a DTensor that requires a gradient, nor detach it.
            parameter = parameter if torch.is_grad_enabled() else parameter.data
            return self.cut(parameter.full_tensor(grad_placements=[Partial()]), dim)
        return self._joined([local_of(parameter)], dim) if self.padding else local_of(parameter)

    def cut(self, whole: Tensor, dim: int) -> Tensor:
        return self._joined([whole.narrow(dim, start, length) for start, length in self.ranges], dim)

    def _joined(self, parts: list[Tensor], dim: int) -> Tensor:
        zeros = parts[0].new_zeros(*parts[0].shape[:dim], self.padding, *parts[0].shape[dim + 1 :])
        return torch.cat([each for part in parts for each in (part, zeros)], dim)
