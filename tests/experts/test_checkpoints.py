"""Checkpoints of experts, saved under one layout and loaded under another."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import distfp8 as te
from distfp8.optimizers import FusedAdam
from distfp8.recipe import DelayedScaling
from tests.experts.training import Layout, assert_matches, built, loss_of, shard

# Each with whether FSDP2 shards it.
LAYOUTS = [
    (Layout(ep=2), False),
    (Layout(ep=4), True),
    (Layout(2, 1, 2, True, True), True),
    (Layout(), True),
    (Layout(ep=2), True),
    (Layout(2, 1, 1, True), False),
]


def job(device, layout, sharded, kind, seed):
    model, mesh = built(device, layout, seed, torch.float32)
    model = shard(model, mesh) if sharded else model
    return model, kind(model.parameters(), 1e-2), mesh


def step(model, optimizer, mesh, number):
    with te.autocast(recipe=DelayedScaling()):
        loss = loss_of(model, number, mesh)
    loss.backward()
    te.sync_gradients(model, mesh)
    optimizer.step()
    optimizer.zero_grad()


def scales_of(model):
    return {key: each.cpu() for key, each in model.experts.state_dict().items() if "fp8_" in key}


def assert_same_state(ours, theirs):
    (model, optimizer, _), (whole, whole_optimizer, _) = ours, theirs
    assert_matches(model, whole, limit=0)
    states = {**optimizer.state, **whole_optimizer.state}
    for name in ("exp_avg", "exp_avg_sq"):
        assert_matches(model, whole, lambda parameter, name=name: states[parameter][name], 0)


def moves(_group, device, folder, saving, loading, kind, by_torch):
    saved = job(device, *saving, kind, 0)
    for number in range(2):
        step(*saved, number)
    if by_torch:
        dcp.save(te.sharded_state_dict(*saved[:2]), checkpoint_id=folder)
    else:
        te.save_sharded_checkpoint(folder, *saved[:2])
    whole, moved, resumed = (job(device, *each, kind, 1) for each in ((None, False), loading, saving))
    for each in (whole, moved, resumed):
        te.load_sharded_checkpoint(folder, *each[:2])
    for each in (saved, moved, resumed):
        assert_same_state(each, whole)
    own = scales_of(saved[0])
    dist.all_gather_object(everyones := [None] * 4, own)
    for key in ("fc1_fp8_amax_history", "fc2_fp8_amax_history"):
        largest = torch.stack([each[key] for each in everyones]).amax(0)
        assert largest.any()
        for (model, _, _), layout in ((whole, Layout()), (moved, loading[0])):
            assert torch.equal(scales_of(model)[key], own[key] if layout == saving[0] else largest)
    for each in (saved, moved, resumed):
        step(*each, 2)
    for ours, theirs in zip(resumed[0].parameters(), saved[0].parameters()):
        assert torch.equal(ours, theirs)


def gathers(_group, device, folder):
    (model, _), (whole, _) = built(device, Layout(ep=2)), built(device, seed=1)
    te.save_sharded_checkpoint(folder, model.experts)
    te.load_sharded_checkpoint(folder, whole.experts)
    assert_matches(model.experts, whole.experts, limit=0)


def test_spread_experts_load_whole(ranks, tmp_path):
    ranks.run(4, gathers, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "by_torch"), [(FusedAdam, False), (torch.optim.AdamW, True)])
@pytest.mark.parametrize("first", range(len(LAYOUTS)))
def test_a_checkpoint_loads_under_any_layout(ranks, tmp_path, first, kind, by_torch):
    ranks.run(4, moves, tmp_path, LAYOUTS[first], LAYOUTS[first - 1 - by_torch], kind, by_torch)


def plain_state_dicts(_group, device, folder, sharded):
    model, _, mesh = job(device, Layout(ep=2), sharded, torch.optim.SGD, 0)
    state = model.state_dict()
    assert state["experts.ep_shard"].tolist() == [mesh.get_local_rank("ep"), 2]
    model.load_state_dict(state)
    with pytest.raises(dcp.CheckpointException, match="ep_shard differs between ranks"):
        dcp.save(state, checkpoint_id=folder)
    torch.save(state["experts.ep_shard"], file := io.BytesIO())
    dist.all_gather_object(files := [None] * 4, file.getvalue())
    state["experts.ep_shard"] = torch.load(io.BytesIO(files[dist.get_rank() ^ 1]), weights_only=True)
    with pytest.raises(ValueError, match=r"ep_shard says .*expert-parallel rank"):
        model.load_state_dict(state, strict=False)
    assert "experts.ep_shard" not in built(device, Layout())[0].state_dict()


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_a_ranks_state_dict_passes_for_no_others(ranks, tmp_path, sharded):
    ranks.run(4, plain_state_dicts, tmp_path, sharded)
