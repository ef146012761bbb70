"""Delayed scaling before a tensor has a history."""

import copy
import math
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.quantization import cast, first_steps
from distfp8.recipe import DelayedScaling, Format
from tests.helpers import error
from tests.quantization.model import (
    E4M3,
    GEMM_ERROR,
    all_same,
    current_scale,
    gradients,
    parallel_pair,
    randn,
    rounded,
    snapshot,
    step,
)

DELAYED = DelayedScaling(amax_history_len=4)
ONE_GEMM, TWO_GEMMS = 0.075, 0.13  # FP8's rounding with an E5M2 gradient. Saturation or underflow costs far more.


def linear(device):
    return te.Linear(32, 32, bias=False, device=device)


def awkward(device, seed=0):
    """An input that saturates at a scale of 1, and a gradient that vanishes."""
    return randn(24, 32, device=device, seed=seed, gain=1e4), randn(24, 32, device=device, seed=seed + 1, gain=1e-8)


def off(results, layer, x, dy):
    """The largest error of a linear's output and two gradients."""
    weight = layer.weight.detach()
    return max(map(error, results, (x @ weight.t(), dy @ weight, dy.t() @ x)))


@pytest.mark.parametrize("fp8_format", [Format.HYBRID, Format.E4M3])
def test_the_first_step_is_right_at_any_magnitude(device, fp8_format):
    rng = random.Random(0)
    for seed in range(40):
        layer, gains = (
            linear(device),
            [10 ** rng.uniform(-8, 8) if seed % 2 else 2 ** rng.uniform(-9, 9) for _ in "xwd"],
        )
        x, weight, dy = (randn(32, 32, device=device, seed=3 * seed + i, gain=gain) for i, gain in enumerate(gains))
        layer.weight.data = weight
        assert 0.01 < off(step(layer, x, DelayedScaling(fp8_format=fp8_format), dy), layer, x, dy) < ONE_GEMM, gains


@pytest.mark.parametrize(("amax", "fits"), [(0.49, False), (0.5, True), (3.3, True), (448.0, True), (449.0, False)])
def test_a_tensor_that_fits_a_scale_of_one_gets_it(device, amax, fits):
    layer, x = linear(device), randn(8, 32, device="cpu", seed=0)
    layer.weight.data, x = torch.eye(32, device=device), x / x.abs().max() * amax
    want = rounded(x, torch.tensor(1.0) if fits else current_scale(x, E4M3), E4M3)
    assert error(step(layer, x.to(device), DELAYED)[0], want) < GEMM_ERROR[device]


@pytest.mark.parametrize(("activation", "bias"), [("swiglu", False), ("gelu", True)])
def test_what_a_norm_or_an_activation_produces_is_measured_too(device, activation, bias):
    layer = te.LayerNormMLP(32, 128, activation=activation, bias=bias, device=device)
    layer.layer_norm_weight.data.fill_(1e-4)
    x, dy = awkward(device)
    want = step(layer, x, None, dy)
    assert max(map(error, step(layer, x, DELAYED, dy), want)) < TWO_GEMMS


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("converted", [False, True])
def test_an_untrained_layer_is_evaluated_by_each_inputs_own_range(device, mode, converted):
    layer = te.convert(nn.Linear(32, 32, bias=False, device=device), DELAYED) if converted else linear(device)
    before = snapshot(layer)
    for gain in (1e4, 1e-5, 1.0):
        x = randn(24, 32, device=device, seed=0, gain=gain)
        with mode(), nullcontext() if converted else te.autocast(recipe=DELAYED):
            assert 0.01 < error(layer(x), x @ layer.weight.t()) < 0.06
    assert all_same(snapshot(layer), before)


@pytest.mark.parametrize("warmup_steps", [0, 1])
@pytest.mark.parametrize("useless", [0.0, math.inf, math.nan])
def test_steps_without_a_usable_amax_do_not_count(device, useless, warmup_steps):
    layer, (x, dy), recipe = linear(device), awkward(device), DelayedScaling(warmup_steps=warmup_steps)
    for _ in range(3):
        step(layer, useless * x, recipe, useless * dy)
    resumed = copy.deepcopy(layer)
    for model in (layer, resumed, layer, resumed):
        assert off(step(model, x, recipe, dy), model, x, dy) < ONE_GEMM


def test_a_layer_that_first_runs_late_or_first_gets_a_gradient_late_is_right(device):
    early, late, (x, dy) = linear(device), linear(device), awkward(device)
    for _ in range(3):
        with te.autocast(recipe=DELAYED):
            early(x)
    assert max(off(step(layer, x, DELAYED, dy), layer, x, dy) for layer in (early, late)) < ONE_GEMM


def test_microbatches_before_the_first_update_each_get_their_own_scale(device):
    layer, (x, dy), gains = linear(device), awkward(device), (1.0, 1e-8, 1e4)
    inputs = [(gain * x).requires_grad_() for gain in gains]
    with te.autocast(recipe=DELAYED):
        outputs = [layer(each) for each in inputs]
    for gain, each, y in zip(gains, inputs, outputs):
        y.backward(gain * dy)
        assert off([y, each.grad, *gradients(layer)], layer, each.detach(), gain * dy) < ONE_GEMM


