"""From tokens to routes, in FP32 or FP64. No shape depends on a value, so the host never waits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from distfp8.functional import reports
from distfp8.functional.inputs import check_choice, check_sizes
from distfp8.kernels import routes
from distfp8.kernels.gemm import unquantized_gemm
from distfp8.kernels.library import operation

_TINY = 1e-20  # in a sum of scores, which may all have underflowed


class Routing(NamedTuple):
    top_k: int
    score_function: str = "softmax"
    normalize: bool = True  # a token's weights add up to 1, before `scaling_factor`
    scaling_factor: float = 1.0
    num_groups: int | None = None
    top_groups: int | None = None  # in which a token's experts must lie
    group_scores: int = 2  # a group is ranked by the sum of so many of its best scores

    def checked(self, experts: int) -> "Routing":
        check_choice("score_function", self.score_function, ("softmax", "sigmoid", "sqrtsoftplus"))
        check_sizes(top_k=self.top_k)
        if not 0 < self.scaling_factor < math.inf:
            raise ValueError(f"scaling_factor={self.scaling_factor!r} must be a number above 0.")
        if self.top_k > experts:
            raise ValueError(f"top_k={self.top_k} must be at most the number of experts, {experts}.")
        if self.num_groups is not None or self.top_groups is not None:
            self._check_groups(experts, self.num_groups, self.top_groups)
        return self

    def _check_groups(self, experts: int, groups: Any, chosen: Any) -> None:
        check_sizes(num_groups=groups, top_groups=chosen, group_scores=self.group_scores)
        if experts % groups or chosen > groups:
            raise ValueError(f"num_groups={groups} must divide the {experts} experts, and reach top_groups={chosen}.")
        if self.top_k > chosen * (size := experts // groups):
            raise ValueError(f"top_groups={chosen} groups of {size} experts are too few for top_k={self.top_k}.")


class Routes(NamedTuple):
    top_k_index: Tensor
    top_k_weights: Tensor
    scores: Tensor | None  # of all the experts, if the choice needed them


def widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _empty_logits(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.promote_types(x.dtype, torch.float32))


@operation(_empty_logits)
def _router_logits(x: Tensor, weight: Tensor) -> Tensor:
    return unquantized_gemm(_empty_logits(x, weight), x, weight, None, None)


@operation(lambda merits, k: merits.new_empty(*merits.shape[:-1], k, dtype=torch.int64))
def _best_of(merits: Tensor, k: int) -> Tensor:
    return routes.top_k(merits, k)


class _Logits(torch.autograd.Function):
    """Only the choice is sensitive to rounding, so the backward is that of a linear in the operands' dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _router_logits(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.to(x.dtype)
        return grad @ weight if wanted[0] else None, grad.t() @ x if wanted[1] else None


def logits_of(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[tokens, experts], with sums that are never rounded to x's dtype."""
    reports.count_products(x.shape[0], weight.numel())
    logits = _Logits.apply(x, weight.to(x.dtype))
    return logits if bias is None else logits + bias


def scores_of(logits: Tensor, score_function: str) -> Tensor:
    if score_function == "softmax":
        return logits.softmax(-1)
    if score_function == "sigmoid":
        return logits.sigmoid()
    return softplus(logits).clamp(min=torch.finfo(logits.dtype).tiny).sqrt()  # whose slope at 0 is infinite


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + _TINY)


def probabilities_of(logits: Tensor, score_function: str, scores: Tensor | None = None) -> Tensor:
    """The scores, made to add up to 1 for each token."""
    scores = scores_of(logits, score_function) if scores is None else scores
    return scores if score_function == "softmax" else _normalized(scores)


def _in_best_groups(merits: Tensor, groups: int, chosen: int, counted: int) -> Tensor:
    grouped = merits.unflatten(-1, (groups, merits.shape[-1] // groups))
    ranked = grouped.gather(-1, _best_of(grouped, min(counted, grouped.shape[-1]))).sum(-1)
    left_out = torch.ones_like(ranked, dtype=torch.bool).scatter_(-1, _best_of(ranked, chosen), False)
    return grouped.masked_fill(left_out.unsqueeze(-1), -math.inf).flatten(-2)


def route(logits: Tensor, routing: Routing, expert_bias: Tensor | None = None) -> Routes:
    """`expert_bias` is added to the scores for the choice, and is no part of the weights."""
    # A softmax that is normalized again is the softmax of the chosen logits, and cannot underflow.
    softmax_last = routing.score_function == "softmax" and routing.normalize
    scores = None if softmax_last and expert_bias is None else scores_of(logits, routing.score_function)
    merits = (logits if scores is None else scores).detach()
    merits = merits if expert_bias is None else merits + expert_bias
    if routing.num_groups is not None and routing.top_groups is not None and routing.top_groups < routing.num_groups:
        merits = _in_best_groups(merits, routing.num_groups, routing.top_groups, routing.group_scores)
    index = _best_of(merits, routing.top_k)
    if softmax_last or scores is None:
        weights = logits.gather(-1, index).softmax(-1)
    else:
        weights = _normalized(scores.gather(-1, index)) if routing.normalize else scores.gather(-1, index)
    return Routes(index, weights if routing.scaling_factor == 1 else weights * routing.scaling_factor, scores)


def routing_map_of(index: Tensor, experts: int, dtype: torch.dtype = torch.bool) -> Tensor:
    """[..., experts], with 1 where a token has a route."""
    return index.new_zeros(*index.shape[:-1], experts, dtype=dtype).scatter_(-1, index, 1)


def balancing_loss(sums: Tensor, load: Tensor, tokens: Any, experts: int, top_k: int, coefficient: float) -> Tensor:
    """From each expert's sum of probabilities and number of routes. It is `coefficient` if either is even."""
    return (sums * load).sum() * (coefficient * experts / top_k / tokens / tokens)
