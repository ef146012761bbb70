"""Splitting documents of any lengths among ranks."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import userbuffers
from distfp8._torch import base_of
from distfp8.context_parallel import shards
from distfp8.context_parallel.groups import Group, Groups
from distfp8.context_parallel.placement import ORDERS, place
from distfp8.derivatives import higher_order, linear_map
from distfp8.kernels.attention.rows import counting, uploaded


class SequenceLayout:
    """Where the tokens of documents, packed end to end, lie in a context-parallel group. Making one is local.

    `group` is the layers' `cp_group`. In "balanced" order each rank holds an early and a late part of every
    document, which evens out causal work. In "contiguous" order it holds one stretch of the whole. The ranks' counts
    differ by at most 1, unless padding raises each to `multiple_of`, as sequence parallelism needs.
    """

    def __init__(
        self,
        lengths: int | Iterable[int] | Tensor,
        group: Group = None,
        *,
        order: str = "balanced",
        multiple_of: int = 1,
    ) -> None:
        if order not in ORDERS:
            raise ValueError(f"order={order!r} is not one of {', '.join(ORDERS)}.")
        if not isinstance(multiple_of, int) or multiple_of < 1:
            raise ValueError(f"multiple_of={multiple_of!r} must be an integer above 0.")
        self.lengths, self.order, self.multiple_of = _checked(lengths), order, multiple_of
        self._groups = Groups.of(group, "a2a+p2p" if isinstance(group, list | tuple) else None)
        self._rank, self._size = self._groups.rank, self._groups.size
        self._placement = place(self.lengths, self._size, order, multiple_of)
        self._starts = list(itertools.accumulate(self.lengths, initial=0))
        self._offsets, self._longest = torch.tensor(self._starts, device="cpu"), max(self.lengths)
        # Attention assumes this placement where it is given none.
        self._usual = len(self.lengths) == 1 and sum(self._placement.tokens) == self._longest
        self._usual &= self._size == 1 or (order == "balanced" and self._longest % (2 * self._size) == 0)
        self._attended = False
        (self._held,) = self._placement.in_whole(slice(self._rank, self._rank + 1))
        own = self._placement.halves.at(self._rank)
        places = counting(torch.from_numpy(own.positions.T.flatten()), torch.from_numpy(own.lengths.T.flatten()))
        self.local_length = self._placement.tokens[self._rank]
        """This rank's rows, padding included."""
        positions = torch.nn.functional.pad(places, (0, self.local_length - self._held.count))
        self.positions = uploaded(positions, torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))
        """Each row's place in its document, and 0 for padding. On the GPU if this process uses one."""

    def shard(self, tensor: Tensor, dim: int = 0, *, fill: float = 0) -> Tensor:
        """This rank's part of a tensor that has all the tokens along `dim`. Padding holds `fill`."""
        part = self._part(tensor, dim, fill)
        if (self._usual and self._size == 1) or torch.compiler.is_dynamo_compiling():
            return part
        part = (
            part.clone() if part is tensor or base_of(part) is not None else part
        )  # so that only its own views name it
        if self._usual:
            shards.usual.put(part, self)
        else:
            shards.note_shard(part, self)
        return part

    def _part(self, tensor: Tensor, dim: int, fill: float = 0) -> Tensor:
        _check_length(tensor, dim, self._starts[-1], "the layout has")
        return _padded(self._held.take(tensor, dim), dim, self.local_length, fill).contiguous()

    def unshard(self, tensor: Tensor, dim: int = 0) -> Tensor:
        """All the tokens, in their order, from each rank's part. Collective.

        Each rank is taken to compute the same loss from the result, so its part's gradient is its `shard` of that.
        """
        return _Unshard.apply(tensor, self, dim)

    def _gathered(self, tensor: Tensor, dim: int) -> Tensor:
        def describe() -> tuple[None, str]:
            _check_length(tensor, dim, self.local_length, "this rank's part of the layout has")
            return None, f"an unshard of {self._placement.summary}"

        self._groups.agreed(describe)
        shards.untraced.clear()
        parts = _padded(tensor.movedim(dim, 0), 0, max(self._placement.tokens), 0)[None]
        for workspace in self._groups.workspaces:
            parts = userbuffers.all_gather(parts, workspace.group)
        whole = tensor.new_empty(self._starts[-1], *parts.shape[2:])
        for rows, part in zip(self._placement.in_whole(slice(None)), parts):
            rows.put(whole, part[: rows.count], 0)
        return whole.movedim(0, dim).contiguous()

    def __repr__(self) -> str:
        documents = f"{self._starts[-1]} tokens in {len(self.lengths)} documents"
        return f"SequenceLayout({documents}, {self.order}, rank {self._rank} of {self._size})"


def check_layout(layout: object, place: tuple[int, int] | None = None) -> SequenceLayout:
    """`place` is the caller's context-parallel rank, and how many there are."""
    if not isinstance(layout, SequenceLayout):
        raise ValueError(f"layout is a {type(layout).__name__}. Pass a SequenceLayout.")
    if place is not None and place != (layout._rank, layout._size):
        raise ValueError(
            f"layout is for rank {layout._rank} of {layout._size}, but this call is context-parallel rank {place[0]} "
            f"of {place[1]}. Give both the same group."
        )
    return layout


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, layout: SequenceLayout, dim: int) -> Tensor:
        ctx.layout, ctx.dim = layout, dim
        return layout._gathered(tensor, dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        part, whole = (functools.partial(each, dim=ctx.dim) for each in (ctx.layout._part, ctx.layout._gathered))
        return linear_map(grad, part, whole) if higher_order(grad) else part(grad), None, None


def _checked(lengths: Any) -> tuple[int, ...]:
    given = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    try:
        counts = tuple(map(operator.index, given if isinstance(given, Iterable) else [given]))
    except TypeError:
        counts = ()
    if not counts or min(counts) < 0:
        raise ValueError(f"lengths={given!r} must be one or more documents' token counts, each an integer from 0 up.")
    return counts


def _check_length(tensor: Tensor, dim: int, tokens: int, whose: str) -> None:
    if not -tensor.dim() <= dim < tensor.dim() or tensor.shape[dim] != tokens:
        raise ValueError(f"The tensor has shape {list(tensor.shape)}, but {whose} {tokens} tokens along dim={dim}.")


def _padded(tensor: Tensor, dim: int, tokens: int, fill: float) -> Tensor:
    shape = list(tensor.shape)
    shape[dim] = tokens - shape[dim]
    return torch.cat([tensor, tensor.new_full(shape, fill)], dim) if shape[dim] else tensor
