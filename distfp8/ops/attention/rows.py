"""Choices of tokens that the host knows, and applies on the device without waiting for it."""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOST_COPIES = 4  # with more spans than this, one indexed pass is quicker than a copy of each

_held_by_graphs: list[Tensor] = []


def uploaded(values: Tensor, device: torch.device) -> Tensor:
    """A copy that autograd may save, even if it is made in inference mode."""
    with torch.inference_mode(False):
        return (
            values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device, copy=True)
        )


class Table:
    """Integers that are sent to each device once."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._copies = values, dict[tuple[torch.device, int], Tensor]()

    def on(self, device: torch.device) -> Tensor:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            if not (copies := [copy for copy in self._copies.values() if copy.device == device]):
                raise RuntimeError("A layout cannot be sent to the GPU during graph capture. Run it once beforehand.")
            _held_by_graphs.append(copies[0])  # a graph may outlive this table
            return copies[0]
        key = (device, torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0)
        if key not in self._copies:
            self._copies[key] = uploaded(self._values, device)
        return self._copies[key]


def counting(spans: list[range]) -> Tensor:
    """The spans' members, end to end, on the host."""
    starts, lengths = torch.tensor([(s.start, len(s)) for s in spans], dtype=torch.int64, device="cpu").view(-1, 2).t()
    shifts = (starts + lengths - lengths.cumsum(0)).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device="cpu")


class Rows:
    """Spans of dimension 1, taken end to end. No row is in two of them."""

    def __init__(self, spans: Iterable[range]) -> None:
        self.spans: list[range] = []
        for span in filter(None, spans):
            if self.spans and self.spans[-1].stop == span.start:
                span = range(self.spans.pop().start, span.stop)
            self.spans.append(span)
        self.count = sum(map(len, self.spans))
        self._index: Table | None = None

    def are_all(self, tokens: int) -> bool:
        return self.count == tokens and len(self.spans) <= 1

    def index(self, device: torch.device) -> Tensor:
        self._index = self._index or Table(counting(self.spans))
        return self._index.on(device)

    def take(self, tensor: Tensor, dim: int = 1) -> Tensor:
        """A view if there is one span."""
        if self.are_all(tensor.shape[dim]):
            return tensor
        if len(self.spans) > _MOST_COPIES:
            return tensor.index_select(dim, self.index(tensor.device))
        parts = [tensor.narrow(dim, span.start, len(span)) for span in self.spans or [range(0)]]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim)

    def put(self, tensor: Tensor, values: Tensor, dim: int = 1) -> None:
        if len(self.spans) > _MOST_COPIES:
            tensor.index_copy_(dim, self.index(tensor.device), values.to(tensor.dtype))
        elif self.spans:
            for span, part in zip(self.spans, values.split([len(span) for span in self.spans], dim)):
                tensor.narrow(dim, span.start, len(span)).copy_(part)
