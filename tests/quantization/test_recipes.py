import copy
import gc
import pickle

import pytest
import torch

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format, QParams
from tests.helpers import error, same_bits
from tests.quantization.model import (
    GEMM_ERROR,
    RECIPES,
    History,
    all_same,
    current_scale,
    formats,
    products,
    randn,
    snapshot,
    step,
)

GAINS = (1.0, 7.0, 0.3, 0.11, 0.05, 2.3, 0.7)


def by_position(history):
    """Tells every row from every other, and adds exactly."""
    return (history * torch.arange(1, len(history) + 1, device=history.device)[:, None]).amax(0)


def smoothed(amax, old_scale, fp8_max, recipe):
    return (old_scale + torch.full_like(amax, fp8_max) / amax) / 2 ** (1 + recipe.margin)


DELAYED = {
    "default": {},
    "short": {"amax_history_len": 3},
    "one": {"amax_history_len": 1},
    "margin": {"margin": 3, "amax_history_len": 2},
    "most_recent": {"amax_compute_algo": "most_recent", "amax_history_len": 4},
    "amax_function": {"amax_compute_algo": by_position, "amax_history_len": 4},
    "scale_function": {"scaling_factor_compute_algo": smoothed, "margin": 1, "amax_history_len": 2},
    "warmup": {"warmup_steps": 3, "amax_history_len": 2},
    "e4m3": {"fp8_format": Format.E4M3, "amax_history_len": 2},
}


@pytest.mark.parametrize("unfused", "01")
@pytest.mark.parametrize("options", DELAYED.values(), ids=DELAYED)
def test_delayed_scaling_follows_its_formulas(device, options, unfused, monkeypatch):
    monkeypatch.setenv("NVTE_UNFUSED_FP8_UPDATE", unfused)
    recipe, layer = DelayedScaling(**options), te.Linear(32, 16, bias=False, device=device)
    histories = [History(recipe, dtype) for dtype in formats(recipe)]
    for gain in GAINS:
        x, dy = torch.randn(24, 32) * gain, torch.randn(24, 16) / gain
        layer.weight.data.mul_(0.9)
        tensors = (x, layer.weight.detach().cpu(), dy)
        scales = [history.step(tensor) for history, tensor in zip(histories, tensors)]
        results = step(layer, x.to(device), recipe, dy.to(device))
        assert max(map(error, results, products(tensors, scales, recipe))) < GEMM_ERROR[device]
        assert layer.state_dict()["fp8_scale"][:2].tolist() == [history.scale.item() for history in histories[:2]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fp8_format": Format.E4M3},
        {"use_power_2_scales": True},
        {"fp8_quant_fwd_inp": QParams(amax_epsilon=37.0), "fp8_quant_bwd_grad": QParams(power_2_scale=True)},
        {"fp8_quant_fwd_weight": QParams(True, 900.0), "fp8_quant_bwd_grad": QParams(amax_epsilon=1e-3)},
    ],
)
def test_current_scaling_follows_its_formulas(device, options):
    recipe, layer = Float8CurrentScaling(**options), te.Linear(32, 16, bias=False, device=device)
    tensors = x, _, dy = torch.randn(24, 32), layer.weight.detach().cpu(), torch.randn(24, 16)
    parameters = (recipe.fp8_quant_fwd_inp, recipe.fp8_quant_fwd_weight, recipe.fp8_quant_bwd_grad)
    scales = [
        current_scale(tensor, dtype, recipe.use_power_2_scales or own.power_2_scale, own.amax_epsilon)
        for tensor, dtype, own in zip(tensors, formats(recipe), parameters)
    ]
    results = step(layer, x.to(device), recipe, dy.to(device))
    assert max(map(error, results, products(tensors, scales, recipe))) < GEMM_ERROR[device]


def test_nested_autocasts_restore_the_outer_one_and_share_its_update(device):
    layer, x = te.Linear(16, 16, device=device), randn(8, 16, device=device, seed=0)
    plain, current = layer(x), step(layer, x, RECIPES["current"])[0]
    with te.autocast(recipe=RECIPES["delayed"]):
        first = layer(x)
        with te.autocast(enabled=False):
            assert same_bits(layer(x), plain)
            with te.autocast(recipe=RECIPES["delayed"]):
                layer(2 * x)
        with te.autocast():
            assert same_bits(layer(x), current)
        assert same_bits(layer(x), first)
    assert same_bits(layer(x), plain) and not same_bits(first, current) and not same_bits(first, plain)
    assert layer.state_dict()["fp8_amax_history"][0].tolist() == [2 * x.abs().max().item(), 0, 0, 0]


def test_fp8_autocast_and_the_decorator_are_autocast(device):
    layer, x = te.Linear(16, 16, device=device), randn(8, 16, device=device, seed=0)
    recipe = Float8CurrentScaling(use_power_2_scales=True)
    want = step(layer, x, recipe)[0]
    with te.fp8_autocast(fp8_recipe=recipe):
        assert same_bits(layer(x), want)
    assert same_bits(te.autocast(recipe=recipe)(layer.forward)(x), want)


def test_an_exception_leaves_the_autocast_and_skips_its_update(device):
    layer, x = te.Linear(16, 16, device=device), randn(8, 16, device=device, seed=0)
    plain = layer(x)
    with pytest.raises(ValueError, match="16 features"), te.autocast(recipe=RECIPES["delayed"]):
        layer(layer(x)[:, :3])
    assert same_bits(layer(x), plain) and layer.state_dict()["fp8_scale"].tolist() == [1, 1, 1]


