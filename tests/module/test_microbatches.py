"""`is_first_microbatch` and `fuse_wgrad_accumulation`."""

import copy
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.quantization.slots import WEIGHT, table
from tests.helpers import error
from tests.quantization.model import all_same, gradients, mesh_of, parallel_pair, randn, step
from tests.tensor_parallel.compare import RECIPES

in_fp8 = pytest.mark.parametrize("recipe", ["current", "delayed", "block"])
CALLS = {
    "eager": lambda layer: layer,
    "checkpointed": lambda layer: partial(checkpoint, layer, use_reentrant=False),
    "reentrant": lambda layer: partial(checkpoint, layer, use_reentrant=True),
    "compiled": lambda layer: torch.compile(layer, backend="aot_eager", fullgraph=True),
}


@in_fp8
@pytest.mark.parametrize("kind", CALLS)
def test_later_microbatches_use_the_first_ones_weights(device, recipe, kind):
    torch._dynamo.reset()
    layer, x = te.Linear(32, 16, device=device), randn(8, 32, device=device, seed=0)
    call = CALLS[kind](layer)

    def run(first):
        return step(layer, x, RECIPES[recipe], x[:, :16], call=lambda x: call(x, first))

    for _ in range(2):  # delayed scales settle
        want = run(None)
    assert all_same(run(False), want) and all_same(run(True), want)
    layer.weight.data.neg_()
    assert all_same(run(False), want)
    assert not torch.equal(run(None)[0], want[0]) and all_same(run(False), want)
    assert not torch.equal(run(True)[0], want[0]) and not torch.equal(run(False)[0], want[0])


def test_only_a_first_microbatch_fills_the_cache(device):
    layer, x = te.Linear(32, 16, bias=False, device=device), randn(8, 32, device=device, seed=1)
    with te.autocast():
        before = layer(x, False)
        layer.weight.data.neg_()
        assert error(layer(x, False), -before) < 1e-3


def test_the_cache_serves_only_the_way_that_it_was_cast(device):
    layer, x = te.LayerNormMLP(32, 48, device=device), randn(8, 32, device=device, seed=0)
    with torch.inference_mode(), te.autocast():
        layer(x, True)
    for recipe in (RECIPES["current"], RECIPES["block"], None):
        assert all_same(step(layer, x, recipe, call=lambda x: layer(x, False)), step(layer, x, recipe))


@pytest.mark.parametrize("change", [torch.nn.Module.cpu, lambda layer: layer.load_state_dict(layer.state_dict())])
def test_moving_or_loading_frees_the_cache(device, change):
    layer = te.Linear(32, 16, device=device)
    step(layer, torch.ones(8, 32, device=device), RECIPES["current"], call=lambda x: layer(x, True))
    planes = [weakref.ref(each) for each in table.slots[layer._projections[0].slots.index + WEIGHT].cache[1][:2]]
    assert all(plane() is not None for plane in planes)
    change(layer)
    assert all(plane() is None for plane in planes)


def with_main_grads(model, fill=0.0):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        module.fuse_wgrad_accumulation = True
    weights = [parameter for parameter in twin.parameters() if parameter.dim() == 2]
    for weight in weights:
        weight.main_grad = torch.full_like(weight, fill, dtype=torch.float32)
    return twin, weights


@pytest.mark.parametrize("recipe", [None, "current", "delayed", "block"])
def test_main_grad_is_overwritten_by_the_first_microbatch_and_sums_the_rest(device, recipe):
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "params_dtype": torch.bfloat16}
    layer = te.TransformerLayer(48, 72, 3, device=device, **options)  # with Q, K and V apart
    (twin, weights), totals = with_main_grads(layer, torch.nan), 0
    for i in range(3):
        x = randn(9, 2, 48, device=device, seed=i).bfloat16()
        want = step(layer, x, RECIPES[recipe], call=partial(layer, is_first_microbatch=i == 0))
        got = step(twin, x, RECIPES[recipe], call=partial(twin, is_first_microbatch=i == 0))
        assert len(got) == len(want) - len(weights) and torch.equal(got[0], want[0])
        totals += torch.cat([each.flatten().float() for each in want[2:] if each.dim() == 2])
    assert 0 < error(torch.cat([weight.main_grad.flatten() for weight in weights]), totals) < 4e-3


@pytest.mark.parametrize("recipe", [None, "current"])
def test_a_small_gradient_is_not_lost_beside_a_large_sum(device, recipe):
    layer = te.Linear(16, 16, fuse_wgrad_accumulation=True, device=device, params_dtype=torch.bfloat16)
    layer.weight.main_grad = torch.full((16, 16), 4096.0, device=device)
    ones = torch.ones(1, 16, device=device, dtype=torch.bfloat16)
    step(layer, ones, RECIPES[recipe], ones)
    assert (layer.weight.main_grad == 4097).all()


def test_a_megatron_style_trainers_attributes_are_followed(device):
    layer, x = (
        te.Linear(16, 8, bias=False, fuse_wgrad_accumulation=True, device=device),
        torch.ones(1, 16, device=device),
    )
    with pytest.raises(RuntimeError, match="needs a `main_grad`"):
        layer(x).sum().backward()
    layer.weight.main_grad = torch.zeros(16, 8, device=device)
    with pytest.raises(ValueError, match=r"main_grad is torch.float32 \[16, 8\]"):
        layer(x).sum().backward()
    buffer, hooked = torch.full((16, 8), 5.0, device=device).t(), []
    vars(layer.weight).update(get_main_grad=lambda: buffer, grad_added_to_main_grad=False, zero_out_wgrad=True)
    layer.weight.register_post_accumulate_grad_hook(lambda weight: hooked.append(weight.grad_added_to_main_grad))
    torch.compile(layer, backend="aot_eager")(x).sum().backward()
    assert hooked == [True] and not layer.weight.grad.any() and (buffer == 6).all()
    layer.weight.overwrite_main_grad = True
    layer(x, False).sum().backward()
    assert (buffer == 1).all()


def parallel_main_grads(group, device, recipe):
    model = parallel_pair(group, device)
    (twin, weights), x = with_main_grads(model, 1.0), randn(5, 16, device=device, seed=group.rank())
    want = [each for each in step(model, x, RECIPES[recipe])[2:] if each.dim() == 2]
    step(twin, x, RECIPES[recipe])
    assert max(error(weight.main_grad - 1, each) for weight, each in zip(weights, want)) < 2e-3


@pytest.mark.parametrize("recipe", [None, "current", "block"])
def test_tensor_parallel_layers_add_to_main_grad(ranks, recipe):
    ranks.run(3, parallel_main_grads, recipe)


def synced_and_clipped(group, device):
    torch.manual_seed(0)
    layer, mesh = te.Linear(16, 8, device=device), mesh_of()
    (twin, (weight,)), x, norms = with_main_grads(layer), randn(5, 16, device=device, seed=group.rank()), []
    for model in (layer, twin):
        model(x).square().sum().backward()
        te.sync_gradients(model, mesh)
        norms.append(te.clip_grad_norm_(model, 0.1, mesh))
    assert error(*norms) < 1e-6 and error(weight.main_grad, gradients(layer)[0]) < 1e-6 and weight.grad is None


def test_syncing_and_clipping_see_main_grad(ranks):
    ranks.run(4, synced_and_clipped)
