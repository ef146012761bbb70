"""How much room one call's tokens take on their way to the experts, and on this rank's."""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.kernels.routes import MOST_PARTS, Counted, Keys, count
from distfp8.quantization.slots import capturing
from userbuffers import plan
from userbuffers.workspace import Workspace

_PART_ROWS = 512  # for each expert. With fewer, a GEMM loses more to its last tiles than overlap gains
_STEPS = 16  # sizes from one power of two to the next. Each new one costs a plan


class Sizes(NamedTuple):
    slot: int  # tokens that a rank sends to another, at most
    rows: int  # routes that lead to this rank, at most
    parts: int  # in which the forward takes the ranks' tokens


def to_ranks(experts: int, ranks: int) -> Keys:
    """Each rank has so many experts. A token goes to it once, however many of them it has chosen."""
    return Keys(ranks, span=experts, distinct=True)


def _rounded(size: float) -> int:
    step = max(16, 2 ** int(size).bit_length() // (2 * _STEPS))
    return max(1, math.ceil(size / step)) * step


def _parts(routes: float, experts: int, ranks: int) -> int:
    return max(1, min(int(routes) // (experts * _PART_ROWS), ranks, MOST_PARTS))


def _count(keys: Keys, tensors: tuple[Tensor]) -> tuple[Any, ...]:
    """The tokens for each rank, and then the routes."""
    return *count(tensors[0], keys), count(tensors[0], keys._replace(distinct=False)).counts


def start_counting(
    index: Tensor, experts: int, workspace: Workspace, capacity: float | None, most_tokens: int
) -> tuple[Counted, Callable[[], Sizes]]:
    """The function is collective, and without a `capacity` it waits for the counts: queue other work first."""
    ranks, (*counted, routes) = workspace.size, plan.run(_count, to_ranks(experts, workspace.size), (index,))
    if capacity is not None:
        mean = most_tokens * index.shape[1]
        slot = _rounded(min(most_tokens, capacity * max(1, mean) / ranks))
        rows = _rounded(min(ranks * slot * index.shape[1], capacity * max(1, mean)))
        return Counted(*counted), lambda: Sizes(slot, rows, _parts(mean, experts, ranks))
    if capturing():
        raise RuntimeError(
            "A CUDA graph cannot size the experts' buffers by their counts. Give the experts a `capacity`: math.inf "
            "for room for any routing, or a multiple of the mean load."
        )
    counts = torch.cat([counted[0], routes]).to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(index.device).record_event() if index.is_cuda else None

    def finish() -> Sizes:
        if copied is not None:
            copied.synchronize()
        own, message = counts.view(-1).tolist(), struct.Struct(f"{1 + ranks}i")
        heard = workspace.channel.all_gather(message.pack(max(own[:ranks]), *own[ranks:]))
        slots, *loads = zip(*map(message.unpack, heard))
        parts = _parts(sum(map(sum, loads)) / ranks, experts, ranks)
        return Sizes(_rounded(max(slots)), _rounded(sum(loads[workspace.rank])), parts)

    return Counted(*counted), finish
