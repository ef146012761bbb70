"""Descriptions of which queries see which keys, and of how their scores become weights."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

LOG2_E = math.log2(math.e)
# The rows of a side's `places`, an int64 [3, tokens]: each token's document, position and index in the bias.
DOCUMENT, POSITION, INDEX = range(3)

Gradients = tuple[Tensor, Tensor, Tensor]  # of q, k and v


class BoundScoreMod(NamedTuple):
    """logits = cap(scale * (q k + an early bias)) + a late bias - slopes * |the distance between the positions|."""

    bias: Tensor | None = None  # [entries, heads, queries, keys], each of which may be 1
    early: bool = False
    cap: float = 0.0  # x becomes cap * tanh(x / cap); 0 is none
    slopes: Tensor | None = None  # [entries or 1, heads]
    by_document: bool = False  # entries are the documents of a batch of one
    places: tuple[Tensor, Tensor] | None = None  # for a bias and slopes; `Segments` bring their own
    peaks: Tensor | None = None  # [heads]; a forward raises them to the largest logits that it meets
    bias_gradient: Tensor | None = None  # a backward adds to it

    def of_heads(self, heads: slice) -> "BoundScoreMod":
        assert self.bias is None  # a rank has the bias of its own queries only
        slopes, peaks = (None if each is None else each[..., heads] for each in (self.slopes, self.peaks))
        return self._replace(slopes=slopes, peaks=peaks)

    def of_rows(self, queries: slice, keys: slice) -> "BoundScoreMod":
        return self._replace(places=self.places and (self.places[0][:, queries], self.places[1][:, keys]))

    @property
    def needs_places(self) -> bool:
        return self.bias is not None or self.slopes is not None

    def least_logit(self, dtype: torch.dtype) -> float:
        """A bias that takes all of a query's logits below this hides them. Their log-sum-exp would have no room for
        its fraction, and the backward's weights would not sum to 1."""
        return -math.inf if self.bias is None else -1 / (64 * torch.finfo(dtype).eps)

    def apply_(self, tile: Tensor, scale: float) -> Tensor | None:
        """`tile` is scaled scores in base 2, [batch, KV heads, group, queries, keys]. Gives the cap's derivative."""
        derivative = None
        bias = None if self.bias is None else self.bias.transpose(0, 1)[self._index(self.bias)].transpose(0, 1)
        if bias is not None and self.early:
            tile.add_(_grouped(bias, tile), alpha=scale * LOG2_E)
        if self.cap:
            derivative = 1 - tile.div_(self.cap * LOG2_E).tanh_().square()
            tile.mul_(self.cap * LOG2_E)
        if bias is not None and not self.early:
            tile.add_(_grouped(bias, tile), alpha=LOG2_E)
        if self.slopes is not None:
            assert self.places is not None
            queries, keys = self.places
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


class Window(NamedTuple):
    """A query at position p sees the keys from p - left to p + right, both included. -1 is no limit."""

    left: int
    right: int


UNMASKED, CAUSAL = Window(-1, -1), Window(-1, 0)


class Segment(NamedTuple):
    """Rows of q against rows of k and v, in every batch entry."""

    queries: range
    keys: range
    offset: int = 0  # the first query's position, less the first key's

    def visible(self, window: Window) -> "Block | None":
        """Without the queries that see no key and the keys that no query sees. None if that leaves nothing."""
        band = Band.of(window).shifted(self.offset)
        transposed = Band(*(None if edge is None else -edge for edge in reversed(band)))
        down = transposed.keys_seen(range(len(self.keys)), len(self.queries))
        across = band.keys_seen(down, len(self.keys))
        if not (down and across):
            return None
        return Block(self.queries[rows(down)], self.keys[rows(across)], band.within(down, across))


class Packed(NamedTuple):
    """Documents end to end in a batch of one, with their bounds on the device. Later rows are padding."""

    cu_queries: Tensor  # int32 [documents + 1]
    cu_keys: Tensor
    longest_query: int  # an upper bound, or 0 if none is known
    longest_key: int
    bottom_right: bool  # a document's last query and last key share a position; otherwise its first ones do
    paired: bool  # the caller expects every document to have as many queries as keys
    exact: bool = False  # the bounds are known to be right and to cover all rows, and every query sees a key


class Quantized(NamedTuple):
    """Says that q, k, v and the output's gradient are quantized. See `quantized`."""

    scales: Tensor  # [sequences, query heads, columns]
    dtype: torch.dtype  # of the results


