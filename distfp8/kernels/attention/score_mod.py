"""What happens to a tile of scores before the softmax: a bias, a soft cap and ALiBi, and the way back through them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)
# The rows of a side's `places`, an int64 [3, tokens]: each token's document, position and index in the bias.
DOCUMENT, POSITION, INDEX = range(3)


class BoundScoreMod(NamedTuple):
    """logits = cap(scale * (q k + an early bias)) + a late bias - slopes * |the distance between the positions|."""

    bias: Tensor | None = None  # [entries, heads, queries, keys], each of which may be 1
    early: bool = False
    cap: float = 0.0  # x becomes cap * tanh(x / cap); 0 is none
    slopes: Tensor | None = None  # [entries or 1, heads]
    by_document: bool = False  # entries are the documents of a batch of one
    places: tuple[Tensor, Tensor] | None = None  # of the queries and of the keys; `Segments` bring their own
    peaks: Tensor | None = None  # [heads]; a forward raises them to the largest logits that it meets
    bias_gradient: Tensor | None = None  # a backward adds to it

    def of_heads(self, heads: slice) -> "BoundScoreMod":
        assert self.bias is None  # a rank has the bias of its own queries only
        slopes, peaks = (None if each is None else each[..., heads] for each in (self.slopes, self.peaks))
        return self._replace(slopes=slopes, peaks=peaks)

    def of_rows(self, queries: slice, keys: slice) -> "BoundScoreMod":
        assert self.places is not None
        return self._replace(places=(self.places[0][:, queries], self.places[1][:, keys]))

    def apply_(self, tile: Tensor, scale: float) -> Tensor | None:
        """`tile` is scaled scores in base 2, [batch, KV heads, group, queries, keys]. Gives the cap's derivative."""
        assert self.places is not None
        (queries, keys), derivative = self.places, None
        bias = None if self.bias is None else self.bias.transpose(0, 1)[self._index(self.bias)].transpose(0, 1)
        if bias is not None and self.early:
            tile.add_(_grouped(bias, tile), alpha=scale * LOG2_E)
        if self.cap:
            derivative = 1 - tile.div_(self.cap * LOG2_E).tanh_().square()
            tile.mul_(self.cap * LOG2_E)
        if bias is not None and not self.early:
            tile.add_(_grouped(bias, tile), alpha=LOG2_E)
        if self.slopes is not None:
            slopes = _grouped(self.slopes[self._entries(self.slopes), :, None, None], tile)
            tile.addcmul_(slopes, (queries[POSITION, :, None] - keys[POSITION]).abs_().to(tile.dtype), value=-LOG2_E)
        return derivative

    def watch(self, tile: Tensor) -> None:
        """`tile` is finished logits."""
        if self.peaks is not None:
            torch.maximum(self.peaks, tile.amax((0, 3, 4)).flatten() / LOG2_E, out=self.peaks)

    def backward_(self, tile: Tensor, derivative: Tensor | None, scale: float) -> None:
        """From the logits' gradients to those of the scaled scores."""
        if not self.early:
            self._add_to_bias(tile, 1.0)
        if derivative is not None:
            tile.mul_(derivative)
        if self.early:
            self._add_to_bias(tile, scale)

    def _add_to_bias(self, tile: Tensor, factor: float) -> None:
        if self.bias_gradient is not None:
            # No element is indexed twice, so this needs no atomic sums.
            by_head, index = self.bias_gradient.transpose(0, 1), self._index(self.bias_gradient)
            before = by_head[index]
            by_head[index] = before.add_(tile.flatten(1, 2).transpose(0, 1).sum_to_size(before.shape), alpha=factor)

    def _entries(self, tensor: Tensor) -> Tensor:
        assert self.places is not None
        if self.by_document and len(tensor) > 1:
            return self.places[0][DOCUMENT, :1]  # a tile lies in one document
        return torch.arange(len(tensor), device=tensor.device)

    def _index(self, bias: Tensor) -> tuple[slice, Tensor, Tensor, Tensor]:
        """Of a tile, in `bias` with its heads first."""
        assert self.places is not None
        down, across = (
            side[INDEX] if size > 1 else side.new_zeros(1) for side, size in zip(self.places, bias.shape[2:])
        )
        return slice(None), self._entries(bias)[:, None, None], down[:, None], across


def _grouped(term: Tensor, tile: Tensor) -> Tensor:
    return term.to(tile.dtype).unflatten(1, (1, 1) if term.shape[1] == 1 else tile.shape[1:3])
