"""The order in which our kernels' blocks take their tiles: `WorkOrder` in csrc/attention/api.h."""

import math
from typing import NamedTuple

from torch import Tensor

from distfp8 import settings
from distfp8.kernels.attention.task import Task

_TILE, _SMS = 128, 132
_L2_BYTES = 40 << 20


class WorkOrder(NamedTuple):
    section: int
    last_section: int
    sm_margin: int
    repeatable: bool


def _longest(x: Tensor, given: int) -> int:
    return min(x.shape[1], given or x.shape[1])


def _order(rows: int, longest: int, least: int, most: float = math.inf) -> WorkOrder:
    """A small section keeps a document's tiles close in time. The last has enough short tiles to even out its long
    ones."""
    section = max(least, _SMS // 2 * _TILE // longest)
    last = max(section, math.ceil(min(most, 3 * _SMS * _TILE / rows)))
    return WorkOrder(section, last, settings.EXT_MARGIN_SM(), settings.deterministic())


def by_queries(q: Tensor, k: Tensor, task: Task) -> WorkOrder:
    return _order(q.shape[1], _longest(q, task.packed.longest_query if task.packed else 0), q.shape[2] // k.shape[2])


def by_keys(k: Tensor, task: Task, least: int, most: float = math.inf) -> WorkOrder:
    return _order(k.shape[1], _longest(k, task.packed.longest_key if task.packed else 0), least, most)


def with_shared_keys(q: Tensor, k: Tensor, v: Tensor, task: Task) -> tuple[int, WorkOrder]:
    """For the 16-bit backward: how many query heads a block of keys takes in turn, and the order.

    All those of a key head spare a sum afterwards. But they leave fewer tiles to deal out, and more to hold in L2,
    above all under a window, where no two blocks start at the same queries.
    """
    (batch, _, heads, channels), group = q.shape, q.shape[2] // k.shape[2]
    queries = _longest(q, task.packed.longest_query if task.packed else 0)
    in_l2 = _L2_BYTES / (queries * (6 * channels + 2 * v.shape[3]))  # heads of q, of the gradient and of dq
    most = min(in_l2 / 10, batch * heads * k.shape[1] / (3 * _SMS * _TILE)) if task.band.low is None else 1
    together = max([n for n in range(1, group + 1) if group % n == 0 and n <= max(1, most)])
    return together, by_keys(k, task, 2, in_l2 / together)
