"""A sink is one more logit for each head, which takes its share of the softmax and has no value.

It rescales a finished result, so it goes round any backend. Their backwards need only the rescaled result. A row that
has seen no key stays marked as such.
"""

import math

import torch
from torch import Tensor

from distfp8.kernels import native
from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.operands import dense, with_dense_channels
from userbuffers import plan


def add_sinks_reference(out: Tensor, lse: Tensor, sinks: Tensor) -> None:
    out.mul_(torch.sigmoid(lse - sinks[:, None]).transpose(1, 2).unsqueeze(-1))
    torch.where(lse == -math.inf, lse, torch.logaddexp(lse, sinks[:, None]), out=lse)


def with_sinks(result: Partial, sinks: Tensor) -> Partial:
    """`result` may be changed."""
    out, lse = with_dense_channels(result.out), result.lse.contiguous()
    sinks = dense(sinks, lse.dtype)
    if out.numel() and native.runs_kernels(out):
        native.kernels.add_sinks(native.heads(out), lse.data_ptr(), sinks.data_ptr(), native.stream(out))
    else:
        plan.call(add_sinks_reference, out, lse, sinks)
    return Partial(out, lse)


def shares_reference(grad: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    expected = (grad.to(lse.dtype) * out).sum(-1).transpose(1, 2)
    return torch.where(lse == -math.inf, 0, -(sinks[:, None] - lse).exp() * expected)


def sink_gradients(grad: Tensor, result: Partial, sinks: Tensor) -> Tensor:
    """`result` is with the sinks, and in the gradient's dtype. The gradient of an empty row may hold anything."""
    (grad, out), lse = map(with_dense_channels, (grad, result.out)), result.lse.contiguous()
    logits = dense(sinks, lse.dtype)
    if out.numel() and native.runs_kernels(out):
        addresses = lse.data_ptr(), logits.data_ptr(), (shares := lse.new_empty(lse.shape)).data_ptr()
        native.kernels.sink_gradients(native.heads(grad), native.heads(out), *addresses, native.stream(out))
    else:
        shares = plan.produce(lambda: lse.new_empty(lse.shape), shares_reference, grad, out, lse, logits)
    return plan.produce(lambda: lse.new_empty(len(sinks)), torch.sum, shares, (0, 2)).to(sinks.dtype)
