"""Turns padded sequences into packed ones and back, without the host reading a length.

Padding is moved behind the last real token, where attention neither reads it nor gives it a gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.kernels.attention.task import Packed
from userbuffers import plan


class Packing(NamedTuple):
    cu_seqlens: Tensor
    order: Tensor | None  # the stored row of each packed row; None if the rows are packed already

    @staticmethod
    def of_batch(padding: Tensor, sequence_first: bool) -> "Packing":
        """`padding` is bool [batch, tokens]. Rows are those of sbhd or bshd with two dimensions flattened."""
        batch, tokens = padding.shape
        order = _real_first(padding.flatten())
        if sequence_first:
            order = torch.arange(batch * tokens, device=padding.device).view(tokens, batch).t().flatten()[order]
        return Packing(torch.nn.functional.pad((~padding).sum(1).cumsum(0), (1, 0)).int(), order)

    @staticmethod
    def of_documents(cu_seqlens: Tensor, cu_seqlens_padded: Tensor | None, tokens: int) -> "Packing":
        """Document i is stored from row `cu_seqlens_padded[i]`."""
        if cu_seqlens_padded is None:
            return Packing(cu_seqlens, None)
        lengths = cu_seqlens.diff()
        fits = (lengths <= cu_seqlens_padded.diff()).all() & (cu_seqlens_padded[-2] + lengths[-1] <= tokens)
        assert_async(fits, "Each sequence of cu_seqlens must fit in its place in cu_seqlens_padded.")
        document, place = locate(cu_seqlens_padded, tokens)
        return Packing(cu_seqlens, _real_first((place < 0) | (place >= lengths[document])))

    def pack(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows.index_select(0, self.order)

    def unpack(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows.index_select(0, self.order.argsort())


@plan.step
def check_bounds(packed: Packed, queries: int, keys: int) -> None:
    """On the device. Kernels trust their bounds, and the host cannot read them without waiting."""
    sides = [(packed.cu_queries, packed.longest_query, queries), (packed.cu_keys, packed.longest_key, keys)]
    for cu_seqlens, longest, tokens in sides[:1] if packed.cu_keys is packed.cu_queries else sides:
        lengths = cu_seqlens.diff()
        fits = (lengths.clamp(0, longest or tokens) == lengths).all() & (cu_seqlens[0] == 0)
        message = "cu_seqlens must start at 0, rise by at most max_seqlen, and end within the tokens."
        assert_async(fits & (cu_seqlens[-1] <= tokens), message)


def locate(cu_seqlens: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each row's document, and its place there. Rows after the end count as the last document's."""
    index = torch.arange(tokens, device=cu_seqlens.device)
    document = torch.bucketize(index, cu_seqlens[1:-1].long().contiguous(), right=True)
    return document, index - cu_seqlens[document]


def _real_first(padding: Tensor) -> Tensor:
    return padding.to(torch.uint8).argsort(stable=True)
