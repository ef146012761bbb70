import copy
import math

import pytest
import torch

import distfp8 as te
from distfp8.recipe import DelayedScaling
from tests.helpers import error, same_bits
from tests.quantization.model import GEMM_ERROR, RECIPES, all_same, parallel_pair, randn, snapshot, step

DELAYED = RECIPES["delayed"]
recipes = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
sizes = pytest.mark.parametrize("size", [2, 3, 4])


def finite(*tensors):
    return all(bool(tensor.isfinite().all()) for tensor in tensors)


@recipes
@pytest.mark.parametrize("amax", [0.0, 1e-38, 1e38])
def test_extreme_amaxes_give_usable_scales(device, recipe, amax):
    layer, x = te.Linear(16, 16, bias=False, device=device), torch.randn(8, 16, device=device)
    x, dy = x / x.abs().max() * amax, torch.randn(8, 16, device=device) / 16
    layer.weight.data.normal_(0, 1000.0 if amax < 1 else 0.02)
    y, dx, dw = [step(layer, x, recipe, dy) for _ in range(2)][1]
    assert finite(y, dx, dw)
    assert error(y, x.double() @ layer.weight.double().t()) < 0.06


def spoiled(tensor, value):
    tensor = tensor.clone()
    tensor[1, 2] = value
    return tensor


@recipes
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("where", ["input", "weight", "gradient"])
def test_an_overflow_is_seen_and_does_not_poison_later_steps(device, recipe, value, where):
    layer = te.Linear(16, 16, bias=False, device=device)
    x, dy, weight = torch.randn(8, 16, device=device), torch.randn(8, 16, device=device), layer.weight.data
    want = [step(layer, x, recipe, dy) for _ in range(2)][1]
    layer.weight.data = spoiled(weight, value) if where == "weight" else weight
    bad = [spoiled(tensor, value) if where == name else tensor for name, tensor in (("input", x), ("gradient", dy))]
    y, dx, dw = step(layer, bad[0], recipe, bad[1])
    assert [finite(y), finite(dx), finite(dw)] == [where == "gradient", where == "input", where == "weight"]
    layer.weight.data = weight
    assert all(all_same(step(layer, x, recipe, dy), want) for _ in range(2))


def test_a_finite_value_beyond_a_delayed_scale_saturates(device):
    layer, x = te.Linear(16, 16, bias=False, device=device), torch.ones(8, 16, device=device)
    want = [step(layer, x, DELAYED)[0] for _ in range(2)][1]
    assert same_bits(step(layer, 1e30 * x, DELAYED, x)[0], want)


@recipes
def test_a_gradient_scaler_skips_the_step_that_overflowed(device, recipe):
    layer, x = te.LayerNormMLP(16, 32, device=device), torch.randn(8, 16, device=device)
    scaler, optimizer = torch.amp.GradScaler(device, init_scale=2.0**16), torch.optim.SGD(layer.parameters(), 0.1)
    moved = []
    for _ in range(2):
        before = layer.fc2_weight.detach().clone()
        with torch.autocast(device, torch.float16), te.autocast(recipe=recipe):
            y = layer(x)
        scaler.scale(y.float()[0, 0]).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append(not same_bits(layer.fc2_weight, before))
    assert moved == [False, True] and finite(*layer.parameters())


def overflow_on_one_rank(group, device):
    seen = []
    for recipe in RECIPES.values():
        model, x = parallel_pair(group, device), randn(4, 16, device=device, seed=group.rank())
        for value in (1.0, math.nan, math.inf, 1.0):
            results = step(model, spoiled(x, value) if group.rank() == 1 else x, recipe)
            seen.append(finite(results[2]))
        seen.append(finite(*results, *model.state_dict().values()))
    return seen


@sizes
def test_every_rank_sees_one_ranks_overflow_and_recovers(ranks, size):
    assert ranks.run(size, overflow_on_one_rank) == [[True, False, False, True, True] * 2] * size


CHANGES = {
    "in place": lambda layer: layer.weight.detach().neg_(),
    "through data": lambda layer: layer.weight.data.neg_(),
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "new parameter": lambda layer: setattr(layer, "weight", torch.nn.Parameter(-layer.weight.data)),
    "loaded": lambda layer: layer.load_state_dict(layer.state_dict() | {"weight": -layer.weight.data}),
}


@recipes
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_weight_is_used_at_once(device, recipe, change):
    layer, x = te.Linear(16, 16, bias=False, device=device), torch.randn(8, 16, device=device)
    before = [step(layer, x, recipe)[0] for _ in range(2)][1]
    change(layer)
    assert error(step(layer, x, recipe)[0], -before) < GEMM_ERROR[device]


def evaluation_leaves_no_trace(model, x, group=None):
    twin = copy.deepcopy(model)
    for _ in range(3):
        before = snapshot(model)
        for context in (torch.no_grad, torch.inference_mode):
            with context(), te.autocast(recipe=DELAYED, amax_reduction_group=group):
                model(50 * x)
        with te.autocast(recipe=DELAYED), torch.no_grad():
            model(50 * x)
        assert all_same(snapshot(model), before)
        assert all_same(step(model, x, DELAYED, group=group), step(twin, x, DELAYED, group=group))
    return True


def test_evaluation_leaves_no_trace(device):
    assert evaluation_leaves_no_trace(te.LayerNormMLP(16, 32, device=device), torch.randn(8, 16, device=device))


def test_a_frozen_layer_keeps_the_scales_of_a_trained_one(device):
    layer, x = te.Linear(16, 16, device=device), torch.randn(8, 16, device=device)
    frozen = copy.deepcopy(layer).requires_grad_(False)
    for gain in (1.0, 3.1, 0.2):
        assert all_same(step(frozen, gain * x, DELAYED), step(layer, gain * x, DELAYED)[:2])
    with te.autocast(recipe=DELAYED):
        frozen(torch.full_like(x, 64.0))
    assert frozen.state_dict()["fp8_scale"][0] == 7


def test_a_layer_used_twice_records_the_larger_amax(device):
    layer, ones = te.Linear(16, 16, device=device), torch.ones(8, 16, device=device)
    with te.autocast(recipe=DELAYED):
        outputs = [layer(4 * ones), layer(2 * ones)]
    torch.autograd.backward(outputs, [3 * ones, 5 * ones])
    state = layer.state_dict()
    assert state["fp8_amax_history"][0].tolist() == [4, 0, 0, 0] and state["fp8_amax"].tolist() == [0, 0, 5]


def test_an_idle_layer_neither_ages_nor_spends_its_warmup(device):
    recipe, x = DelayedScaling(amax_history_len=2, warmup_steps=2), torch.randn(8, 16, device=device)
    idle, busy = te.Linear(16, 16, device=device), te.Linear(16, 16, device=device)
    twin = copy.deepcopy(idle)
    want = [step(twin, gain * x, recipe) for gain in (3.1, 1.0, 0.7)]
    for gain, results in zip((3.1, 1.0, 0.7), want):
        assert all_same(step(idle, gain * x, recipe), results)
        for _ in range(3):
            step(busy, x, recipe)
