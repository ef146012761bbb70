"""What training scripts hand to a sharded checkpoint, and from which ranks."""

from collections import Counter
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.fsdp import fully_shard

import distfp8 as te
from distfp8.distributed import together
from tests.helpers import same_bits


def alone(group, device, folder, caller):
    model = nn.Linear(4, 4, device=device)
    te.save_sharded_checkpoint(folder, model, extra={"step": 1}, process_group=group)
    dist.barrier(group)
    if device == "cuda":
        torch.cuda.synchronize()
    store, timeout = group.get_group_store(), group._get_backend(torch.device(device)).options._timeout
    if dist.get_rank(group) == caller:
        _set_pg_timeout(timedelta(seconds=0.05), group)
        for call in (te.save_sharded_checkpoint, te.load_sharded_checkpoint):
            with pytest.raises(TimeoutError, match=rf"Ranks \[{1 - caller}\] did not come .* Every rank of"):
                call(folder, model, process_group=group)
        _set_pg_timeout(timeout, group)
        store.set(str(folder), "")
    store.wait([str(folder)])
    return te.load_sharded_checkpoint(folder, model, process_group=group)


@pytest.mark.parametrize("caller", [0, 1])
def test_a_rank_that_calls_alone_is_told_and_the_job_can_go_on(ranks, tmp_path, caller):
    assert ranks.run(2, alone, tmp_path, caller) == [{"step": 1}] * 2


def late(group, device, folder):
    store, told = group.get_group_store(), str(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UB_TIMEOUT", "0.001")
        patch.setattr(together, "_QUIET", 0.01)
        patch.setattr(together, "notice", lambda message: store.set(told, message))
        if dist.get_rank(group):
            assert b"rank 0 is waiting" in store.get(told)
        te.save_sharded_checkpoint(folder, nn.Linear(4, 4, device=device), extra={"step": 1}, process_group=group)
    return te.load_sharded_checkpoint(folder, nn.Linear(4, 4, device=device), process_group=group)


def test_a_late_rank_is_waited_for_after_a_notice(ranks, tmp_path):
    assert ranks.run(2, late, tmp_path) == [{"step": 1}] * 2


def test_numpy_scalars_and_the_version_come_back_plain(tmp_path):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(np.float64(0.5), np.float64(0.75)))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, np.cos)
    given = {"v": torch.__version__, "n": [np.float32(1.5), (np.bool_(True),), Counter(np.arange(2))]}
    te.save_sharded_checkpoint(tmp_path, model, optimizer, given | {"schedule": schedule, "copy": model})
    extra = te.load_sharded_checkpoint(tmp_path, model, optimizer)
    assert extra["schedule"] == schedule.state_dict() and extra["v"] == torch.__version__
    assert repr(extra["n"]) == repr([1.5, (True,), Counter([0, 1])])
    assert extra["copy"]._metadata == model.state_dict()._metadata


def zero(group, device, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build(sharded):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).to(device)
        first, *others = model.parameters()
        groups = [{"params": [first]}, {"params": others}]  # one rank has no share of the first
        if sharded:
            return model, ZeroRedundancyOptimizer(groups, torch.optim.AdamW, group, lr=0.1)
        return model, torch.optim.AdamW(groups, lr=0.1)

    def train(model, optimizer):
        for _ in range(2):
            model(torch.eye(8, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            for each in optimizer.param_groups:
                each["lr"] /= 2
        return [each["lr"] for each in optimizer.param_groups], model.state_dict()

    train(*(job := build(True)))
    te.save_sharded_checkpoint(folder, *job, process_group=group)
    want = train(*job)
    for sharded in (True, False):
        te.load_sharded_checkpoint(folder, *(job := build(sharded)), process_group=group)
        torch.testing.assert_close(train(*job), want)


def test_a_zero_redundancy_optimizer_resumes_also_as_a_plain_one(ranks, tmp_path):
    ranks.run(2, zero, tmp_path)


def second_model(group, device, folder):
    def build():
        mesh = DeviceMesh.from_group(group, device)
        return nn.ModuleDict({name: fully_shard(nn.Linear(4, 4, device=device), mesh=mesh) for name in ("a", "ema")})

    saved, loaded = build(), build()
    te.save_sharded_checkpoint(folder, saved, process_group=group)
    te.load_sharded_checkpoint(folder, loaded, process_group=group)
    assert all(same_bits(a.to_local(), b.to_local()) for a, b in zip(saved.parameters(), loaded.parameters()))


def test_a_second_sharded_model_is_saved_beside_the_first(ranks, tmp_path):
    ranks.run(2, second_model, tmp_path)
