"""The cast weight that a first microbatch keeps for the later ones, for as long as the weight stays as it was."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfp8 import _torch
from distfp8.kernels.library import ORDINARY
from distfp8.quantization import recompute
from distfp8.quantization.cast import CURRENT, Scale, begin
from distfp8.quantization.slots import WEIGHT, Slot, capturing
from distfp8.quantization.weight import Casts, Weight, WeightConfig
from userbuffers import plan


class _Cached(NamedTuple):
    how: tuple[Any, ...]
    casts: Casts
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
        (weakref.ref(each.untyped_storage()), each.storage_offset(), each.is_inference() or _torch.version_of(each))
        for each in weights
    ]
    return [_optimizer_steps().count(), *marks]


def _stamp(slot: Slot, parts: tuple[Tensor, ...]) -> list[Any] | None:
    """None where the weight is made from shards, whose changes show nowhere."""
    if (layer := None if slot.layer is None else slot.layer()) is not None:
        held = [layer._parameters.get(name, parts[0]) for name in slot.parameter_names]
        if layer._is_fsdp_managed_module or any(type(part) not in ORDINARY for part in held):
            return None
    return stamp_of(parts)


def _cast(call: tuple[WeightConfig, bool], tensors: Any) -> Casts:
    """The pass. Its tensors are the weight's parts, and then a `Scale`."""
    (config, columnwise), count = call, len(call[0].rows)
    return Weight(config, tensors[:count], None).casts(columnwise, Scale(*tensors[count:]))


def cached_casts(weight: Weight, slots: tuple[Slot, ...], trains: bool, first: bool) -> Casts:
    """Those that a `first` microbatch kept serve if they were cast alike, and are replaced if the weight has changed.
    A recompute takes what its forward took."""
    slot, config, device = slots[WEIGHT], weight.config, weight.parts[0].device
    assert config.precision is not None
    # A graph must not keep the address of an eager call's casts, nor an eager call read those of a graph.
    context = torch.is_inference_mode_enabled(), capturing()
    quantizer, delayed = config.precision.quantizers[WEIGHT], config.precision.delayed
    how = quantizer, delayed, trains, device, config.rows, config.columns, context
    stamp, keeps = _stamp(slot, weight.parts), first
    if not first and slot.cache is not None and slot.cache.how == how:
        if slot.cache.stamp == stamp or recompute.in_backward():
            return slot.cache.casts
        keeps = True
    if keeps:
        slot.cache = None  # so that its memory can serve again
    scale = begin(slots, WEIGHT, device, trains) if delayed else CURRENT
    casts = Casts(*plan.run(_cast, (config, trains), weight.parts + scale))
    if keeps and stamp is not None:
        slot.cache = _Cached(how, casts, stamp)
    return casts
