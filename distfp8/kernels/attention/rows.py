"""Choices of tokens that the host knows, and applies on the device without waiting for it."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from userbuffers import plan

Integers = NDArray[Any]  # 32 bits wide, which halves the time of planning

_MOST_COPIES = 4  # with more spans than this, one indexed pass is quicker than a copy of each

_held_by_graphs: list[Tensor] = []


def uploaded(values: Tensor, device: torch.device) -> Tensor:
    """A copy that autograd may save, even if it is made in inference mode."""
    with torch.inference_mode(False):
        return (
            values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device, copy=True)
        )


class Table:
    """Integers that are sent to each device once, where `expand` may make more of them."""

    def __init__(self, values: Tensor, expand: Callable[[Tensor], Tensor] = torch.detach) -> None:
        self._values, self._expand, self._copies = values, expand, dict[tuple[torch.device, int], Tensor]()

    def on(self, device: torch.device) -> Tensor:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            if not (copies := [copy for copy in self._copies.values() if copy.device == device]):
                raise RuntimeError("A layout cannot be sent to the GPU during graph capture. Run it once beforehand.")
            _held_by_graphs.append(copies[0])  # a graph may outlive this table
            return copies[0]
        key = (device, torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0)
        if key not in self._copies:
            with torch.inference_mode(False):
                self._copies[key] = self._expand(uploaded(self._values, device))
        return self._copies[key]


def counting(starts: Tensor, lengths: Tensor, total: int | None = None) -> Tensor:
    """The members of spans, end to end, as int64. Given their `total`, a GPU makes them without the host waiting."""
    shifts = (starts + lengths - lengths.cumsum(0)).repeat_interleave(lengths, output_size=total)
    return shifts.add_(torch.arange(len(shifts), device=shifts.device))


def _index_of(spans: Tensor, total: int) -> Table:
    """`spans` is their starts and their lengths. Only those travel."""
    return Table(spans, lambda sent: counting(sent[0], sent[1], total))


class Rows:
    """Spans of dimension 1, taken end to end. No row is in two of them."""

    def __init__(self, spans: Iterable[range]) -> None:
        joined: list[range] = []
        for span in filter(None, spans):
            if joined and joined[-1].stop == span.start:
                span = range(joined.pop().start, span.stop)
            joined.append(span)
        self.count = sum(map(len, joined))
        self.span = joined[0] if len(joined) == 1 else None  # if there is just one
        self._spans: list[range] | None = joined  # None if they are too many to list
        self._index: tuple[Table, int] | None = None  # a table, and where these start in it

    @staticmethod
    def each(starts: Integers, lengths: Integers, bounds: Integers) -> list["Rows"]:
        """Of the spans between each two `bounds`. Those with many share one table."""
        if len(kept := np.flatnonzero(lengths > 0)) < len(lengths):
            starts, lengths, bounds = starts[kept], lengths[kept], np.searchsorted(kept, bounds)
        stops, opens = starts + lengths, np.ones(len(starts) + 1, bool)
        opens[1:-1] = starts[1:] != stops[:-1]
        opens[bounds] = True
        if len(firsts := np.flatnonzero(opens)) < len(opens):
            starts, stops, bounds = starts[firsts[:-1]], stops[firsts[1:] - 1], np.searchsorted(firsts, bounds)
        spans, found, shared, total = np.stack([starts, stops - starts]), [], [], 0
        for first, end in itertools.pairwise(bounds.tolist()):
            if end - first <= _MOST_COPIES:
                found.append(Rows(map(range, starts[first:end].tolist(), stops[first:end].tolist())))
                continue
            found.append(rows := Rows(()))
            rows.count, rows._spans = int(spans[1, first:end].sum()), None
            shared.append((rows, spans[:, first:end], total))
            total += rows.count
        if shared:
            table = _index_of(torch.from_numpy(np.concatenate([own for _, own, _ in shared], 1)), total)
            for rows, _, start in shared:
                rows._index = table, start
        return found

    def are_all(self, tokens: int) -> bool:
        return self.count == tokens and (self.span is not None or not tokens)

    def index(self, device: torch.device) -> Tensor:
        if self._index is None:
            spans = [(span.start, len(span)) for span in self._spans or ()]
            self._index = _index_of(torch.tensor(spans, dtype=torch.int64, device="cpu").view(-1, 2).t(), self.count), 0
        return self._index[0].on(device).narrow(0, self._index[1], self.count)

    def take(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """A view if there is one span."""
        if self.are_all(tensor.shape[dim]):
            return tensor
        if self._spans is None or len(self._spans) > _MOST_COPIES:
            return tensor.index_select(dim, self.index(tensor.device))
        parts = [tensor.narrow(dim, span.start, len(span)) for span in self._spans or [range(0)]]
        return plan.cat(parts, dim)

    def put(self, tensor: Tensor, values: Tensor, dim: int = 1) -> None:
        if self._spans is None or len(self._spans) > _MOST_COPIES:
            tensor.index_copy_(dim, self.index(tensor.device), values.to(tensor.dtype))
        elif self._spans:
            for span, part in zip(self._spans, values.split_with_sizes([len(span) for span in self._spans], dim)):
                tensor.narrow(dim, span.start, len(span)).copy_(part)
