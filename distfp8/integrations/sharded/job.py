"""A whole job's checkpoint: its sections, and the steps of a load, which all ranks pass or fail together."""

import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.checkpoint._traverse import set_element

from distfp8.integrations.sharded.model import ModelState
from distfp8.integrations.sharded.optimizer import OptimizerState
from distfp8.integrations.sharded.reader import Reader
from distfp8.integrations.sharded.scales import Scales, packed, unpacked

T = TypeVar("T")

_VERSION, _VERSION_KEY = 1, "distfp8.version"
_SECTIONS = ("distfp8", "model", "optimizer")


def _rank() -> str:
    return str(dist.get_rank() if dist.is_initialized() else 0)


@torch.no_grad()
def collect(model: Any, optimizer: Any) -> dict[str, Any]:
    weights = ModelState(model)
    state = {"model": weights.entries()}
    if optimizer is not None:
        state["optimizer"] = OptimizerState(optimizer, weights).entries()
    state["distfp8"] = {"version": _VERSION, "scaling": {_rank(): packed(weights.layout(), weights.scales)}}
    return state


class _Match(NamedTuple):
    """One rank's, with the checkpoint."""

    rank: str
    same_layout: bool
    taken: set[str]
    missing: set[str]


class _Load:
    def match(self, folder: str | os.PathLike[str], model: Any, optimizer: Any) -> _Match:
        self.reader = reader = Reader(folder)
        if _VERSION_KEY in reader.entries and (version := reader.value(_VERSION_KEY)) != _VERSION:
            raise ValueError(f"{folder} has version {version!r} of the format, and this distfp8 reads {_VERSION}.")
        self.model = ModelState(model)
        self.optimizer = OptimizerState(optimizer, self.model)
        self.scaling = {str(entry.path[-1]): key for key, entry in reader.under("distfp8", "scaling").items()}
        same_layout = _rank() in self.scaling and reader.value(self.scaling[_rank()])[0] == self.model.layout()
        taken, missing = (a | b for a, b in zip(self.model.match(reader), self.optimizer.match(reader)))
        if optimizer is None:
            taken |= reader.under("optimizer").keys()
        self.extras: dict[str, Any] = {}
        for key, entry in reader.entries.items():
            if entry.path[0] not in _SECTIONS:
                set_element(self.extras, entry.path, reader.value(key))
        return _Match(_rank(), same_layout, taken, missing)

    def unexpected(self, matches: list[_Match]) -> set[str]:
        saved = self.reader.under("model").keys() | self.reader.under("optimizer").keys()
        return saved.difference(*(match.taken for match in matches))

    def _scales(self, matches: list[_Match]) -> dict[str, Scales]:
        """All ranks choose alike, since those that gather each other's tensors must cast them under one scale."""
        same = all(match.same_layout for match in matches) and {match.rank for match in matches} == set(self.scaling)
        return unpacked(self.reader.value(key) for key in ([self.scaling[_rank()]] if same else self.scaling.values()))

    def read(self, matches: list[_Match]) -> None:
        self.model.load(self.reader, self._scales(matches))
        self.optimizer.load(self.reader)


def _together(step: Callable[[], T], group: dist.ProcessGroup | None) -> list[T]:
    """Every rank's result. If the step fails on one rank, it raises on all."""
    if not dist.is_initialized():
        return [step()]
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    try:
        result = step()
    except Exception as error:
        dist.all_gather_object(outcomes, (None, f"Rank {_rank()} could not load the checkpoint: {error}"), group)
        raise
    dist.all_gather_object(outcomes, (result, None), group)
    if failures := [failure for _, failure in outcomes if failure is not None]:
        raise ValueError(failures[0])
    return [result for result, _ in outcomes]


def _listed(keys: set[str]) -> str:
    return ", ".join(sorted(keys)[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


@torch.no_grad()
def restore(
    folder: str | os.PathLike[str], model: Any, optimizer: Any, strict: bool, group: dist.ProcessGroup | None
) -> dict[str, Any]:
    load = _Load()
    matches = _together(lambda: load.match(folder, model, optimizer), group)
    missing, unexpected = set[str]().union(*(match.missing for match in matches)), load.unexpected(matches)
    faults = [f"lacks {_listed(missing)}"] if missing else []
    faults += [f"has {_listed(unexpected)}, which no rank takes"] if unexpected else []
    if faults and strict:
        raise ValueError(f"{folder} {'; and it '.join(faults)}. Nothing was loaded. strict=False loads the rest.")
    if faults:
        warnings.warn(f"{folder} {'; and it '.join(faults)}.", stacklevel=4)
    _together(lambda: load.read(matches), group)
    return load.extras
