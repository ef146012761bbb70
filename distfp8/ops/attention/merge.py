"""Joins softmaxes that were taken over different keys."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


class Partial(NamedTuple):
    """Attention over the keys seen so far. A row that has seen none holds zeros, and -inf in `lse`."""

    out: Tensor  # [batch, tokens, heads, channels]
    lse: Tensor  # [batch, heads, tokens]

    @staticmethod
    def empty(q: Tensor, v: Tensor) -> "Partial":
        (batch, tokens, heads, _), wide = q.shape, accumulator_dtype(q)
        out = q.new_zeros(batch, tokens, heads, v.shape[-1], dtype=wide)
        return Partial(out, q.new_full((batch, heads, tokens), -math.inf, dtype=wide))

    def merge(self, other: "Partial", rows: slice) -> None:
        """Add `other`, which covers `rows`, in place."""
        lse = self.lse[..., rows]
        # Two empty rows give NaN here, and any weight will do for their zeros. A true NaN is in `out` too.
        lead = (other.lse - lse).nan_to_num_(nan=0.0).transpose(1, 2).unsqueeze(-1)
        self.out[:, rows].mul_(torch.sigmoid(-lead)).addcmul_(other.out, torch.sigmoid(lead))
        lse.copy_(torch.logaddexp(lse, other.lse))
