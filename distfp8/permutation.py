"""Transformer Engine's functions that sort tokens by expert, and put them back.

The maps that they return serve only `moe_unpermute`. No sum is atomic, so reruns give the same bits.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8._torch import assert_async
from distfp8.functional.inputs import check_choice, check_sizes, described
from distfp8.functional.routed_rows import (
    check_rows,
    collect,
    map_of_chunks,
    map_of_mask,
    routes_of,
    spread,
    spread_weights,
)

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]

_INTEGERS = (torch.int32, torch.int64)
_MAP_TYPES = ("mask", "index")
_NO_MASK = "routing_map is taken for a mask, but holds more than 0 and 1. For experts' indices, pass map_type='index'."


def _check_routing(inp: Tensor, routing_map: Any, map_type: str) -> None:
    check_rows("inp", inp)
    fits = isinstance(routing_map, Tensor) and routing_map.dim() == 2 and routing_map.shape[1] > 0
    if not fits or routing_map.shape[0] != inp.shape[0] or routing_map.device != inp.device:
        raise ValueError(
            f"routing_map is {described(routing_map)}, but must be [{len(inp)}, 1 or more] on {inp.device}."
        )
    if map_type == "index" and routing_map.dtype not in _INTEGERS:
        raise ValueError(f"With map_type='index', routing_map must be int32 or int64, not {routing_map.dtype}.")
    if map_type == "mask" and routing_map.dtype != torch.bool:
        assert_async(((routing_map == 0) | (routing_map == 1)).all(), _NO_MASK)


def _check_probs(name: str, probs: Any, shape: tuple[int, ...], device: torch.device) -> None:
    if not (isinstance(probs, Tensor) and probs.is_floating_point() and (probs.shape, probs.device) == (shape, device)):
        raise ValueError(f"{name} is {described(probs)}, but must be floating point {list(shape)} on {device}.")


def _integers(name: str, given: Any, size: int | None, device: torch.device) -> Tensor:
    fits = isinstance(given, Tensor) and given.dtype in _INTEGERS and given.dim() == 1 and given.shape[0] > 0
    if not fits or (size is not None and given.shape[0] != size):
        raise ValueError(f"{name} is {described(given)}, but must be int32 or int64 [{size or '1 or more'}].")
    return given.to(device, torch.int64, non_blocking=given.is_cpu)


def _rows_of_mask(routing_map: Tensor, num_out_tokens: Any) -> int:
    """Without the number, it waits for the device."""
    rows = int(num_out_tokens) if isinstance(num_out_tokens, Tensor) else num_out_tokens
    return int(routing_map.count_nonzero()) if rows is None or rows < 0 else rows


def _map_of_index(index: Tensor, rows: int) -> Tensor:
    """By PyTorch's sort, since ours must know the number of experts."""
    routed = index >= 0
    order = index.where(routed, torch.iinfo(index.dtype).max).flatten().argsort(stable=True)
    places = routes_of(order.int(), index.numel()).view(index.shape)
    return places.where(routed & (places < rows), -1)


