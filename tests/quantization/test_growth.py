"""The host's work for a layer depends on no other layer, even with an autocast around each. It is counted in lines."""

import copy
import gc
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.quantization import stack, update
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from tests.quantization.model import all_same, gradients, randn, snapshot

SCALING = str(Path(update.__file__).parent)
DELAYED = partial(DelayedScaling, amax_history_len=2)  # as trainers do, each autocast gets a new one
WRAPS = {
    "plain": lambda fp8, layer, x: fp8(layer)(x),
    "checkpoint inside": lambda fp8, layer, x: fp8(checkpoint)(layer, x, use_reentrant=False),
    "checkpoint outside": lambda fp8, layer, x: checkpoint(fp8(layer), x, use_reentrant=False),
    "reentrant inside": lambda fp8, layer, x: fp8(checkpoint)(layer, x, use_reentrant=True),
    "reentrant outside": lambda fp8, layer, x: checkpoint(fp8(layer), x, use_reentrant=True),
}


def lines_run(function):
    """In distfp8.quantization, on this thread, where a CPU's backward runs too. A walk up the stack is left out."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        name = frame.f_code.co_filename
        return trace if name.startswith(SCALING) and not name.endswith("recompute.py") else None

    before = sys.gettrace()
    gc.disable()  # it would retire other tests' layers
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
        gc.enable()
    return count


def linears(count, device="cpu", **options):
    return [te.Linear(16, 16, device=device, init_method=nn.init.orthogonal_, **options) for _ in range(count)]


def forward(layers, x, wrap="plain", recipe=DELAYED, group=None):
    for layer in layers:
        x = WRAPS[wrap](te.autocast(recipe=recipe(), amax_reduction_group=group), layer.forward, x)
    return x


def work(layers, **options):
    """For each layer, in the first, second and third step."""

    def step():
        forward(layers, torch.ones(4, 16, requires_grad=True), **options).sum().backward()

    return [lines_run(step) / len(layers) for _ in range(3)]


def is_level(few, many):
    return all(ours < 1.05 * theirs for theirs, ours in zip(few, many))


@pytest.mark.parametrize("recipe", [DELAYED, Float8CurrentScaling], ids=["delayed", "current"])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_layer_costs_the_same_among_many(wrap, recipe):
    assert is_level(*(work(linears(count), wrap=wrap, recipe=recipe) for count in (2, 12)))


def test_idle_and_dead_layers_cost_nothing():
    alone, idle = work(linears(2)), linears(16)
    work(idle)
    linears(32)
    assert is_level(alone, work(linears(2)))


def test_layers_that_were_converted_one_by_one_cost_the_same_among_many():
    def each(count):
        model = nn.Sequential(*(te.convert(nn.Linear(16, 16, device="cpu"), DELAYED()) for _ in range(count)))
        return [lines_run(lambda: model(torch.ones(4, 16)).sum().backward()) / count for _ in range(3)]

    assert is_level(each(2), each(12))


def test_an_autocast_around_each_layer_gives_the_results_of_one_around_all(device):
    model = nn.Sequential(*linears(3, device))
    twin, results = copy.deepcopy(model), [[], []]
    calls = (partial(forward, model), te.autocast(recipe=DELAYED())(twin.forward))
    for kept, layers, call in zip(results, (model, twin), calls):
        for seed in range(4):
            (y := call(randn(4, 16, device=device, seed=seed, gain=3.0**seed))).square().sum().backward()
            kept += [y.detach(), *gradients(layers), *snapshot(layers).values()]
    assert all_same(*results)


@pytest.mark.parametrize("wrap", [name for name in WRAPS if name != "plain"])
def test_the_steps_of_other_layers_push_out_no_forward(wrap, monkeypatch):
    """With limits that a few layers reach: 5 microbatches of 6 layers are 30 steps."""
    monkeypatch.setattr(update, "KEPT_STEPS", 4)
    monkeypatch.setattr(update, "KEPT_OWN_STEPS", 5)
    monkeypatch.setattr(update, "_rings", {})
    model, results = nn.Sequential(*linears(6)), []
    for layers, how in ((copy.deepcopy(model), "plain"), (model, wrap)):
        for _ in range(3):
            inputs = [randn(4, 16, device="cpu", seed=i, gain=2.0**i).requires_grad_() for i in range(5)]
            for y in [forward(layers, x, how) for x in inputs]:
                y.square().sum().backward()
        results.append(gradients(layers))
    assert all_same(*results)
    outputs = [forward(model, x, wrap) for x in [*inputs, inputs[0]]]
    with pytest.raises(RuntimeError, match="not among the last"):
        outputs[0].sum().backward()


def test_a_recompute_whose_scales_were_overwritten_raises(monkeypatch):
    monkeypatch.setattr(update, "KEPT_STEPS", 0)
    monkeypatch.setattr(update, "_rings", {})
    monkeypatch.setattr(update.table, "alive", 0)
    (layer, other), x = linears(2), torch.ones(4, 16, requires_grad=True)
    y = [forward([layer], x, "checkpoint inside") for _ in range(2)][1]
    forward([other] * 8, x)
    with pytest.raises(RuntimeError, match="not among the last"):
        y.sum().backward()


def test_a_recompute_whose_region_was_forgotten_raises(monkeypatch):
    monkeypatch.setattr(stack, "KEPT_REGIONS", 8)
    layers, x = linears(1), torch.ones(4, 16, requires_grad=True)
    outputs = [forward(layers, x, "checkpoint inside", Float8CurrentScaling) for _ in range(12)]
    outputs[-8].sum().backward()
    with pytest.raises(RuntimeError, match="more than 8 autocast regions"):
        outputs[0].sum().backward()
