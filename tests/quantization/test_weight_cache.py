"""What `is_first_microbatch=True` keeps serves the later microbatches, and never outlives a change of the weight."""

import copy
import tempfile
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from tests.helpers import error
from tests.quantization.model import RECIPES, all_same, gradients, randn
from userbuffers import plan

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def optimized(kind, **options):
    """One step, which turns each weight into its negative."""

    def change(layer):
        for parameter in layer.parameters():
            parameter.grad = 2 * parameter.detach()
        kind(layer.parameters(), 1.0, **options).step()

    return change


def through_master_weights(layer):
    masters = nn.ParameterList(parameter.detach().clone() for parameter in layer.parameters())
    optimized(torch.optim.SGD)(masters)
    for parameter, master in zip(layer.parameters(), masters):
        parameter.data.copy_(master.data)


def negated(layer):
    return {name: -parameter.detach() for name, parameter in layer.named_parameters()}


def loaded_in_place(layer):
    with tempfile.TemporaryDirectory() as folder:
        dcp.save(negated(layer), checkpoint_id=folder, no_dist=True)
        dcp.load({name: layer.state_dict()[name] for name in negated(layer)}, checkpoint_id=folder, no_dist=True)


@torch.no_grad()
def in_place(layer):
    for parameter in layer.parameters():
        parameter.neg_()


def new_data(layer):
    for parameter in layer.parameters():
        parameter.data = -parameter.data


def new_parameters(layer):
    for name, value in negated(layer).items():
        owner, _, name = name.rpartition(".")
        setattr(layer.get_submodule(owner), name, nn.Parameter(value))


CHANGES = {
    "step": optimized(torch.optim.SGD),
    "foreach": optimized(torch.optim.SGD, foreach=True),
    "fused": optimized(torch.optim.SGD, fused=True),
    "master weights": through_master_weights,
    "load_state_dict": lambda layer: layer.load_state_dict(layer.state_dict() | negated(layer)),
    "dcp.load": loaded_in_place,
    "in place": in_place,
    "new data": new_data,
    "new parameters": new_parameters,
}


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def linear(device, **options):
    return te.Linear(32, 32, bias=False, device=device, **options)


LAYERS = {
    "linear": linear,
    "split": partial(linear, parameters_split=("a", "b")),
    "copy": lambda device: copy.deepcopy(linear(device, parameters_split=("a", "b"))),
    "converted": lambda device: te.convert(nn.Linear(32, 32, bias=False, device=device)),
}


def run(call, x, first, recipe=None):
    """The output, and the input's gradient, which takes the other plane."""
    x = x.clone().requires_grad_()
    with te.autocast(recipe=recipe):
        y = call(x, first)
    y.backward(x.detach()[:, : y.shape[1]])
    return torch.cat([y.detach(), x.grad], 1)


def follows(layer, change, device, call=None, recipe=None):
    x, call = randn(8, 32, device=device, seed=0), layer if call is None else call
    before = run(call, x, True, recipe)
    change(layer)
    return max(error(run(call, x, False, recipe), -before) for _ in range(2)) < 0.1


@pytest.fixture
def casts(monkeypatch):
    made = []
    monkeypatch.setattr(
        "distfp8.quantization.weight.plan", SimpleNamespace(run=lambda *args: made.append(None) or plan.run(*args))
    )
    return made


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_weight_is_cast_again_once(device, change, build, recipe, casts):
    layer = build(device)
    assert follows(layer, change, device, recipe=recipe)
    assert len(casts) == (3 if change is CHANGES["load_state_dict"] else 2)  # a load frees what was kept


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_an_unchanged_weight_is_cast_once(device, build, casts):
    layer, x = build(device), randn(8, 32, device=device, seed=0)
    for microbatch in range(3):
        run(layer, x, microbatch == 0)
        layer.state_dict()
    assert len(casts) == 1


def test_one_part_of_a_split_weight_may_change(device):
    layer, x = LAYERS["split"](device), randn(8, 32, device=device, seed=0)
    run(layer, x, True)
    layer.b_weight.detach().neg_()
    assert torch.equal(run(layer, x, False), run(layer, x, None))


def test_a_computed_weight_is_followed(device):
    assert follows(parametrize.register_parametrization(linear(device), "weight", Doubled()), in_place, device)


def test_a_weight_that_was_made_in_inference_mode_is_cached(device, casts):
    with torch.inference_mode(), te.autocast():
        layer, x = linear(device), randn(8, 32, device=device, seed=0)
        assert torch.equal(layer(x, True), layer(x, False)) and len(casts) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "split"])
def test_a_compiled_layer_follows_its_weight(device, kind, casts):
    torch._dynamo.reset()
    call = torch.compile(layer := LAYERS[kind](device), backend="aot_eager", fullgraph=True)
    assert all(follows(layer, CHANGES[name], device, call) for name in ("fused", "in place", "new data"))
    assert len(casts) == 6


@pytest.mark.slow
def test_a_compiled_optimizer_is_noticed_and_compiles_once(device):
    torch._dynamo.reset()
    layer, graphs = linear(device), []
    optimizer = torch.optim.SGD(layer.parameters(), 1.0)
    compiled = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)

    def change(layer):
        layer.weight.grad = torch.zeros_like(layer.weight)
        compiled()
        layer.weight.data.neg_()

    assert follows(layer, change, device) and (count := len(graphs))
    assert all(follows(layer, change, device) for _ in range(2)) and len(graphs) == count


@pytest.mark.parametrize("reentrant", [False, True])
def test_another_optimizers_step_does_not_change_a_recompute(device, reentrant):
    layer, x, results = linear(device), randn(8, 32, device=device, seed=0), []
    for model, wrap in ((copy.deepcopy(layer), False), (layer, True)):
        run(model, x, True, RECIPES["delayed"])
        given = x.clone().requires_grad_()
        with te.autocast(recipe=RECIPES["delayed"]):
            y = checkpoint(model, given, False, use_reentrant=reentrant) if wrap else model(given, False)
        optimized(torch.optim.SGD)(nn.Linear(1, 1))
        y.backward(x)
        results.append([given.grad, *gradients(model)])
    assert all_same(*results)


@torch.no_grad()
def through_the_shards(layer):
    """As torch.distributed.checkpoint loads."""
    for value in layer.state_dict().values():
        value.to_local().data.neg_()


def sharded(group, device, kind):
    mesh = DeviceMesh.from_group(group, device)
    if kind == "tensor parallel":
        layer = parallelize_module(LAYERS["converted"](device), mesh, te.ColwiseParallel())
    else:
        layer = fully_shard(LAYERS[kind](device), mesh=mesh, reshard_after_forward=True)
    return [follows(layer, change, device) for change in (in_place, through_the_shards, CHANGES["step"])]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("kind", ["linear", "split", "tensor parallel"])
def test_a_weight_that_is_made_from_shards_follows_them(ranks, kind):
    assert ranks.run(2, sharded, kind) == [[True] * 3] * 2
