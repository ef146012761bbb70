"""However often sync_gradients is called, under whichever wrapper, the gradient is one rank's, or a step is refused."""

import copy
import gc
import random
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import distfp8 as te
from tests.distributed.test_gradients import Model, whole
from tests.helpers import error
from tests.quantization.model import all_same, mesh_of, randn

SHARDED = {"mlp.fc1_weight": 0, "mlp.fc1_bias": 0, "mlp.fc2_weight": 1}
REFUSED = pytest.raises(RuntimeError, match="sync_gradients")


def line(group, device, name):
    return DeviceMesh.from_group(group, device, mesh_dim_names=(name,))


def everyones(tensor, group):
    dist.all_gather_object(values := [None] * group.size(), tensor.detach().cpu(), group)
    return values


def agree(tensors, group):
    return all(all_same(values := everyones(each, group), values[::-1]) for each in tensors)


def wrap(model, mesh, wrapper):
    if wrapper == "ddp":
        return DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    for module in (model.mlp, model) if wrapper == "fsdp" else ():
        fully_shard(module, mesh=mesh["dp"])
    return model


def fuse(model):
    for layer in (model.mlp, model.head):
        layer.fuse_wgrad_accumulation = True
        for weight in (each for each in layer.parameters() if each.dim() == 2):
            weight.main_grad = torch.zeros_like(weight)


def gradient_of(parameter):
    return parameter.main_grad if hasattr(parameter, "main_grad") else parameter.grad


def worst_error(model, serial, mesh):
    errors = []
    for (name, ours), theirs in zip(model.named_parameters(), serial.parameters()):
        want = theirs.grad.chunk(mesh["tp"].size(), SHARDED[name]) if name in SHARDED else None
        errors.append(error(whole(gradient_of(ours)), theirs.grad if want is None else want[mesh.get_local_rank("tp")]))
    return max(errors)


