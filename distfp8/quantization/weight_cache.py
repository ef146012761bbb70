"""The cast weight that a first microbatch keeps for the later ones, for as long as the weight stays as it was."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfp8.kernels.library import ORDINARY, operation
from distfp8.kernels.prologue import PLAIN, Source
from distfp8.kernels.quantize import empty_quantized
from distfp8.quantization import recompute
from distfp8.quantization.cast import cast
from distfp8.quantization.slots import WEIGHT, Slot, capturing, table
from distfp8.quantization.specs import parse_spec

_Some = Tensor | None
_Four = tuple[_Some, _Some, _Some, _Some]


class _Cached(NamedTuple):
    how: tuple[Any, ...]
    planes: _Four
    stamp: list[Any]


class _OptimizerSteps:
    """Fused optimizers, and trainers that copy master weights through `.data`, leave no mark on a weight."""

    def __init__(self) -> None:
        self._count, self._stepped = 0, False
        register_optimizer_step_post_hook(self._note)

    def _note(self, *_: object) -> None:
        self._stepped = True  # a count that was read here would have a compiled optimizer recompile at each step

    def count(self) -> int:
        """It has grown if any optimizer has stepped since the last call."""
        self._count, self._stepped = self._count + self._stepped, False
        return self._count


_optimizer_steps = functools.cache(_OptimizerSteps)


def stamp_of(weights: Iterable[Tensor]) -> list[Any]:
    """It differs after any change that shows without reading the values. An address could be reused; a weak reference
    cannot."""
    marks = [
        (weakref.ref(each.untyped_storage()), each.storage_offset(), each.is_inference() or each._version)
        for each in weights
    ]
    return [_optimizer_steps().count(), *marks]


def _stamp(slot: Slot, weight: Tensor) -> list[Any] | None:
    """None where the weight is made from shards, whose changes show nowhere."""
    layer = None if slot.layer is None else slot.layer()
    if layer is None:
        return stamp_of((weight,))
    parts = [layer._parameters.get(name, weight) for name in slot.parameter_names]
    if layer._is_fsdp_managed_module or any(type(part) not in ORDINARY for part in parts):
        return None
    return stamp_of(parts if len(parts) > 1 else (weight,))


def cached_weight(weight: Tensor, spec: str, slots: Tensor, delayed: bool, trains: bool, first: bool) -> _Four:
    """The first four fields of `Quantized`. Those that a `first` microbatch kept serve if they were cast alike, and are
    replaced if the weight has changed. A recompute takes what its forward took."""
    slot = table.slots[int(slots) + WEIGHT]
    # A graph must not keep the address of an eager call's planes, nor an eager call read those of a graph.
    how = (spec, delayed, trains, weight.device, weight.shape, torch.is_inference_mode_enabled(), capturing())
    stamp, keeps = _stamp(slot, weight), first
    if not first and slot.cache is not None and slot.cache.how == how:
        if slot.cache.stamp == stamp or recompute.in_backward():
            return slot.cache.planes
        keeps = True
    if keeps:
        slot.cache = None  # so that its memory can serve again
    scaled: Any = (slots if delayed else None, WEIGHT, trains, None, None, None)
    planes = cast(weight, PLAIN, 0, 0.0, (), spec, True, trains, False, *scaled)[:4]
    if keeps and stamp is not None:
        slot.cache = _Cached(how, planes, stamp)
    return planes


@operation(lambda w, spec, _s, _d, trains, _f: tuple(empty_quantized(Source(w), *parse_spec(spec), True, trains))[:4])
def copy_cached_weight(weight: Tensor, spec: str, slots: Tensor, delayed: bool, trains: bool, first: bool) -> _Four:
    """For a compiled graph, which may reuse the memory of an operation's results."""
    kept: Any = cached_weight(weight, spec, slots, delayed, trains, first)
    return tuple(None if tensor is None else tensor.clone() for tensor in kept)  # type: ignore[return-value]
