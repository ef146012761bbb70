"""The embedding and the cross-entropy as autograd nodes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.derivatives import first_order_only, higher_order, refuse_transforms, transformed
from distfp8.functional import collectives
from distfp8.kernels.vocabulary import embedding_gradient
from distfp8.tensor_parallel.operations import all_gather
from distfp8.tensor_parallel.vocabulary import cross_entropy, cross_entropy_backward, embed


class Lookup(NamedTuple):
    first: int  # this rank's first word
    vocabulary: int
    padding_idx: int | None
    group: int | None  # a workspace's handle
    scatter: bool


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, lookup: Lookup) -> Tensor:
        ctx.lookup, ctx.rows = lookup, weight.shape[0]
        ctx.save_for_backward(ids)
        return embed(weight, ids, lookup.vocabulary, lookup.group, lookup.scatter)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (ids,), lookup = ctx.saved_tensors, ctx.lookup
        if lookup.group is not None and higher_order(dy):
            dy = (collectives.gathered if lookup.scatter else collectives.shared)(dy, lookup.group)
        elif lookup.scatter:
            dy = all_gather(dy, lookup.group)
        return embedding_gradient(dy, ids, lookup.first, ctx.rows, lookup.padding_idx), None, None


def run_embedding(weight: Tensor, ids: Tensor, lookup: Lookup) -> Tensor:
    if lookup.group is None and transformed(weight):
        return torch.nn.functional.embedding(ids, weight, lookup.padding_idx)
    refuse_transforms("an embedding that is split among ranks", weight)
    return _Embed.apply(weight, ids, lookup)


class Loss(NamedTuple):
    first: int
    vocabulary: int
    smoothing: float
    ignored: int
    group: str | None  # a process group's name
    argmax: bool
    overwrite: bool  # the logits with their gradient


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, loss: Loss) -> tuple[Tensor, Tensor | None]:
        losses, softmax, best = cross_entropy(logits, target, *loss[:-1])
        ctx.loss = loss
        ctx.save_for_backward(logits, target, softmax)
        return losses, best

    @staticmethod
    @first_order_only("parallel_cross_entropy")
    def backward(ctx: Any, dy: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        (logits, target, softmax), loss = ctx.saved_tensors, ctx.loss
        arguments: Any = (logits, target, softmax, dy, *loss[:4])
        if not loss.overwrite:
            return cross_entropy_backward(*arguments), None, None
        torch.autograd.graph.increment_version(logits)  # so that whatever else saved them raises
        return cross_entropy_backward(*arguments, into=logits.detach()), None, None


def run_cross_entropy(logits: Tensor, target: Tensor, loss: Loss) -> tuple[Tensor, Tensor | None]:
    """`logits` is a matrix of tokens. Gives each one's loss and, if asked, its likeliest word."""
    refuse_transforms("parallel_cross_entropy", logits)
    return _CrossEntropy.apply(logits, target, loss)