def random_loops(group, device, tp, cp, wrapper, fused, counted):
    """Backwards, syncs, rescalings, clearings and steps in a random order, with a check after each sync."""
    mesh, choose = mesh_of(tp, cp), random.Random(tp + 2 * cp + 7 * fused)
    serial, model = Model(device), Model(device, mesh.get_group("tp"), True)
    if fused:
        fuse(model)
    wrapped, worst = wrap(model, mesh, wrapper), 0.0
    optimizer = torch.optim.SGD([model.stem.weight], 0.0)
    count = te.global_token_count(torch.zeros(8 // mesh["dp"].size() // cp), mesh) if counted else 8
    averaged = mesh["dp"].size() if wrapper and not counted else 1
    actions = choose.choices(["backward", "backward", "sync", "sync", "clip", "zero", "none", "step"], k=30)
    for seed, action in enumerate(["backward", "sync", "sync", "backward", "sync", *actions]):
        if action in ("zero", "none"):
            for each in (serial, model):
                each.zero_grad(set_to_none=action == "none")
            for weight in (each for each in model.parameters() if hasattr(each, "main_grad")):
                weight.main_grad.zero_()
        if action in ("backward", "zero", "none", "step"):
            x = own = randn(8, 16, device=device, seed=seed)
            for name in ("dp", "cp", "tp"):
                own = own.chunk(mesh[name].size())[mesh.get_local_rank(name)]
            (serial(x).square().sum() / 8 / averaged).backward()
            with wrapped.no_sync() if wrapper == "ddp" and choose.random() < 0.5 else nullcontext():
                (wrapped(own).square().sum() / count).backward()
        if action in ("sync", "clip", "step"):
            te.sync_gradients(choose.choice([wrapped, model]), mesh)
            worst = max(worst, worst_error(model, serial, mesh))
        if action == "clip":
            norms = te.clip_grad_norm_(wrapped, 0.05, mesh), nn.utils.clip_grad_norm_(serial.parameters(), 0.05)
            worst = max(worst, error(*norms))
        if action == "step":
            optimizer.step()
            (wrapped(own).sum() * 0).backward()
    return worst


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("wrapper", "fused", "counted"),
    [(None, False, False), (None, True, True), ("fsdp", False, False), ("fsdp", False, True)]
    + [("ddp", fused, counted) for fused in (False, True) for counted in (False, True)],
)
@pytest.mark.parametrize(("tp", "cp"), [(2, 1), (1, 2)])
def test_any_order_of_backwards_and_syncs_gives_one_ranks_gradients(ranks, tp, cp, wrapper, fused, counted):
    assert max(ranks.run(4, random_loops, tp, cp, wrapper, fused, counted)) < 1e-4


def unseen_by_hooks(group, device):
    mesh, layer, rank = line(group, device, "dp"), te.Linear(4, 4, bias=False, device=device), group.rank()
    x, seen = torch.ones(1, 4, device=device), []

    def synced():
        te.sync_gradients(layer, mesh)
        seen.append(layer.weight.grad.unique().item())

    layer(x).sum().backward()
    synced()
    if rank:  # alone
        layer(x).sum().backward()
    synced()
    torch.autograd.grad(layer(x).sum(), layer.weight)
    synced()
    layer.weight.grad.data.fill_(5 * rank)  # as a graph's replay does
    synced()
    torch.optim.SGD(layer.parameters(), 0.0).step()
    layer.weight.grad = torch.ones_like(layer.weight)
    synced()
    return seen


def test_gradients_that_one_rank_adds_or_that_are_assigned_are_summed_once(ranks):
    assert ranks.run(2, unseen_by_hooks) == [[2, 3, 3, 5, 2]] * 2


def after_moving(group, device):
    mesh = mesh_of(2, 1)
    layer = parallelize_module(nn.Linear(4, 4, bias=False, device=device), mesh["tp"], te.ColwiseParallel())
    for dtype in (torch.float32, torch.float64):
        layer.zero_grad()
        layer.to(dtype)
        for _ in range(3 if dtype == torch.float64 else 1):
            layer(torch.full((1, 4), 1 + mesh.get_local_rank("dp"), device=device, dtype=dtype)).sum().backward()
            te.sync_gradients(layer, mesh)
    return whole(layer.weight.grad).unique().item()


def test_a_synced_dtensor_can_change_its_dtype(ranks):
    assert ranks.run(4, after_moving) == [9] * 4


def freed_at_once(group, device):
    gc.disable()
    try:
        layer = nn.Linear(4, 4, device=device)
        layer(torch.ones(1, 4, device=device)).sum().backward()
        te.sync_gradients(layer, line(group, device, "dp"))
        weight, twin = weakref.ref(layer.weight), copy.deepcopy(layer)
        del layer
        return weight() is None and not twin.weight._backward_hooks
    finally:
        gc.enable()


def test_the_ledger_neither_holds_a_parameter_nor_follows_a_copy(ranks):
    assert all(ranks.run(2, freed_at_once))


def unseeded(group, device, tp, cp, wrapper):
    mesh = mesh_of(tp, cp)
    model = Model(device, mesh.get_group("tp"), tp > 1 and wrapper is None)
    torch.manual_seed(dist.get_rank())
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.1)
    model.norm.weight.requires_grad_(False)
    model.register_buffer("features", torch.randn(3, device=device))
    first, shard = everyones(model.stem.weight, group)[0], model.mlp.fc1_weight.detach().clone()
    if wrapper == "hsdp":
        fully_shard(model, mesh=init_device_mesh(device, (2, 2), mesh_dim_names=("copies", "shards")))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(2):
        model(randn(4, 16, device=device, seed=mesh.get_local_rank("dp"))).square().mean().backward()
        te.sync_gradients(model, mesh)
        if step == 0 and wrapper != "hsdp":
            assert torch.equal(model.stem.weight.cpu(), first)
            assert torch.equal(model.mlp.fc1_weight, shard) == (dist.get_rank() < tp)
        optimizer.step()
        optimizer.zero_grad()
    copies = [whole(parameter) for name, parameter in model.named_parameters() if tp == 1 or name not in SHARDED]
    return agree(copies, group) and agree([model.features], mesh.get_group("dp"))


@pytest.mark.parametrize(
    "layout", [(1, 2, None), (2, 1, None), (2, 1, "no sequence parallelism"), (1, 1, "hsdp")], ids=str
)
def test_unseeded_ranks_train_one_model(ranks, layout):
    assert all(ranks.run(4, unseeded, *layout))


class Regions(nn.Module):
    """Replicated parameters before, inside and after a tensor-parallel region. At first `inner` hides `first`."""

    def __init__(self):
        super().__init__()
        self.before, self.up, self.down, self.after = (nn.Linear(8, 8) for _ in range(4))
        self.first, self.inner = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
        self.gain = nn.Parameter(torch.tensor(1.5))
        nn.init.zeros_(self.inner.weight)

    def forward(self, x):
        heads = self.up(self.before(x)).unflatten(-1, (-1, 2))
        return self.after(self.down(self.gain * (heads + self.inner(self.first(heads))).flatten(-2)))