def _with_probs(inp: Tensor, probs: Tensor, row_map: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    row_routes = routes_of(row_map, rows)
    return spread(inp, row_map, row_routes), spread_weights(probs, row_map, row_routes)


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """A row for each route, by expert and then by token, and the map.

    `routing_map` is a mask of [tokens, experts], or under "index" the experts of [tokens, top_k], where a negative one
    is no route. Routes past `num_out_tokens` are dropped, and rows past the routes are zeros.
    `max_token_num` is unused.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    _check_routing(inp, routing_map, map_type)
    if map_type == "mask":
        row_map = map_of_mask(routing_map, rows := _rows_of_mask(routing_map, num_out_tokens))
    else:
        rows = routing_map.numel() if num_out_tokens is None or num_out_tokens <= 0 else num_out_tokens
        row_map = _map_of_index(routing_map, rows)
    return spread(inp, row_map, routes_of(row_map, rows)), row_map


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """As `moe_permute` under a mask, with each row's entry of `probs` before the map."""
    _check_routing(inp, routing_map, "mask")
    _check_probs("probs", probs, routing_map.shape, inp.device)
    row_map = map_of_mask(routing_map, rows := _rows_of_mask(routing_map, num_out_tokens))
    return *_with_probs(inp, probs, row_map, rows), row_map


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """As `moe_permute_with_probs`, with zeros after each expert's rows up to a multiple of `align_size`.

    After the map come the padding before each expert, or None if there is none at all, and the padded counts. It waits
    for the counts' device.
    """
    _check_routing(inp, routing_map, "mask")
    _check_probs("probs", probs, routing_map.shape, inp.device)
    check_sizes(align_size=align_size)
    counts = _integers("tokens_per_expert", tokens_per_expert, routing_map.shape[1], inp.device)
    assert_async((counts == routing_map.count_nonzero(0)).all(), "tokens_per_expert must count routing_map's routes.")
    routes, rows = torch.stack([tokens_per_expert, tokens_per_expert + -tokens_per_expert % align_size]).sum(1).tolist()
    row_map, padding, offsets = map_of_mask(routing_map, routes), -counts % align_size, None
    if rows != routes:
        offsets = padding.cumsum(0) - padding
        row_map = (row_map + offsets.int()).where(row_map >= 0, -1)
    return *_with_probs(inp, probs, row_map, rows), row_map, offsets, counts + padding


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: torch.Size | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Each token's sum of its rows, times their `merging_probs`, which have the routing map's shape.

    `probs` is their older name. The map knows of any padding, so `pad_offsets` is unused.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    check_rows("inp", inp)
    if probs is not None and merging_probs is not None:
        raise ValueError("probs is the older name of merging_probs. Pass only one of them.")
    is_map = isinstance(row_id_map, Tensor) and row_id_map.dtype == torch.int32 and row_id_map.dim() == 2
    if not is_map or row_id_map.device != inp.device:
        raise ValueError(f"row_id_map is {described(row_id_map)}. Pass the one that moe_permute gave, on {inp.device}.")
    if restore_shape is not None and tuple(restore_shape) != (row_id_map.shape[0], inp.shape[1]):
        raise ValueError(f"restore_shape={list(restore_shape)} must be {[len(row_id_map), inp.shape[1]]}, or None.")
    if (weights := probs if merging_probs is None else merging_probs) is not None:
        _check_probs("merging_probs", weights, row_id_map.shape, inp.device)
    assert_async((row_id_map < inp.shape[0]).all(), "moe_unpermute's inp has fewer rows than moe_permute gave.")
    return collect(inp, row_id_map, weights)


def _map_of_sorted_chunks(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    check_rows("inp", inp)
    sizes = _integers("split_sizes", split_sizes, None, inp.device)
    order = _integers("sorted_index", sorted_index, sizes.shape[0], inp.device)
    chunks, places = order.sort()
    fits = (chunks == torch.arange(order.shape[0], device=inp.device)) & (sizes >= 0) & (sizes.sum() == inp.shape[0])
    assert_async(fits.all(), "split_sizes must add up to the rows of inp, and sorted_index must name each chunk once.")
    return map_of_chunks(sizes, sizes[order].cumsum(0)[places] - sizes, inp.shape[0])


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Cuts the rows into chunks of `split_sizes`, and puts chunk `sorted_index[i]` in place i."""
    row_map = _map_of_sorted_chunks(inp, split_sizes, sorted_index)
    return spread(inp, row_map, routes_of(row_map, inp.shape[0]))


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """As `moe_sort_chunks_by_index`, also for `probs`, one for each row."""
    row_map = _map_of_sorted_chunks(inp, split_sizes, sorted_index)
    _check_probs("probs", probs, inp.shape[:1], inp.device)
    return _with_probs(inp, probs, row_map, inp.shape[0])
