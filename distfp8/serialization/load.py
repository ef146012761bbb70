"""The steps of a load. Nothing is changed until every rank has read and checked all that it needs."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from distfp8._torch import set_nested
from distfp8.distributed.together import Ranks, listed
from distfp8.serialization.model import ModelState, merged_scales
from distfp8.serialization.optimizer import OptimizerState
from distfp8.serialization.reader import Reader
from distfp8.serialization.save import SECTIONS, VERSION, finish_background

_VERSION_KEY = "distfp8.version"


class _Load:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.rank = ranks, str(ranks.name)

    def open(self, folder: str | os.PathLike[str], model: Any, optimizer: Any) -> tuple[str | None, bytes]:
        """This rank if it has the groups that it saved under, and what tells this save from another."""
        self.reader = reader = Reader(folder)
        stamps = sorted(reader.under("distfp8", "stamp"))
        for key in stamps[self.ranks.rank :: self.ranks.size]:
            reader.value(key)
        if _VERSION_KEY in reader.entries and (version := reader.value(_VERSION_KEY)) != VERSION:
            raise ValueError(f"{folder} has version {version!r} of the format, and this distfp8 reads {VERSION}.")
        self.model = ModelState(model)
        self.optimizer, self.has_optimizer = OptimizerState(optimizer, self.model), optimizer is not None
        self.scaling = {str(entry.path[-1]): key for key, entry in reader.under("distfp8", "scaling").items()}
        same = self.rank in self.scaling and reader.value(self.scaling[self.rank])[0] == self.model.layout()
        return self.rank if same else None, reader.digest

    def same_layout(self, reports: list[tuple[str | None, bytes]]) -> list[bool]:
        """All ranks choose alike, since those that gather each other's tensors must cast them under one scale."""
        if len({digest for _, digest in reports}) > 1:
            raise ValueError(
                f"The ranks found different saves in {self.reader.folder}. Give all of them one folder, to which no "
                "other job is saving. A rank that is to load another passes a process_group of its own."
            )
        return [{rank for rank, _ in reports} == set(self.scaling)] * len(reports)

    def match(self, same_layout: bool) -> tuple[set[str], ...]:
        """The keys that this rank takes, those that it misses, and those of which it cannot tell its own version."""
        reader = self.reader
        if same_layout:
            reader.prefer(self.rank)
        taken, missing = (a | b for a, b in zip(self.model.match(reader), self.optimizer.match(reader)))
        contested = {str(entry.path[-1]) for entry in reader.under("distfp8", "own").values()}
        weights = {f"model.{name}" for name in self.model.values.keys() - self.model.buffers()}
        ambiguous = set() if same_layout else {key for key in contested & weights if reader.entries[key].shape}
        return taken if self.has_optimizer else taken | reader.under("optimizer").keys(), missing, ambiguous

    def faults(self, matches: list[tuple[set[str], ...]]) -> list[str]:
        taken, missing, ambiguous = (set[str]().union(*keys) for keys in zip(*matches))
        unexpected = (self.reader.under("model").keys() | self.reader.under("optimizer").keys()) - taken
        faults = [f"lacks {listed(missing)}"] if missing else []
        faults += [f"has {listed(unexpected)}, which no rank takes"] if unexpected else []
        if ambiguous:
            faults.append(
                f"has several versions of {listed(ambiguous)}, from pipeline stages with equal names or replicas that "
                "differed. Under the layout that saved them each rank gets its own, and under another the lowest rank's"
            )
        return ["; and it ".join(faults)] * len(matches)

    def verify(self, same_layout: bool) -> None:
        reader = self.reader
        self.model.verify(reader)
        self.optimizer.verify(reader)
        keys = [self.scaling[self.rank]] if same_layout else self.scaling.values()
        self.scales = merged_scales(reader.value(key) for key in keys)
        self.extras: dict[str, Any] = {}
        for key, entry in reader.entries.items():
            if entry.path[0] not in SECTIONS:
                set_nested(self.extras, entry.path, reader.value(key))

    def read(self) -> None:
        self.model.load(self.reader, self.scales)
        self.optimizer.load(self.reader)


@torch.no_grad()
def load_sharded_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    strict: bool = True,
    process_group: dist.ProcessGroup | None = None,
) -> dict[str, Any]:
    """Load a checkpoint that was saved under any layout, and return its extra entries.

    Collective over `process_group`, by default all ranks. No code in the files runs. A key that the checkpoint
    lacks, or that no rank takes, is an error, or with `strict=False` a warning. A refused load changes nothing.
    """
    finish_background()
    ranks = Ranks(process_group, "load the checkpoint")
    load = _Load(ranks)
    same_layout = ranks.run(lambda: load.open(folder, model, optimizer), load.same_layout)
    faults = ranks.run(lambda: load.match(same_layout), load.faults)
    if faults and strict:
        raise ValueError(f"{folder} {faults}. Nothing was loaded. strict=False loads what it can.")
    if faults:
        warnings.warn(f"{folder} {faults}.", stacklevel=3)
    ranks.run(lambda: load.verify(same_layout), list)
    ranks.run(load.read, list)
    return load.extras