def inside_a_region(group, device, styles, wrapper):
    mesh, serial = mesh_of(2, 1), Regions().to(device)
    styles = te if styles == "ours" else torch.distributed.tensor.parallel
    model = copy.deepcopy(serial)
    parallelize_module(model, mesh["tp"], {"up": styles.ColwiseParallel(), "down": styles.RowwiseParallel()})
    for module in (model.before, model.first) if wrapper else ():
        fully_shard(module, mesh=mesh["dp"])
    worst = 0.0
    for step in range(3):
        x = randn(8, 8, device=device, seed=step)
        count = te.global_token_count(torch.zeros(4), mesh)
        (serial(x).square().sum() / 8).backward()
        (model(x.chunk(2)[mesh.get_local_rank("dp")]).square().sum() / count).backward()
        te.sync_gradients(model, mesh)
        with torch.no_grad():
            for ours, theirs in zip(model.parameters(), serial.parameters()):
                worst = max(worst, error(whole(ours.grad), theirs.grad))
                for parameter in (ours, theirs):
                    parameter -= 0.1 * parameter.grad
                    parameter.grad = None
    return worst


@pytest.mark.parametrize(("styles", "wrapper"), [("ours", None), ("torch's", None), ("ours", "fsdp")])
def test_replicated_parameters_inside_a_tensor_parallel_region_get_whole_gradients(ranks, styles, wrapper):
    assert max(ranks.run(4, inside_a_region, styles, wrapper)) < 1e-4


def after_the_gather(group, device):
    """The first step's ranks have the same tokens, so that no gradient differs."""

    def build(tp):
        torch.manual_seed(0)
        options = {"tp_group": tp, "sequence_parallel": True, "device": device, "parallel_mode": "column"}
        first = te.LayerNormLinear(8, 8, return_layernorm_output=True, return_layernorm_output_gathered=True, **options)
        return nn.ModuleList([nn.Linear(8, 8, device=device), first, nn.Linear(8, 8, device=device)])

    serial, model, mesh = build(None), build(group), line(group, device, "tp")
    for x in (randn(2, 8, device=device, seed=0).repeat(2, 1), randn(4, 8, device=device, seed=1)):
        for layers, inp in ((serial, x), (model, x.chunk(2)[group.rank()])):
            layers.zero_grad()
            y, normed = layers[1](layers[0](inp))
            (y.square().sum() + layers[2](normed.detach()).square().sum()).backward()
        te.sync_gradients(model, mesh)
    return max(error(model[i].weight.grad, serial[i].weight.grad) for i in (0, 2))


def test_a_module_that_sees_all_tokens_under_sequence_parallelism_is_not_summed(ranks):
    assert max(ranks.run(2, after_the_gather)) < 1e-4


def tagged_before_sharding(group, device):
    mesh = mesh_of(2, 1)
    rank, layer = mesh.get_local_rank("tp"), nn.Linear(4, 4, device=device)
    nn.init.constant_(layer.weight, rank)
    layer.weight.tensor_model_parallel, layer.bias.sequence_parallel = True, True
    fully_shard(layer, mesh=mesh["dp"])
    layer(torch.full((1, 4), 1.0 + rank, device=device)).sum().backward()
    te.sync_gradients(layer, mesh)
    return [whole(each).unique().item() for each in (layer.weight, layer.weight.grad, layer.bias.grad)]


def test_attributes_outlive_fully_shard(ranks):
    assert ranks.run(4, tagged_before_sharding) == [[0, 1, 2], [1, 2, 2]] * 2


def dropping_apart(group, device):
    mesh = line(group, device, "tp")
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 8, device=device))
    torch.manual_seed(group.rank())
    model(torch.ones(4, 8, device=device)).sum().backward()
    with pytest.raises(ValueError, match="seeded differently and use"):
        te.sync_gradients(model, mesh)


def test_tensor_parallel_ranks_with_their_own_dropout_are_refused(ranks):
    ranks.run(2, dropping_apart)


