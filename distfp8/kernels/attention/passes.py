"""How our kernels are told of a task. csrc/attention/api.h has the other side."""

import math
from typing import Any

from distfp8.kernels.attention.task import Task

FORWARD, QUERIES, KEYS = range(3)
_UNBOUNDED = 1 << 29


def visibility_and_dropout(task: Task) -> tuple[tuple[Any, ...], tuple[int, int]]:
    (low, high), packed, softmax = task
    low = -_UNBOUNDED if low is None else max(low, -_UNBOUNDED)
    high = _UNBOUNDED if high is None else min(high, _UNBOUNDED)
    documents: tuple[Any, ...] = (0, None, None, False)
    if packed:
        bounds = packed.cu_queries.contiguous(), packed.cu_keys.contiguous()
        documents = (len(bounds[0]) - 1, *bounds, packed.bottom_right)
    return (low, high, *documents), (softmax.seed, min(math.ceil(softmax.dropout * 2**32), 2**32 - 1))
