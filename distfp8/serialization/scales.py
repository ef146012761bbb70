"""Delayed scaling's state. It differs between ranks, so each saves its own, and another layout gets them merged."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Scales(NamedTuple):
    """One GEMM's. The fields end its keys in a state dict."""

    scale: Tensor
    amax: Tensor
    amax_history: Tensor
    steps: Tensor

    def merged(self, other: "Scales") -> "Scales":
        """As if the two ranks had reduced their amaxes. A scale that was never fitted to an amax does not count."""
        length = max(each.amax_history.shape[1] for each in (self, other))
        ours, theirs = (pad(each.amax_history, (0, length - each.amax_history.shape[1])) for each in (self, other))
        scale = torch.where(ours.any(1), self.scale, other.scale)
        scale = torch.where(theirs.any(1), scale.minimum(other.scale), scale)
        return Scales(scale, self.amax.maximum(other.amax), ours.maximum(theirs), self.steps.maximum(other.steps))


def take_scales(state: dict[str, Any]) -> dict[str, Scales]:
    """Remove the scaling keys from a model's state dict, and return them by their prefix."""
    prefixes = [key.removesuffix("amax_history") for key in state if key.endswith("fp8_amax_history")]
    complete = [prefix for prefix in prefixes if all(prefix + field in state for field in Scales._fields)]
    return {prefix: Scales(*(state.pop(prefix + field) for field in Scales._fields)) for prefix in complete}


def packed(layout: str, scales: dict[str, Scales]) -> tuple[Any, ...]:
    """torch.distributed.checkpoint stores a tuple as one value."""
    return layout, {prefix: tuple(tensor.cpu() for tensor in each) for prefix, each in scales.items()}


def unpacked(ranks: Iterable[tuple[Any, ...]]) -> dict[str, Scales]:
    found: dict[str, Scales] = {}
    for _, scales in ranks:
        for prefix, fields in scales.items():
            found[prefix] = found[prefix].merged(Scales(*fields)) if prefix in found else Scales(*fields)
    return found
