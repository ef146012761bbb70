"""Remembers which tensors a layout has split, so that attention never takes them for tokens in another order.

Such a tensor, or a view of it, names its layout. What is computed from it cannot, so a layout also counts as waiting
from when it splits a tensor until attention runs with it. Nothing here keeps a tensor or a waiting layout alive.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from distfp8._torch import base_of
from distfp8.context_parallel.placement import Placement


class ByIdentity(dict[int, tuple[weakref.ref[Any], Any]]):
    """A value for each living object. It is a plain dict to whoever asks whether it is empty."""

    def put(self, owner: object, value: Any) -> None:
        key = id(owner)
        self[key] = weakref.ref(owner, lambda _: self.pop(key, None)), value


held = ByIdentity()  # by tensor, its layout
waiting = ByIdentity()  # by a layout or one of its shards, a weak reference to the layout
usual = ByIdentity()  # as `held`, for layouts that attention assumes where it is given none
untraced = ByIdentity()  # the latest attention's layout, if autograd was off and nothing has been unsharded since
counting_tables = ByIdentity()  # rotary tables that count positions from 0


def note_shard(shard: Tensor, layout: Any) -> None:
    held.put(shard, layout)
    for owner in (shard,) if layout._attended else (shard, layout):
        waiting.put(owner, weakref.ref(layout))


def note_attention(placement: Placement) -> None:
    for key, (_, reference) in list(waiting.items()):
        if (layout := reference()) is not None and layout._placement.summary == placement.summary:
            layout._attended = True
            waiting.pop(key, None)


def layout_of(tensor: Tensor, among: ByIdentity = held) -> Any:
    entry = among.get(id(tensor)) or among.get(id(base_of(tensor)))
    return None if entry is None else entry[1]


def waiting_layouts() -> list[Any]:
    return [layout for _, reference in list(waiting.values()) if (layout := reference()) is not None]


def untraced_layouts() -> list[Any]:
    return [layout for reference, _ in list(untraced.values()) if (layout := reference()) is not None]


def find_waiting(fits: Callable[[Any], bool], layouts: Callable[[], list[Any]] = waiting_layouts) -> Any:
    """One that only the garbage collector has yet to free does not count."""
    if any(map(fits, layouts())):
        gc.collect()
    return next(filter(fits, layouts()), None)
