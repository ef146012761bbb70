"""Runs an example as it is, and keeps its gradients and weights: `recording.py FOLDER EXAMPLE [arguments]`.

A loss curve hides most faults. Clipping and Adam hide a gradient's scale as well, so its norm is kept too.
"""

import contextlib
import runpy
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import distfp8 as te
from tests.helpers import error


class Record(NamedTuple):
    """One rank's. The gradients are those of the first step, clipped, and `norm` is theirs before clipping."""

    norm: float
    gradients: dict
    first_weights: dict
    last_weights: dict

    @property
    def changes(self):
        return {name: self.last_weights[name] - weight for name, weight in self.first_weights.items()}


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).to("cpu", copy=True)


def copies(model, of=lambda parameter: parameter):
    return {name: whole(of(p)) for name, p in model.named_parameters() if p.requires_grad}


@contextlib.contextmanager
def recording(folder):
    clip, destroy, first = te.clip_grad_norm_, dist.destroy_process_group, []

    def clip_and_record(model, *args, **kwargs):
        norm = clip(model, *args, **kwargs)
        if not first:
            first.extend([model, float(norm), copies(model, lambda p: p.grad), copies(model)])
        return norm

    def save_and_destroy():
        if first:
            model, *start = first
            torch.save([*start, copies(model)], Path(folder, f"{dist.get_rank()}.pt"))
        destroy()

    with (
        mock.patch.object(te, "clip_grad_norm_", clip_and_record),
        mock.patch.object(dist, "destroy_process_group", save_and_destroy),
    ):
        yield


def records(folder, ranks):
    return [Record(*torch.load(Path(folder, f"{rank}.pt"))) for rank in range(ranks)]


def shard_of(name, full, tp, rank):
    """Of a parameter of train.py's model."""
    if name.endswith("fc1_weight"):
        return torch.cat([half.chunk(tp)[rank] for half in full.chunk(2)])
    if name.endswith("qkv.weight"):
        return full.chunk(tp)[rank]
    return full.chunk(tp, dim=1)[rank] if name.endswith(("proj.weight", "fc2_weight")) else full


def errors(got, want, tp=1, rank=0):
    assert got.keys() == want.keys()
    return {name: error(got[name], shard_of(name, full, tp, rank)) for name, full in want.items()}


def above(limit, errors):
    return {name: value for name, value in errors.items() if not value <= limit}


def assert_follows(parallel, serial, exact, tp=1):
    """`parallel` has a record for each rank. `serial` is one rank's in the same FP8 recipe, and `exact` in BF16.

    Two right results in FP8 differ by as much as either does from the exact one, so that distance is the measure.
    """
    for number, record in enumerate(parallel):
        rank = number % tp
        assert not (wrong := above(0, errors(record.first_weights, serial.first_weights, tp, rank))), wrong
        assert not (wrong := above(0, errors(record.last_weights, parallel[rank].last_weights))), wrong
        assert abs(record.norm / exact.norm - 1) < 0.05, (record.norm, exact.norm)
        ours, theirs = errors(record.gradients, exact.gradients, tp, rank), errors(serial.gradients, exact.gradients)
        assert sum(ours.values()) <= 1.15 * sum(theirs.values()), (ours, theirs)
        # One parameter's error is noisier than the sum, and Adam's steps are noisier than the gradients.
        assert not (wrong := above(1.5, {name: ours[name] / theirs[name] for name in ours})), wrong
        ours, theirs = errors(record.changes, exact.changes, tp, rank), errors(serial.changes, exact.changes)
        assert sum(ours.values()) <= 1.3 * sum(theirs.values()), (ours, theirs)


if __name__ == "__main__":
    folder, sys.argv = sys.argv[1], sys.argv[2:]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    with recording(folder):
        runpy.run_path(sys.argv[0], run_name="__main__")