class Softmax(NamedTuple):
    scale: float
    dropout: float = 0.0
    seed: int = 0
    mask: Tensor | None = None  # bool, broadcasts to [batch, heads, rows of q, rows of k]
    quantized: Quantized | None = None
    score_mod: BoundScoreMod | None = None  # never with `quantized`
    starts_sums: bool = False  # later calls will add to the output and to dq, so a backend may leave them in FP32
    drawn: Tensor | None = None  # an int64 that is added to `seed`. Only our kernels can read one on a GPU
    cache: list[Any] | None = None  # see `remembered`
    joins_sums: bool = False  # the caller takes gradients as `join_heads` does: in FP32, or with heads yet to be added

    def remembered(self, sources: Sequence[Tensor], make: Callable[[], T]) -> tuple[T, bool]:
        """What a backend makes of the queries' tensors, and whether the call before made it. The steps of a ring mostly
        share it. The cache holds the `sources`, so that no others can take their addresses."""
        if self.cache is None:
            return make(), False
        key = [(x.data_ptr(), x.shape, x.stride()) for x in sources]
        if not (known := bool(self.cache) and self.cache[0] == key):
            self.cache.clear()
            self.cache.extend([key, make(), sources])
        return self.cache[1], known

    def whole_seed(self) -> int:
        return self.seed if self.drawn is None else self.seed + int(self.drawn)

    def dtype_of(self, operand: Tensor) -> torch.dtype:
        """That of a finished result."""
        return operand.dtype if self.quantized is None else self.quantized.dtype

    def among_steps(self) -> tuple["Softmax", "Softmax"]:
        """For the first of several calls with the same queries, whose results are the start of sums, and the rest."""
        rest = self._replace(cache=[])
        if self.quantized is None:
            return rest._replace(starts_sums=True), rest
        return rest._replace(quantized=self.quantized._replace(dtype=torch.float32)), rest

    def of_heads(self, heads: range) -> "Softmax":
        if self.score_mod is not None:
            return self._replace(score_mod=self.score_mod.of_heads(rows(heads)))
        if self.quantized is None:
            return self
        return self._replace(quantized=self.quantized._replace(scales=self.quantized.scales[:, rows(heads)]))

    def of_documents(self, batch: int, documents: int | Tensor) -> "Softmax":
        """For a call on one document of each batch entry, or on these, end to end."""
        assert self.quantized is not None
        scales = self.quantized.scales.unflatten(0, (batch, -1))
        own = scales[:, documents] if isinstance(documents, int) else scales.index_select(1, documents).flatten(0, 1)
        return self._replace(quantized=self.quantized._replace(scales=own))

    def forked(self, stream: int | str) -> "Softmax":
        """The same, with a dropout mask unrelated to that of any other stream."""
        if not self.dropout:
            return self
        digest = hashlib.blake2b(f"{self.seed} {stream}".encode(), digest_size=8).digest()
        return self._replace(seed=int.from_bytes(digest, "little") >> 2)


class Band(NamedTuple):
    """Query row i sees key row j if low <= j - i <= high. None is no limit."""

    low: int | None
    high: int | None

    @staticmethod
    def of(window: Window) -> "Band":
        return Band(None if window.left < 0 else -window.left, None if window.right < 0 else window.right)

    def shifted(self, offset: int) -> "Band":
        return Band(*(None if edge is None else edge + offset for edge in self))

    def keys_seen(self, queries: range, keys: int) -> range:
        start = 0 if self.low is None else max(0, queries.start + self.low)
        stop = keys if self.high is None else min(keys, queries.stop + self.high)
        return range(start, max(start, stop))

    def within(self, queries: range, keys: range) -> "Band":
        """The band in the rows of a block, without the edges that hide nothing there."""
        low, high = self.shifted(queries.start - keys.start)
        return Band(
            None if low is None or low <= 1 - len(queries) else low,
            None if high is None or high >= len(keys) - 1 else high,
        )


class Block(NamedTuple):
    queries: range
    keys: range
    band: Band


class Task(NamedTuple):
    """What a backend computes, over all rows of the tensors that it is given."""

    band: Band  # when packed, measured from each document's diagonal
    packed: Packed | None
    softmax: Softmax


def rows(span: range) -> slice:
    return slice(span.start, span.stop)
