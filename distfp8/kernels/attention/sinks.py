"""A sink is one more logit for each head, which takes its share of the softmax and has no value.

It rescales a finished result, so it goes round any backend. Their backwards need only the rescaled result.
"""

import math

import torch
from torch import Tensor

from distfp8.kernels.attention.merge import Partial


def with_sinks(result: Partial, sinks: Tensor) -> Partial:
    """A row that has seen no key stays marked as such."""
    out, lse = result
    sinks = sinks.to(lse.dtype)[:, None]
    share = torch.sigmoid(lse - sinks).transpose(1, 2).unsqueeze(-1)
    return Partial(out * share, torch.where(lse == -math.inf, lse, torch.logaddexp(lse, sinks)))


def sink_gradients(grad: Tensor, result: Partial, sinks: Tensor) -> Tensor:
    """`result` is with the sinks. The gradient of an empty row may hold anything."""
    out, lse = result
    expected = (grad.to(lse.dtype) * out).sum(-1).transpose(1, 2)
    shares = torch.where(lse == -math.inf, 0, (sinks.to(lse.dtype)[:, None] - lse).exp() * expected)
    return -shares.sum((0, 2)).to(sinks.dtype)
