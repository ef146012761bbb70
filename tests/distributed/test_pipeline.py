"""Two stages of torch.distributed.pipelining under delayed scaling, against one rank."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.recipe import DelayedScaling
from tests.helpers import error
from tests.quantization.model import all_same, randn, snapshot

MICROBATCHES = 4


class Recomputed(te.LayerNormMLP):
    def forward(self, x):
        return x + checkpoint(super().forward, x, use_reentrant=False)


def stages(device, bound):
    """They differ in their layers, so an amax reduction over all ranks could not pair them."""
    torch.manual_seed(0)
    if bound:
        model = nn.Sequential(nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)), nn.Linear(16, 8))
        return te.convert(model.to(device), DelayedScaling())
    last = nn.Sequential(Recomputed(16, 32, device=device), te.Linear(16, 8, device=device))
    return nn.Sequential(te.Linear(16, 16, device=device), last)


def loss_of(y, target):
    return (y - target).square().sum()


def train(model, step, bound, mesh=None):
    optimizer, norms, losses = torch.optim.SGD(model.parameters(), 0.05), [], []
    for _ in range(4):
        optimizer.zero_grad()
        with nullcontext() if bound else te.autocast(recipe=DelayedScaling()):
            losses.append(sum(loss.item() for loss in step()))
        norms.append(te.clip_grad_norm_(model, 1e9, mesh))
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
    return torch.stack(norms), losses


def against_one_rank(group, device, schedule, bound):
    def piped():
        arguments = {"target": target, "losses": (losses := [])} if rank else {}
        pipeline.step(*(() if rank else (x,)), **arguments)
        return losses if rank else []

    def serial():
        losses = [loss_of(whole(a), b) for a, b in zip(x.chunk(MICROBATCHES), target.chunk(MICROBATCHES))]
        for loss in losses:
            loss.backward()
        return losses

    rank, x, target = group.rank(), randn(24, 16, device=device, seed=0), randn(24, 8, device=device, seed=1)
    whole, own = stages(device, bound), stages(device, bound)[rank]
    stage = PipelineStage(own, rank, 2, x.device, group=group)
    pipeline = schedule(stage, MICROBATCHES, loss_of, scale_grads=False)
    norms, losses = train(own, piped, bound, DeviceMesh.from_group(group, device, mesh_dim_names=("pp",)))
    state = snapshot(own)
    want_norms, want_losses = train(whole, serial, bound)
    assert not rank or losses[-1] < losses[0]
    if bound and schedule is Schedule1F1B:  # each backward ends a step of scaling, so the scales are newer
        return error(norms, want_norms) < 0.05 and max(map(error, own.parameters(), whole[rank].parameters())) < 0.05
    same = all_same(state, whole[rank].state_dict())
    return same and error(norms, want_norms) < 1e-6 and (not rank or losses == want_losses)


@pytest.mark.parametrize("bound", [False, True], ids=["autocast", "converted"])
@pytest.mark.parametrize("schedule", [Schedule1F1B, ScheduleGPipe])
def test_weights_scales_and_norms_match_one_ranks(ranks, schedule, bound):
    assert all(ranks.run(2, against_one_rank, schedule, bound))
