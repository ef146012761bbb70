"""Steps of a model whose experts are spread, without a wrapper, beside one rank that has everyone's tokens."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import distfp8 as te
from distfp8.module.spread import spread
from distfp8.recipe import DelayedScaling
from tests.experts.training import (
    Layout,
    assert_matches,
    assert_trains_alike,
    built,
    gradient,
    loss_of,
    mesh_of,
    shard,
)
from tests.helpers import error
from tests.jobs import run_job, values

LAYOUTS = [
    Layout(ep=4),
    Layout(cp=2, ep=2),
    Layout(cp=2, ep=4),
    Layout(cp=4, ep=2),
    *(Layout(2, 1, 2, split, sequence) for split in (False, True) for sequence in (False, True)),
    Layout(2, 2, 2, True, True),
    Layout(2, 1, 1, True, True),
]


def everyones(value, group=None):
    dist.all_gather_object(found := [None] * dist.get_world_size(group), value, group)
    return found


def groups_of(rows):
    return dist.new_subgroups_by_enumeration(rows)[0]


def arranged(_group, _device):
    for sizes, ep, copies in [
        ((1, 1, 1), [[0], [1], [2], [3]], [[0, 1, 2, 3]]),
        ((1, 2, 1), [[0], [1], [2], [3]], [[0, 1, 2, 3]]),
        ((1, 1, 2), [[0, 1], [2, 3]], [[0, 2], [1, 3]]),
        ((2, 1, 2), [[0, 2], [1, 3]], [[0], [1], [2], [3]]),
    ]:
        mesh = mesh_of(*sizes)
        assert mesh.mesh_dim_names == ("dp", "cp", "tp")
        for name, rows in (("ep", ep), ("expert_dp", copies)):
            (own,) = (row for row in rows if dist.get_rank() in row)
            assert dist.get_process_group_ranks(mesh.get_group(name)) == mesh[name].mesh.tolist() == own
    with pytest.raises(ValueError, match="ep=4 does not divide the 2 data- and context-parallel ranks"):
        te.init_distributed(tp=2, ep=4)
    with pytest.raises(ValueError, match="ep=0"):
        te.init_distributed(ep=0)


@pytest.mark.slow
def test_the_groups_are_adjacent_data_and_context_parallel_ranks(ranks):
    ranks.run(4, arranged)


def trains(_group, device, layout, fused=False):
    (model, mesh), (whole, _) = built(device, layout, fuse_wgrad_accumulation=fused), built(device)
    for weight in (model.experts.fc1_weight, model.experts.fc2_weight) if fused else ():
        weight.main_grad = torch.zeros_like(weight)
    assert_trains_alike(model, whole, mesh)


def test_experts_are_summed_over_their_copies_alone(ranks):
    ranks.run(4, trains, Layout(ep=2))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_trains_as_one_rank(ranks, layout):
    ranks.run(4, trains, layout)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(ep=2), Layout(2, 1, 2, False, True)], ids=str)
def test_main_grad_is_summed_alike(ranks, layout):
    ranks.run(4, trains, layout, True)


def on_hosts(_rank, layout, sharded):
    (model, mesh), (whole, _) = built("cpu", layout), built("cpu")
    assert_trains_alike(shard(model, mesh) if sharded else model, whole, mesh, mesh["dp"].size() if sharded else 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hosts", "layout", "sharded"),
    [("aabb", Layout(ep=4), False), ("abab", Layout(ep=2), True), ("aaabbb", Layout(cp=3, ep=2), False)],
    ids=str,
)
def test_groups_may_cross_hosts_and_each_other(hosts, layout, sharded):
    values(run_job(hosts, on_hosts, layout, sharded, seconds=120))


def own_groups(_group, device, rows, layout):
    model, mesh = built(device, layout, ep=groups_of(rows))
    assert_trains_alike(model, built(device)[0], mesh)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "layout"),
    [
        ([[0, 2], [1, 3]], Layout()),
        ([[0, 3], [1, 2]], Layout(cp=2)),
        ([[0, 1], [2, 3]], Layout(tp=2, sequence=True)),
        ([[0, 1, 2, 3]], Layout(tp=2, sequence=True)),
    ],
    ids=str,
)
def test_groups_of_the_users_own_serve(ranks, rows, layout):
    ranks.run(4, own_groups, rows, layout)


def own_mesh(_group, device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("expert_dp", "ep"))
    assert_trains_alike(built(device, ep=mesh.get_group("ep"))[0], built(device)[0], mesh)


@pytest.mark.slow
def test_a_mesh_may_have_the_experts_dimensions(ranks):
    ranks.run(4, own_mesh)


def same_tokens(group, device):
    for options in ({}, {"split": True, "sequence": True}):
        with pytest.raises(ValueError, match="several of which are in tp_group"):
            built(device, Layout(tp=2, **options), ep=group)
    model, mesh = built(device, Layout(tp=2))
    model.experts = built(device, ep=group)[0].experts
    loss_of(model, 0, mesh).backward()
    with pytest.raises(ValueError, match="whose tokens are the same and would count 2 times"):
        te.sync_gradients(model, mesh)


@pytest.mark.slow
def test_ranks_with_the_same_tokens_cannot_share_out_experts(ranks):
    ranks.run(4, same_tokens)


def began_apart(_group, device, layout):
    model, mesh = built(device, layout, seed=dist.get_rank())
    te.sync_gradients(model, mesh)
    whole, _ = built(device)
    for index in range(layout.ep):
        first, rows = built(device, seed=index * layout.tp)[0], slice(6 * index, 6 * index + 6)
        for ours, theirs in zip(whole.experts.parameters(), first.experts.parameters()):
            ours.data[rows] = theirs.data[rows]
    assert_matches(model.experts, whole.experts, limit=0)
    assert_matches(model.router, whole.router, limit=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(ep=2), Layout(tp=2, ep=2)], ids=str)
def test_only_copies_of_an_expert_are_made_equal(ranks, layout):
    ranks.run(4, began_apart, layout)


def unsynced(_group, device):
    gc.collect()  # other tests' wrappers
    mesh, refused = te.init_distributed(ep=2), pytest.raises(RuntimeError, match="sync_gradients")
    model, _ = built(device, ep=mesh.get_group("ep"))
    loss_of(model, 0, mesh).backward()
    for part in (model, model.experts):
        with refused:
            torch.optim.SGD(part.parameters()).step()
        with refused:
            te.clip_grad_norm_(part, 1.0, mesh)
    for parameter in (*model.mlp.parameters(), model.router.weight):
        dist.all_reduce(parameter.grad)
    with refused:
        torch.optim.SGD(model.parameters()).step()
    for parameter in model.experts.parameters():
        dist.all_reduce(parameter.grad, group=mesh.get_group("expert_dp"))
    torch.optim.SGD(model.parameters()).step()  # the biases are equal on ranks that hold different experts


@pytest.mark.slow
def test_a_step_is_refused_until_the_copies_agree(ranks):
    ranks.run(4, unsynced)


def overflows(_group, device, layout, sharded):
    model, mesh = built(device, layout, dtype=torch.float32)
    model, scaler = shard(model, mesh) if sharded else model, torch.amp.GradScaler(device, 4.0)
    optimizer = torch.optim.SGD(model.parameters())
    scaler.scale(loss_of(model, 0, mesh)).backward()
    if dist.get_rank() == 3:
        grad = model.experts.fc1_weight.grad
        (grad.to_local() if sharded else grad)[0, 0, 0] = torch.inf
    if not sharded:
        te.sync_gradients(model, mesh)
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "sharded"),
    [(Layout(ep=2), False), (Layout(2, 1, 2, True), False), (Layout(ep=2), True), (Layout(ep=4), True)],
    ids=str,
)
def test_one_experts_overflow_skips_the_step_everywhere(ranks, layout, sharded):
    ranks.run(4, overflows, layout, sharded)


def delayed(_group, device, layout):
    model, mesh = built(device, layout, dtype=torch.float32)
    for number in range(3):
        with te.autocast(recipe=DelayedScaling()):
            loss = loss_of(model, number, mesh)
        loss.backward()
        te.sync_gradients(model, mesh)
    state = {key: each.tolist() for key, each in model.experts.state_dict().items() if key.endswith("fp8_scale")}
    assert len(state) == 2 and all(scales[0] != 1 for scales in state.values())
    for name in ("ep", "cp", "tp")[: 2 + layout.split]:
        assert all(each == state for each in everyones(state, mesh.get_group(name)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(ep=2), Layout(cp=2, ep=4), Layout(cp=4, ep=2), LAYOUTS[-2]], ids=str)
def test_delayed_scales_agree_in_each_of_the_layers_groups(ranks, layout):
    ranks.run(4, delayed, layout)


def stages(_group, device):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "dp"))
    stage, wholes = mesh.get_local_rank("pp"), nn.ModuleList(built(device, seed=seed)[0] for seed in range(2))
    model, _ = built(device, seed=stage, ep=mesh.get_group("dp") if stage else None)
    for whole in wholes:
        (2 * loss_of(whole, 0)).backward()
    loss_of(model, 0).backward()
    te.sync_gradients(model, mesh)
    assert_matches(model, wholes[stage], gradient)
    assert error(te.clip_grad_norm_(model, 1.0, mesh), nn.utils.clip_grad_norm_(wholes.parameters(), 1.0)) < 1e-6
    if dist.get_rank() == 3:
        model.experts.fc2_weight.grad[0, 0, 0] = torch.inf
    te.sync_gradients(model, mesh)
    assert model.router.weight.grad.isnan().any()


@pytest.mark.slow
def test_only_some_stages_of_a_pipeline_need_spread_experts(ranks):
    ranks.run(4, stages)


def any_module(_group, device, folder):
    def table(mesh=None):
        rows = slice(None) if mesh is None else slice(first := 2 * mesh.get_local_rank("ep"), first + 2)
        module, whole = nn.Module(), torch.arange(12.0, device=device).view(4, 3)
        module.rows, module.whole = nn.Parameter(whole[rows].clone()), nn.Parameter(whole.clone())
        module.register_buffer("scales", whole[rows, 0].clone())
        spread(module, mesh and mesh.get_group("ep"), ["rows", "scales"])
        return module

    mesh = mesh_of(ep=2)
    module = copy.deepcopy(table(mesh))
    (module.rows.sum() + module.whole.sum()).backward()
    te.sync_gradients(module, mesh)
    assert (module.rows.grad == 2).all() and (module.whole.grad == 4).all()
    assert te.clip_grad_norm_(module, 100.0, mesh).item() == pytest.approx((12 * (4 + 16)) ** 0.5)
    te.save_sharded_checkpoint(folder, module)
    loaded = table()
    for tensor in loaded.state_dict().values():
        tensor.zero_()
    te.load_sharded_checkpoint(folder, loaded)
    assert all(map(torch.equal, loaded.state_dict().values(), table().state_dict().values()))
    with pytest.raises(ValueError, match="DistributedDataParallel would mix"):
        nn.parallel.DistributedDataParallel(module)
    with pytest.raises(ValueError, match="spread already"):
        spread(module, mesh.get_group("ep"))
    with pytest.raises(ValueError, match="names has 'weight'"):
        spread(loaded, None, ["weight"])


@pytest.mark.slow
def test_any_module_can_say_that_it_is_spread(ranks, tmp_path):
    ranks.run(4, any_module, tmp_path)


def clipped_by_torch(_group, device, layout):
    model, mesh = built(device, layout)
    model(torch.randn(8, model.router.in_features, dtype=torch.float64, device=device)).sum().backward()
    te.sync_gradients(model, mesh)
    before = [each.grad.clone() for each in model.parameters()]
    nn.utils.clip_grad_norm_(model.parameters(), torch.inf)  # which only measures
    with pytest.raises(RuntimeError, match=r"only this rank's part of .*fc1_.*distfp8.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    assert all(map(torch.equal, before, (each.grad for each in model.parameters())))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [Layout(ep=2), Layout(tp=2)], ids=str)
def test_torchs_clipping_is_refused_where_the_copies_would_drift(ranks, layout):
    ranks.run(4, clipped_by_torch, layout)
