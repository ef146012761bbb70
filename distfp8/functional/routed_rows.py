"""Copying tokens to their routes' rows, and adding up each token's rows. Each is the other's gradient.

A map is int32 [tokens, routes]. It holds each route's row, or -1 for one that has none. No two share a row.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8.derivatives import refuse_transforms
from distfp8.functional.inputs import described
from distfp8.kernels import routes
from distfp8.kernels.library import operation
from distfp8.kernels.matrix import QuantizedMatrix


def check_rows(name: str, given: Any) -> None:
    if not (isinstance(given, Tensor) and given.dim() == 2 and given.is_floating_point() and given.itemsize > 1):
        raise ValueError(f"{name} is {described(given)}, but must be a floating-point matrix of 16 bits or more.")


@operation(lambda mask, rows: mask.new_empty(mask.shape, dtype=torch.int32))
def map_of_mask(mask: Tensor, rows: int) -> Tensor:
    """From [tokens, groups]. Rows are in the order of their groups and tokens, and routes past `rows` get none."""
    keys = routes.Keys(mask.shape[1])
    index = torch.where(mask.bool(), torch.arange(keys.groups, dtype=torch.int32, device=mask.device), -1).contiguous()
    return routes.place(index, keys, routes.count(index, keys), None, rows).route_rows


def map_of_chunks(sizes: Tensor, starts: Tensor, tokens: int) -> Tensor:
    """Consecutive chunks of these `sizes` go to the rows from their `starts` on."""
    ends, token = sizes.cumsum(0), torch.arange(tokens, device=sizes.device)
    return (token + (starts + sizes - ends)[torch.bucketize(token, ends[:-1], right=True)]).int()[:, None]


def routes_of(row_map: Tensor, rows: int) -> Tensor:
    """Each row's place in the flattened map, or -1."""
    places = torch.arange(row_map.numel(), dtype=torch.int32, device=row_map.device)
    # The routes that have no row all write to a place before the first.
    return row_map.new_full((rows + 1,), -1).scatter_(0, row_map.flatten().long() + 1, places)[1:]


@operation(lambda x, row_tokens: x.new_empty(row_tokens.shape[0], x.shape[1]))
def _take_routed_rows(x: Tensor, row_tokens: Tensor) -> Tensor:
    return routes.take_rows(QuantizedMatrix(x), row_tokens.contiguous()).data


@operation(lambda rows, row_map, weights: rows.new_empty(row_map.shape[0], rows.shape[1]))
def _sum_routed_rows(rows: Tensor, row_map: Tensor, weights: Tensor | None) -> Tensor:
    return routes.sum_routes(rows, row_map.contiguous(), None if weights is None else weights.contiguous())


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_map: Tensor, row_routes: Tensor) -> Tensor:
        ctx.save_for_backward(row_map)
        return _take_routed_rows(x, row_routes // row_map.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return collect(grad, ctx.saved_tensors[0]), None, None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_map: Tensor, weights: Tensor | None) -> Tensor:
        ctx.count = rows.shape[0]
        ctx.save_for_backward(row_map, weights, rows if weights is not None and weights.requires_grad else None)
        return _sum_routed_rows(rows, row_map, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        row_map, weights, rows = ctx.saved_tensors
        taken = spread(grad, row_map, row_routes := routes_of(row_map, ctx.count))
        if weights is None:
            return taken, None, None
        taken, dweights = taken.to(weights.dtype), None
        if rows is not None:
            dweights = collect((taken * rows).sum(1, keepdim=True), row_map.reshape(-1, 1)).view(weights.shape)
        return (taken * spread_weights(weights, row_map, row_routes)[:, None]).to(grad.dtype), None, dweights


def spread(x: Tensor, row_map: Tensor, row_routes: Tensor) -> Tensor:
    """Each row takes its token's values, or zeros. `row_routes` are the map's `routes_of`."""
    refuse_transforms("a permutation of tokens", x)
    return _Spread.apply(x, row_map, row_routes)


def spread_weights(weights: Tensor, row_map: Tensor, row_routes: Tensor) -> Tensor:
    """As `spread`, for a number on each route."""
    return spread(weights.reshape(-1, 1), row_map.reshape(-1, 1), row_routes).squeeze(1)


def collect(rows: Tensor, row_map: Tensor, weights: Tensor | None = None) -> Tensor:
    """Each token's sum of its rows times their `weights`, in FP32 and in the order of its routes."""
    refuse_transforms("a permutation of tokens", rows, weights)
    weights = None if weights is None else weights.to(torch.promote_types(rows.dtype, torch.float32))
    return _Collect.apply(rows, row_map, weights)