@pytest.mark.parametrize("converted", [False, True])
def test_weights_that_are_loaded_without_scales_start_afresh(device, converted):
    plain, (x, dy) = nn.Linear(32, 32, bias=False, device=device), awkward(device)
    layer = te.convert(copy.deepcopy(plain), DELAYED) if converted else linear(device)
    run = partial(step, layer, recipe=DELAYED)
    if converted:

        def run(x, dy):
            (y := layer(x := x.clone().requires_grad_())).backward(dy)
            return y, x.grad, *gradients(layer)

    for _ in range(3):
        assert off(run(x=1e-9 * x, dy=1e14 * dy), layer, 1e-9 * x, 1e14 * dy) < ONE_GEMM
    layer.load_state_dict({"weight": 1e5 * plain.weight})
    assert max(off(run(x=x, dy=dy), layer, x, dy) for _ in range(3)) < ONE_GEMM


def in_flight(call, model, x, dy):
    """Two forwards before their backwards, twice, so that an update comes between the first one and its recompute."""
    results = []
    for gains in ((1.0, 0.3), (2.0, 0.1)):
        inputs = [(gain * x).requires_grad_() for gain in gains]
        outputs = [te.autocast(recipe=DELAYED)(call)(each) for each in inputs]
        for gain, each, y in zip(gains, inputs, outputs):
            y.backward(gain * dy)
            results += [y.detach(), each.grad, *gradients(model)]
    return results + list(snapshot(model).values())


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda model: partial(checkpoint, model, use_reentrant=False), id="checkpoint"),
        pytest.param(lambda model: partial(checkpoint, model, use_reentrant=True), id="reentrant"),
        pytest.param(
            lambda model: compiled(lambda x: checkpoint(model, x, use_reentrant=False)),
            id="compiled",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_recompute_takes_the_first_scale_of_its_forward(device, wrap):
    model = nn.Sequential(linear(device), te.LayerNormMLP(32, 32, activation="relu", bias=False, device=device))
    twin = copy.deepcopy(model)
    assert all_same(in_flight(wrap(twin), twin, *awkward(device)), in_flight(model.forward, model, *awkward(device)))


def test_it_changes_no_bit_if_the_host_never_hears_of_the_histories(device, monkeypatch):
    model = te.LayerNormMLP(32, 128, activation="swiglu", bias=False, device=device, params_dtype=torch.bfloat16)
    twin, (x, dy) = copy.deepcopy(model), (each.bfloat16() for each in awkward(device))
    want = in_flight(model.forward, model, x, dy)
    monkeypatch.setattr(first_steps, "report", lambda _: None)
    assert all_same(in_flight(partial(checkpoint, twin, use_reentrant=False), twin, x, dy), want)


def test_a_steady_step_measures_no_tensor_beforehand(device, monkeypatch):
    layer, (x, dy), counts, first = te.LayerNormMLP(32, 32, device=device), awkward(device), [], cast.first_scale
    monkeypatch.setattr(cast, "first_scale", lambda *args: counts.append(counts.pop() + 1) or first(*args))
    for number in range(5):
        counts.append(0)
        step(layer, x, DELAYED, dy)[0].sum().item()  # by which the reports have arrived
        if number == 3:
            layer = copy.deepcopy(layer)
    assert counts[0] == 6 and counts[1] <= 2 and counts[2:] == [0, 0, 0]


@pytest.mark.gpu
def test_the_first_steps_never_wait_for_the_gpu():
    layer, (x, dy) = te.LayerNormMLP(32, 32, device="cuda"), awkward("cuda")
    step(copy.deepcopy(layer), x, DELAYED, dy)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [step(layer, x, DELAYED, dy) for _ in range(4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert max(map(error, results[0], step(layer, x, None, dy))) < TWO_GEMMS


def sharded_first_steps(group, device, deaf):
    """The ranks' tensors lie far apart, and rank 0's alone would fit a scale of 1."""
    torch.manual_seed(0)
    model, rank = parallel_pair(group, device), group.rank()
    x, dy = (randn(8, 16, device=device, seed=2 * rank + i) for i in range(2))
    x, dy = x * (1e3 if rank else 10.0), dy * 1e-8 * (1 + 3 * rank)
    want, results = step(model, x, None, dy), []
    step(model, 0 * x, DELAYED, math.inf * dy if rank else dy)
    model.load_state_dict({key: value for key, value in snapshot(model).items() if "1.fp8" not in key})
    with pytest.MonkeyPatch.context() as patch:
        if deaf and rank:
            patch.setattr(first_steps, "report", lambda _: None)
        for _ in range(3):
            results += (got := step(model, x, DELAYED, dy, call=partial(checkpoint, model, use_reentrant=False)))
            assert max(map(error, got, want)) < TWO_GEMMS
    return results


def hears_late_on_some_ranks(group, device):
    return all_same(sharded_first_steps(group, device, True), sharded_first_steps(group, device, False))


@pytest.mark.parametrize("size", [2, 3])
def test_sequence_parallel_ranks_share_their_first_scales_whenever_each_hears(ranks, size):
    assert all(ranks.run(size, hears_late_on_some_ranks))