def forgotten(group, device, kind):
    tp = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True} if kind == "tp" else {}
    layer, mesh = (
        te.LayerNormMLP(8, 16, device=device, **tp),
        line(group, device, kind if kind in ("tp", "cp") else "dp"),
    )
    layer.set_context_parallel_group(group if kind in ("cp", "closure") else None)
    if kind in ("dp", "no_sync"):
        te.init_distributed()
    model = DistributedDataParallel(layer, process_group=group) if kind == "no_sync" else layer
    optimizer, x = torch.optim.AdamW(layer.parameters()), randn(4, 8, device=device, seed=group.rank())
    if kind == "later":
        layer(x).square().sum().backward()
        te.sync_gradients(layer, mesh)
        optimizer.step()
    if kind == "no_sync":
        model(x).square().sum().backward()
        optimizer.step()
    before = copy.deepcopy(layer.state_dict())
    with model.no_sync() if kind == "no_sync" else nullcontext():
        model(x).square().sum().backward()
    with REFUSED:
        closure = (lambda: model(x).square().sum().backward()) if kind == "closure" else None
        te.clip_grad_norm_(model, 1.0, mesh) if kind == "clip" else optimizer.step(closure)
    assert all_same(layer.state_dict(), before)
    te.sync_gradients(model, mesh)
    optimizer.step()
    return agree([layer.layer_norm_weight, layer.fc2_bias], group)


@pytest.mark.parametrize("kind", ["tp", "cp", "dp", "no_sync", "later", "clip", "closure"])
def test_a_forgotten_sync_is_refused_on_every_rank_and_can_be_made_up(ranks, kind):
    assert all(ranks.run(4, forgotten, kind))


def other_ways(group, device, kind):
    torch.manual_seed(group.rank() if kind == "other weights" else 0)
    layer = te.Linear(8, 8, device=device)
    layer.set_context_parallel_group(group if kind == "by hand" else None)
    te.init_distributed()
    layer(randn(4, 8, device=device, seed=group.rank())).square().sum().backward()
    for parameter in layer.parameters() if kind == "by hand" else ():
        dist.all_reduce(parameter.grad, group=group)
    if kind == "apart":
        te.sync_gradients(layer, mesh_of()["tp"])
    want = layer.weight - layer.weight.grad
    torch.optim.SGD(layer.parameters(), 1.0).step()
    return error(layer.weight, want)


@pytest.mark.parametrize("kind", ["by hand", "other weights", "apart"])
def test_sums_by_hand_and_separate_models_are_not_refused(ranks, kind):
    assert max(ranks.run(4, other_ways, kind)) < 1e-6


def unreduced(group, device):
    mesh = mesh_of(1, 2)
    layer = fully_shard(nn.Linear(4, 4, device=device), mesh=mesh["dp"])
    layer.set_requires_gradient_sync(False)
    layer(torch.ones(1, 4, device=device)).sum().backward()
    with pytest.raises(ValueError, match=r"set_requires_gradient_sync\(True\)"):
        te.sync_gradients(layer, mesh)
    layer.set_requires_gradient_sync(True)
    layer(torch.ones(1, 4, device=device)).sum().backward()
    with pytest.raises(ValueError, match="only some of the mesh's group"):
        te.sync_gradients(layer, mesh_of())


def test_what_fsdp2_has_left_undone_is_named(ranks):
    ranks.run(4, unreduced)


def overflow(group, device, kind, fused):
    parallel = {"tp_group": group, "parallel_mode": "column"} if kind != "pp" else {}
    layer, mesh = te.Linear(4, 4, device=device, **parallel), line(group, device, "pp" if kind == "pp" else "tp")
    optimizers = [torch.optim.SGD([parameter], 0.1, fused=fused) for parameter in layer.parameters()]
    scaler, moved = torch.amp.GradScaler(device, 4.0), []
    for overflows in (group.rank() == 1, False):
        before = copy.deepcopy(list(layer.parameters()))
        layer.zero_grad()
        scaler.scale(layer(torch.ones(1, 4, device=device)).sum()).backward()
        layer.weight.grad[-1, -1] += torch.inf if overflows else 0
        if kind != "unsynced":
            te.sync_gradients(layer, mesh)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(layer.weight, before[0]))
    return moved, scaler.get_scale(), all(each.isfinite().all() for each in layer.parameters())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", ["tp", "pp", "unsynced"])
def test_one_ranks_overflow_makes_all_skip_the_step(ranks, kind, fused):
    assert ranks.run(2, overflow, kind, fused) == [([False, True], 2.0, True)] * 2
