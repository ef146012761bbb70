"""Meshes, gradient sums and clipping, with and without DDP and FSDP2, against one rank."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import distfp8 as te
from tests.helpers import error
from tests.quantization.model import RECIPES, all_same, mesh_of, randn

TOKENS = 24


class Model(nn.Module):
    """Stock modules round a tensor-parallel MLP. Nothing mixes tokens, so any split of them is right."""

    def __init__(self, device, tp_group=None, sequence_parallel=False):
        super().__init__()
        torch.manual_seed(0)
        parallel = {"tp_group": tp_group, "sequence_parallel": sequence_parallel, "set_parallel_mode": True}
        self.stem = nn.Linear(16, 16, device=device)
        self.mlp = te.LayerNormMLP(16, 48, device=device, **parallel)
        self.norm = te.RMSNorm(16, device=device)
        self.head = te.Linear(16, 16, device=device)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.norm(x + self.mlp(x)))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def own_tokens(mesh, names, device):
    x = randn(TOKENS, 16, device=device, seed=0)
    for name in names:
        x = x.chunk(mesh[name].size())[mesh.get_local_rank(name)]
    return x


def against_one_rank(group, device, tp, cp, sequence_parallel, wrapper):
    mesh = mesh_of(tp, cp)
    serial, model = Model(device), Model(device, mesh.get_group("tp"), sequence_parallel)
    wrapped = model
    if wrapper == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    elif wrapper == "fsdp":
        for module in (model.mlp, model):
            fully_shard(module, mesh=mesh["dp"])
    (serial(own_tokens(mesh, (), device)).square().sum() / TOKENS).backward()
    x = own_tokens(mesh, ("dp", "cp", "tp") if sequence_parallel else ("dp", "cp"), device)
    (wrapped(x).square().sum() / TOKENS * (mesh["dp"].size() if wrapper else 1)).backward()
    te.sync_gradients(wrapped, mesh)
    norm, want = te.clip_grad_norm_(wrapped, 0.01, mesh), nn.utils.clip_grad_norm_(serial.parameters(), 0.01)
    assert want > 0.02
    errors, dims = [error(norm, want)], {"mlp.fc1_weight": 0, "mlp.fc1_bias": 0, "mlp.fc2_weight": 1}
    for (name, ours), theirs in zip(model.named_parameters(), serial.parameters()):
        part = theirs.grad.chunk(tp, dims[name])[mesh.get_local_rank("tp")] if name in dims else theirs.grad
        errors.append(error(whole(ours.grad), part))
    return all(each < 1e-4 for each in errors)


@pytest.mark.parametrize(
    "layout",
    [
        (1, 1, False, None),
        (2, 1, False, None),
        (2, 1, True, None),
        (2, 2, True, None),
        (4, 1, True, None),
        (1, 2, False, "ddp"),
        (2, 1, True, "ddp"),
        (1, 2, False, "fsdp"),
        (2, 1, True, "fsdp"),
    ],
    ids=str,
)
def test_summed_and_clipped_gradients_match_one_ranks(ranks, layout):
    assert all(ranks.run(4, against_one_rank, *layout))


def wrapped_fp8_steps(group, device, recipe, tp, wrapper):
    """Both replicas see the same tokens, so their mean gradient is exactly the unwrapped one."""
    mesh = mesh_of(tp, 1)
    plain = Model(device, mesh.get_group("tp"), sequence_parallel=True)
    model, replicas = copy.deepcopy(plain), mesh["dp"] if tp > 1 else mesh_of(2, 1)["dp"]
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model, process_group=replicas.get_group())
    else:
        for module in (model.mlp, model.head, model):
            fully_shard(module, mesh=replicas)
    results = []
    for module in (plain, model):
        optimizer = torch.optim.SGD(module.parameters(), 0.125)
        for gain in (1.0, 3.1, 0.4):
            with te.autocast(recipe=recipe):
                y = module(gain * own_tokens(mesh, ("tp",), device))
            y.square().mean().backward()
            te.sync_gradients(module, mesh["tp"])
            optimizer.step()
            optimizer.zero_grad()
        results.append([whole(tensor) for tensor in module.state_dict().values()])
    return all_same(*results)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_fp8_steps_under_a_wrapper_match_those_without(ranks, recipe, tp, wrapper):
    assert all(ranks.run(4, wrapped_fp8_steps, recipe, tp, wrapper))


def skipped_layers(group, device):
    mesh = DeviceMesh.from_group(group, device, mesh_dim_names=("dp",))
    model = nn.ModuleList(te.Linear(16, 16, bias=False, params_dtype=torch.bfloat16, device=device) for _ in range(3))
    x = torch.ones(1, 16, dtype=torch.bfloat16, device=device)
    model[0](x * (1 if group.rank() else 256)).sum().backward()
    if group.rank() == 1:
        model[1](x).sum().backward()
    te.sync_gradients(model, mesh)
    return [None if layer.weight.grad is None else layer.weight.grad.float().unique().tolist() for layer in model]


@pytest.mark.parametrize(("size", "total"), [(2, 256), (3, 258), (4, 260)])
def test_sums_are_rounded_once_and_cover_layers_that_a_rank_skipped(ranks, size, total):
    assert ranks.run(size, skipped_layers) == [[[total], [1], None]] * size


def arrangement(group, device):
    with pytest.raises(ValueError, match="tp=3 x cp=1 needs a multiple of 3 ranks"):
        te.init_distributed(tp=3)
    mesh = mesh_of(2, 2)
    with pytest.raises(ValueError, match="needs the mesh"):
        te.clip_grad_norm_(Model(device, mesh.get_group("tp")), 1.0)
    return mesh.device_type == device, mesh.mesh_dim_names, mesh.mesh.tolist()


def test_tensor_parallel_ranks_are_neighbours(ranks):
    assert ranks.run(4, arrangement) == [(True, ("dp", "cp", "tp"), [[[0, 1], [2, 3]]])] * 4


def test_clipping_needs_no_mesh_on_one_rank_and_leaves_small_gradients(device):
    model = Model(device)
    model(torch.randn(4, 16, device=device)).sum().backward()
    before = [parameter.grad.clone() for parameter in model.parameters()]
    assert error(te.clip_grad_norm_(model, 1e6), nn.utils.get_total_norm(before)) < 1e-6
    assert all_same([parameter.grad for parameter in model.parameters()], before)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="Pass the model itself"):
        te.clip_grad_norm_(Model("cpu").parameters(), 1.0)
    with pytest.raises(ValueError, match="max_norm=-1"):
        te.clip_grad_norm_(Model("cpu"), -1)
    with pytest.raises(ValueError, match="cp=0"):
        te.init_distributed(cp=0)
