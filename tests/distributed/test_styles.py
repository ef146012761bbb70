"""Converted models under parallelize_module, DDP and FSDP2, against one rank."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8 import ColwiseParallel, RowwiseParallel
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.distributed.test_gradients import whole
from tests.helpers import error
from tests.quantization.model import all_same, mesh_of, randn

WIDTH, INNER, WORDS = 19, 36, 24  # FSDP2 divides neither the width, nor a quarter or a half of INNER by four
RECIPES = {"current": Float8CurrentScaling(), "delayed": DelayedScaling(warmup_steps=1), "block": Float8BlockScaling()}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, INNER), nn.Linear(WIDTH, INNER, bias=False)
        self.down, self.plain = nn.Linear(INNER, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        h = self.norm(x)
        return self.plain(x + self.down(self.gate(h).sigmoid() * self.up(h)))


def block(device, recipe=None, mesh=None):
    torch.manual_seed(0)
    model = Block().to(device)
    return model if recipe is None else te.convert(model, recipe, mesh=mesh)


def plan(sequence, norm=True):
    outer = Shard(1) if sequence else Replicate()
    styles = dict.fromkeys(("gate", "up"), ColwiseParallel(input_layouts=outer))
    styles["down"] = RowwiseParallel(output_layouts=outer)
    return styles | ({"norm": SequenceParallel()} if sequence and norm else {})


def share(x, mesh, sequence):
    for name, dim in (("dp", 0), ("cp", 1), ("tp", 1))[: 2 + sequence]:
        x = x.chunk(mesh[name].size(), dim)[mesh.get_local_rank(name)]
    return x


@functools.cache
def replicas(tp, cp, wrapper):
    mesh = mesh_of(tp, cp)
    return mesh["dp", "cp"] if wrapper == "hsdp" else mesh["dp", "cp"]._flatten() if cp > 1 else mesh["dp"]


def trained(model, batches, mesh=None, factor=1):
    """The norm and the gradients of two microbatches, the second time round."""
    for _ in range(2):
        model.zero_grad(set_to_none=False)
        for x in batches:
            (model(x).square().sum() * factor).backward()
        if mesh is not None:
            te.sync_gradients(model, mesh)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0) if mesh is None else te.clip_grad_norm_(model, 1.0, mesh)
    return [norm, *(whole(parameter.grad) for parameter in model.parameters())]


def against_one_rank(group, device, tp, cp, sequence, wrapper, recipe=None):
    mesh, batches = mesh_of(tp, cp), [randn(4, length, WIDTH, device=device, seed=length) for length in (8, 20)]
    model, factor = block(device, recipe, mesh), 1
    if tp > 1:
        parallelize_module(model, mesh["tp"], plan(sequence, norm=wrapper != "plain norm"))
    if wrapper == "ddp":
        model, factor = nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("dp")), mesh.size(0)
    elif wrapper in ("fsdp", "hsdp", "fsdp over dp"):
        over = mesh["dp"] if wrapper == "fsdp over dp" else replicas(tp, cp, wrapper)
        for module in (model.down, model):
            fully_shard(module, mesh=over)
        factor = over.size()
    got = trained(model, [share(x, mesh, sequence) for x in batches], mesh, factor)
    want = trained(block(device), batches)
    if recipe is None:
        return max(map(error, got, want))
    ours, serial, wide = (
        torch.cat([each.flatten() for each in side[1:]])
        for side in (got, trained(block(device, recipe), batches), want)
    )
    return error(ours, wide), error(serial, wide)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "layout",
    [
        (4, 1, False, None),
        (2, 2, True, None),
        (2, 1, True, "plain norm"),
        (2, 1, False, "fsdp"),
        (2, 1, True, "fsdp"),
        (2, 2, True, "fsdp"),
    ],
    ids=str,
)
def test_gradients_and_their_norm_match_one_ranks(ranks, layout):
    assert max(ranks.run(4, against_one_rank, *layout)) < 1e-4


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("layout", "recipe"),
    [((2, 1, True, "fsdp"), name) for name in RECIPES]
    + [((2, 2, True, None), "delayed"), ((4, 1, False, None), "current")]
    + [((1, 2, False, wrapper), "delayed") for wrapper in ("ddp", "fsdp", "hsdp", "fsdp over dp")],
    ids=str,
)
def test_fp8_gradients_are_as_good_as_one_ranks(ranks, layout, recipe):
    for ours, serial in ranks.run(4, against_one_rank, *layout, RECIPES[recipe]):
        assert 0.01 < ours < 1.15 * serial


def under_ddp(group, device):
    """DDP swaps the DTensors for their local tensors, which only a list taken before the forward holds."""
    mesh, x, serial = mesh_of(2, 1), randn(4, 8, WIDTH, device=device, seed=0), block(device)
    model = parallelize_module(block(device), mesh["tp"], plan(True, norm=False))
    model = nn.parallel.DistributedDataParallel(model, device_mesh=mesh["dp"])
    parameters = dict(model.module.named_parameters())
    (2 * model(share(x, mesh, True)).square().sum()).backward()
    te.sync_gradients(model, mesh)
    errors = [error(te.clip_grad_norm_(model, 1.0, mesh), trained(serial, [x])[0])]
    for name, theirs in serial.named_parameters():
        dim = {"gate.weight": 0, "gate.bias": 0, "up.weight": 0, "down.weight": 1}.get(name)
        want = theirs.grad if dim is None else theirs.grad.chunk(2, dim)[mesh.get_local_rank("tp")]
        errors.append(error(parameters[name].grad, want))
    return max(errors)


def test_ddp_over_a_parallelized_model_matches_one_rank(ranks):
    assert max(ranks.run(4, under_ddp)) < 1e-4


def layouts_of_one_linear(group, device):
    mesh, errors = DeviceMesh.from_group(group, device), []
    x, dy = randn(6, 12, 18, device=device, seed=0), randn(6, 12, 24, device=device, seed=1)
    layouts = (Replicate(), Shard(0), Shard(1), Shard(-2), Shard(-1))
    for style in (ColwiseParallel, RowwiseParallel):
        for i, (given, wanted) in enumerate((a, b) for a in layouts for b in layouts):
            serial, local = nn.Linear(18, 24, device=device), bool(i % 2)
            layer = copy.deepcopy(serial)
            parallelize_module(layer, mesh, style(input_layouts=given, output_layouts=wanted, use_local_output=local))
            inp, own_dy = distribute_tensor(x, mesh, [given]).requires_grad_(), distribute_tensor(dy, mesh, [wanted])
            y = layer(inp if i % 3 else inp.to_local())
            assert isinstance(y, DTensor) != local
            y.backward(own_dy.to_local() if local else own_dy)
            (want := serial(whole_x := x.clone().requires_grad_())).backward(dy)
            got = [DTensor.from_local(y, mesh, [wanted]) if local else y, inp.grad, layer.weight.grad, layer.bias.grad]
            errors += map(error, map(whole, got), (want, whole_x.grad, serial.weight.grad, serial.bias.grad))
    return max(errors)


@pytest.mark.slow
def test_every_pair_of_layouts_matches_nn_linear(ranks):
    assert max(ranks.run(3, layouts_of_one_linear)) < 1e-4


def tied_ends(group, device):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)).to(device)
        model[1].weight = model[0].weight
        return model

    mesh, model, ids = mesh_of(2, 1), build(), torch.arange(16, device=device).view(2, 8)
    head = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    ends = {"0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)), "1": head}
    parallelize_module(model, mesh["tp"], ends)
    assert model[0].weight is model[1].weight
    with pytest.raises(ValueError, match="A tied weight is already laid out"):
        parallelize_module(build(), mesh["tp"], {"0": ColwiseParallel(), "1": ColwiseParallel()})
    return max(map(error, trained(model, [ids], mesh["tp"]), trained(build(), [ids])))


def test_a_tied_embedding_stays_tied(ranks):
    assert max(ranks.run(4, tied_ends)) < 1e-4


def wrapped_calls(group, device):
    """From the meta device, and converted last."""
    mesh, results = mesh_of(2, 1), []
    x, source = share(randn(4, 8, WIDTH, device=device, seed=0), mesh, True), block(device, RECIPES["delayed"])
    parallelize_module(source, mesh["tp"], plan(True, norm=False))
    with torch.device("meta"):
        model = te.convert(parallelize_module(Block(), mesh["tp"], plan(True, norm=False)), RECIPES["delayed"])
    model.to_empty(device=device).load_state_dict(source.state_dict())
    twin = copy.deepcopy(model)
    torch._dynamo.reset()
    compiled = torch.compile(twin, backend="aot_eager", fullgraph=True)
    recomputed = functools.partial(checkpoint, model, use_reentrant=False)
    for module, call in ((source, source), (model, recomputed), (twin, compiled)):
        for gain in (1, 3):
            call(gain * x).square().sum().backward()
        results.append([whole(parameter.grad) for parameter in module.parameters()])
    return all_same(results[0], results[1]) and max(map(error, results[0], results[2])) < 1e-6


@pytest.mark.slow
def test_the_meta_device_checkpointing_copying_and_compiling_change_nothing(ranks):
    assert all(ranks.run(4, wrapped_calls))


def resharded(group, device, folder):
    def job(tp):
        mesh, model = mesh_of(tp, 1), block(device, RECIPES["delayed"])
        fully_shard(parallelize_module(model, mesh["tp"], plan(True)), mesh=mesh["dp"])
        return mesh, model, torch.optim.AdamW(model.parameters())

    def values(model, optimizer):
        return [whole(each) for p in model.parameters() for each in (p, optimizer.state[p]["exp_avg_sq"])]

    mesh, model, optimizer = job(2)
    trained(model, [share(randn(4, 8, WIDTH, device=device, seed=0), mesh, True)], mesh)
    optimizer.step()
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=folder / "stock")
    dcp.save(te.sharded_state_dict(model, optimizer), checkpoint_id=folder / "ours")
    stock, ours = job(4)[1:], job(4)[1:]
    dcp.load(state := dict(zip("mo", get_state_dict(*stock))), checkpoint_id=folder / "stock")
    set_state_dict(*stock, model_state_dict=state["m"], optim_state_dict=state["o"])
    te.load_sharded_checkpoint(folder / "ours", *ours)
    dist.barrier()
    scaled = all((each[0].state_dict()["gate.fp8_scale"] > 1).all() for each in (stock, ours))
    return scaled and all(all_same(values(*each), values(model, optimizer)) for each in (stock, ours))


@pytest.mark.slow
def test_checkpoints_load_at_another_size(ranks, tmp_path):
    assert all(ranks.run(4, resharded, tmp_path))


def mistakes(group, device):
    mesh = mesh_of(2, 1)
    done = parallelize_module(nn.Linear(16, 16, device=device), mesh["tp"], ColwiseParallel(input_layouts=Shard(1)))
    for module, over, message in (
        (nn.Linear(16, 15), mesh["tp"], "out_features=15 does not divide"),
        (nn.Linear(16, 16), mesh, "one dimension"),
        (te.Linear(16, 16), mesh["tp"], "take tp_group"),
        (done, mesh["tp"], "already sharded"),
    ):
        with pytest.raises(ValueError, match=message):
            parallelize_module(module, over, ColwiseParallel())
    with pytest.raises(ValueError, match=r"Shard\(1\) is no dimension of tokens"):
        done(torch.ones(4, 16, device=device))
    with pytest.raises(ValueError, match="output_layouts=Partial"):
        RowwiseParallel(output_layouts=Partial())


def test_mistakes_are_named(ranks):
    ranks.run(4, mistakes)
