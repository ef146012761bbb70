"""Transformer Engine's router functions, on the arithmetic of `Router`. They give routes as [tokens, experts] maps."""

import enum
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.functional.inputs import check_choice, check_sizes, described
from distfp8.functional.router import Routing, balancing_loss, probabilities_of, route, routing_map_of, widened

__all__ = [
    "QBHistogramMode",
    "RoutingMapFormat",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
    "mark_qb_bin_bounds_validated",
]


class RoutingMapFormat(enum.IntEnum):
    BYTEMAP = 0  # a bool for each expert
    BITMAP_U8 = 1  # expert e is bit e % 8 of byte e // 8


class QBHistogramMode(enum.IntEnum):
    """Both give the same histogram, in the same way."""

    TWO_KERNEL = 0
    FUSED_ATOMIC = 1


def mark_qb_bin_bounds_validated(bin_bounds: Tensor) -> None:
    warnings.warn("mark_qb_bin_bounds_validated does nothing. Leave the call out.", DeprecationWarning, stacklevel=2)


def _check_tensor(name: str, given: Any, shape: tuple[int, ...], like: Tensor, *dtypes: torch.dtype) -> None:
    fits = isinstance(given, Tensor) and given.shape == shape and given.device == like.device
    if not fits or (dtypes and given.dtype not in dtypes):
        kinds = " or ".join(map(str, dtypes)) or "a tensor"
        raise ValueError(f"{name} is {described(given)}, but must be {kinds} of shape {list(shape)} on {like.device}.")


def _experts_of(name: str, values: Any) -> int:
    if not isinstance(values, Tensor) or not values.is_floating_point() or values.dim() == 0:
        raise ValueError(f"{name} is {described(values)}, but must be floating point [..., experts].")
    return values.shape[-1]


def _map_of(index: Tensor, experts: int, routing_map_format: str | int) -> Tensor:
    check_choice("routing_map_format", routing_map_format, ("bytemap", "bitmap_u8", 0, 1))
    chosen = routing_map_of(index, experts)
    if routing_map_format in ("bytemap", 0):
        return chosen
    bits = pad(chosen.to(torch.uint8), (0, -experts % 8)).unflatten(-1, (-(-experts // 8), 8))
    return (bits << torch.arange(8, dtype=torch.uint8, device=index.device)).sum(-1, dtype=torch.uint8)


def _check_quantiles(logits: Tensor, routing: Routing, bias: Any, histogram: Any, bounds: Any, mode: Any) -> None:
    check_choice("qb_histogram_mode", mode, ("two_kernel", "fused_atomic"))
    experts, bins = logits.shape[-1], histogram.shape[-1] if isinstance(histogram, Tensor) and histogram.dim() else 1
    _check_tensor("qb_histogram", histogram, (experts, max(bins, 1)), logits, torch.int32)
    _check_tensor("qb_bin_bounds", bounds, (2,), logits, torch.float32)
    if routing.score_function != "sigmoid" or bias is None or routing.num_groups or routing.top_k == experts:
        raise ValueError("A qb_histogram needs sigmoid scores, an expert_bias, no groups, and more experts than topk.")


def _add_to_histogram(histogram: Tensor, bounds: Tensor, scores: Any, bias: Any, top_k: int) -> None:
    """For each token and expert, it counts the bias with which that expert would tie with the best one left out."""
    scores, bins = scores.detach().reshape(-1, len(histogram)), histogram.shape[1]
    needed = (scores + bias.detach()).topk(top_k + 1).values[:, top_k:] - scores
    places = ((needed - bounds[0]) * (bins / (bounds[1] - bounds[0]))).nan_to_num().clamp(0, bins - 1).long().t()
    histogram.scatter_add_(1, places, histogram.new_ones(()).expand(places.shape))


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: str | RoutingMapFormat | int = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The weights, like `logits` and 0 off the routes, and the routing map, or else `topk_indices` filled in.

    A group is ranked by its best `topk // group_topk` scores. The `qb_` arguments go together: they add to quantile
    balancing's histogram, [experts, bins], whose bins divide the range between the two bounds evenly.
    """
    experts, softmax = _experts_of("logits", logits), score_function == "softmax"
    groups = (num_groups, group_topk, max(topk // group_topk, 1)) if group_topk else (None, None, 1)
    normalize = not use_pre_softmax if softmax else topk > 1
    routing = Routing(topk, score_function, normalize, scaling_factor or 1.0, *groups).checked(experts)
    if expert_bias is not None:
        _check_tensor("expert_bias", expert_bias, (experts,), logits)
        if softmax:
            raise ValueError("An expert_bias needs score_function='sigmoid' or 'sqrtsoftplus', not 'softmax'.")
    if topk_indices is not None:
        shape = (*logits.shape[:-1], topk)
        _check_tensor("topk_indices", topk_indices, shape, logits, torch.int16, torch.int32, torch.int64)
    if qb_histogram is not None or qb_bin_bounds is not None or qb_histogram_mode is not None:
        _check_quantiles(logits, routing, expert_bias, qb_histogram, qb_bin_bounds, qb_histogram_mode)
    index, weights, scores = route(widened(logits), routing, expert_bias)
    if qb_histogram is not None and qb_bin_bounds is not None:
        _add_to_histogram(qb_histogram, qb_bin_bounds, scores, expert_bias, topk)
    probs = logits.new_zeros(logits.shape).scatter_(-1, index, weights.to(logits.dtype))
    return probs, _map_of(index, experts, routing_map_format) if topk_indices is None else topk_indices.copy_(index)


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor,
    topk: int,
    score_function: str,
    routing_map_format: str | RoutingMapFormat | int = RoutingMapFormat.BYTEMAP,
) -> tuple[Tensor, Tensor]:
    """The map of each token's best `topk` experts, and all its scores in FP32, made to add up to 1."""
    Routing(topk, score_function).checked(experts := _experts_of("logits", logits))
    probabilities = probabilities_of(widened(logits), score_function)
    return _map_of(probabilities.detach().topk(topk, sorted=False).indices, experts, routing_map_format), probabilities


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
    deterministic: bool = False,
) -> Tensor:
    """The balancing loss, in the dtype of `probs`, whose rows may hold several sequences' experts side by side.

    Its sums have a fixed order, whatever `deterministic` is.
    """
    check_sizes(num_experts=num_experts, topk=topk)
    _check_tensor("tokens_per_expert", tokens_per_expert, (columns := _experts_of("probs", probs),), probs)
    sums = widened(probs).reshape(-1, columns).sum(0)
    return balancing_loss(sums, tokens_per_expert.detach(), total_num_tokens, num_experts, topk, coeff).to(probs.dtype)