def test_each_layer_is_updated_under_its_own_recipe(device):
    recipes = [DelayedScaling(amax_history_len=2), DelayedScaling(margin=2, amax_history_len=5)]
    layers = [te.Linear(16, 16, device=device) for _ in recipes]
    x = torch.full((8, 16), 2.0, device=device)
    with te.autocast(recipe=recipes[0]):
        layers[0](x)
        with te.autocast(recipe=recipes[1]):
            layers[1](x)
    assert [layer.state_dict()["fp8_scale"][0].item() for layer in layers] == [224, 56]


def test_a_backward_may_outlive_its_layer(device):
    layer, x = te.Linear(16, 16, device=device), randn(8, 16, device=device, seed=0).requires_grad_()
    want, twin = step(copy.deepcopy(layer), x, RECIPES["delayed"]), layer.weight
    with te.autocast(recipe=RECIPES["delayed"]):
        y = layer(x)
    del layer
    gc.collect()
    y.backward(y.detach())
    assert all_same([x.grad, twin.grad], want[1:3])


def test_a_copy_starts_from_the_same_state_and_then_has_its_own(device):
    layer, x = te.Linear(16, 16, device=device), randn(8, 16, device=device, seed=0)
    step(layer, x, RECIPES["delayed"])
    twin, before = copy.deepcopy(layer), snapshot(layer)
    want = step(layer, 3 * x, RECIPES["delayed"])
    assert all_same(snapshot(twin), before)
    assert all_same(step(twin, 3 * x, RECIPES["delayed"]), want)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (DelayedScaling, {"margin": float("nan")}),
        (DelayedScaling, {"amax_history_len": 0}),
        (DelayedScaling, {"amax_compute_algo": "mean"}),
        (DelayedScaling, {"scaling_factor_compute_algo": 2}),
        (DelayedScaling, {"warmup_steps": -1}),
        (DelayedScaling, {"fp8_format": Format.E5M2}),
        (DelayedScaling, {"backward_override": "high_precision"}),
        (Float8CurrentScaling, {"fp8_format": "HYBRID"}),
        (Float8CurrentScaling, {"fp8_gemm_fprop": True}),
        (Float8CurrentScaling, {"fp8_quant_bwd_grad": None}),
        (Float8BlockScaling, {"fp8_gemm_wgrad": QParams()}),
        (Float8CurrentScaling, {"backward_override": "bf16"}),
        (QParams, {"amax_epsilon": -1.0}),
        (te.autocast, {"recipe": "delayed"}),
        (te.autocast, {"enabled": DelayedScaling()}),
        (te.autocast, {"calibrating": DelayedScaling()}),
        (QParams, {"stochastic_rounding": True}),
        (te.autocast, {"amax_reduction_group": [0, 1]}),
    ],
)
def test_a_bad_argument_names_itself(make, arguments):
    with pytest.raises((ValueError, NotImplementedError), match=next(iter(arguments))):
        make(**arguments)


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (DelayedScaling, "margin", 3),
        (Float8CurrentScaling, "use_power_2_scales", True),
        (Float8CurrentScaling, "fp8_quant_fwd_inp", QParams(power_2_scale=True)),
        (Float8BlockScaling, "fp8_format", Format.HYBRID),
    ],
)
def test_a_changed_recipe_is_one_that_was_built_so(device, make, name, value):
    layer, x, recipe = te.Linear(16, 16, device=device), 3 * torch.randn(8, 16, device=device), make()

    def results(recipe):
        fresh = copy.deepcopy(layer)
        with te.autocast(recipe=recipe):
            y = fresh(x)
        y.backward(x)
        return y, fresh.weight.grad, fresh.state_dict().get("fp8_scale", x)

    before = results(recipe)
    setattr(recipe, name, value)
    assert recipe == make(**{name: value}) == pickle.loads(pickle.dumps(recipe))
    assert all(map(same_bits, results(recipe), results(make(**{name: value}))))
    assert not all(map(same_bits, results(recipe), before)) and all(map(same_bits, results(make()), before))


def test_a_change_waits_for_the_next_autocast_and_spares_the_default(device):
    layer, recipe = te.Linear(16, 16, device=device), DelayedScaling()
    with te.autocast(recipe=recipe):
        recipe.margin = 2
        layer(torch.full((8, 16), 2.0, device=device))
    assert layer.state_dict()["fp8_scale"][0] == 224
    te.get_default_recipe().use_power_2_scales = True
    assert te.get_default_recipe() == Float8CurrentScaling()


def test_a_bad_change_names_itself_and_leaves_the_recipe_as_it_was():
    recipe = DelayedScaling()
    with pytest.raises(ValueError, match="amax_history_len"):
        recipe.amax_history_len = 0
    with pytest.raises(ValueError, match="reduce_amax='False'"):
        recipe.reduce_amax = "False"
    with pytest.raises(AttributeError, match="no field 'margins'"):
        recipe.margins = 1
    assert recipe == DelayedScaling()


def test_a_failing_amax_function_is_named_and_spares_other_layers(device):
    layer, x = te.Linear(16, 16, device=device), torch.full((8, 16), 2.0, device=device)
    with pytest.raises(ValueError, match="amax_compute_algo returned shape"):
        step(layer, x, DelayedScaling(amax_compute_algo=lambda history: history, amax_history_len=3))
    other = te.Linear(16, 16, device=device)
    step(other, x, RECIPES["delayed"])
    assert other.state_dict()["fp8_scale"][0] == 224
