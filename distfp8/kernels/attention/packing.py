"""The order of a padded batch's rows in which its real tokens come first, entry after entry."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.library import operation


def _empty(padding: Tensor, _sequence_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    order, places = (padding.new_empty(padding.numel(), dtype=torch.int64) for _ in range(2))
    return padding.new_empty(padding.shape[0] + 1, dtype=torch.int32), order, places


def packing_reference(padding: Tensor, sequence_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    places = padding.flatten().to(torch.uint8).argsort(stable=True).argsort().view(padding.shape)
    places = (places.t() if sequence_first else places).flatten()
    return F.pad((~padding).sum(1).cumsum(0), (1, 0)).int(), places.argsort(), places


@operation(_empty)
def packing_order(padding: Tensor, sequence_first: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The entries' offsets, the stored row of each packed one, and the packed row of each stored one.

    `padding` is bool [batch, tokens]. Stored rows are those of sbhd or bshd, with two dimensions flattened.
    """
    if not (padding.numel() and padding.is_cuda and native.has_kernels(padding.get_device())):
        return packing_reference(padding, sequence_first)
    padding, results = padding.contiguous(), _empty(padding, sequence_first)
    addresses = (each.data_ptr() for each in results)
    native.kernels.pack_tokens(padding.data_ptr(), *padding.shape, sequence_first, *addresses, native.stream(padding))
    return results
