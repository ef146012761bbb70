"""GroupedLinear, beside plain PyTorch and beside a Linear for each expert."""

import copy
import random

import pytest
import torch

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.helpers import error, same_bits

RECIPES = {"current": Float8CurrentScaling(), "delayed": DelayedScaling(), "block": Float8BlockScaling()}
COUNTS = [5, 0, 19]


def experts(device, count=3, **options):
    layer = te.GroupedLinear(count, 32, 48, device=device, **options)
    for each in layer.parameters():
        if each.requires_grad:
            torch.nn.init.normal_(each)
    return layer


def tokens(device, count=24):
    return torch.randn(count, 32, device=device, requires_grad=True)


def plainly(layer, x, counts):
    parts = enumerate(x.split(counts))
    return torch.cat([part @ getattr(layer, f"weight{i}").T + getattr(layer, f"bias{i}") for i, part in parts])


def results(y, x, parameters):
    return y, *torch.autograd.grad(y.square().sum(), [x, *parameters])


@pytest.mark.parametrize("seed", range(8))
def test_any_counts_give_pytorchs_results(device, seed):
    draw = random.Random(seed)
    counts = [draw.choice([0, 1, draw.randrange(40)]) for _ in range(draw.randint(1, 5))]
    layer, x = experts(device, len(counts), params_dtype=torch.float64), tokens(device, sum(counts)).double()
    got = results(layer(x, torch.tensor(counts) if seed % 2 else counts), x, layer.parameters())
    assert max(map(error, got, results(plainly(layer, x, counts), x, layer.parameters()))) < 1e-12


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_expert_is_a_linear_with_scales_of_its_own(device, recipe):
    layer, linears = experts(device), torch.nn.ModuleList(te.Linear(32, 48, device=device) for _ in COUNTS)
    for own, theirs in zip(layer.parameters(), linears.parameters()):
        theirs.data.copy_(own)
    for counts in (COUNTS, COUNTS[::-1], [0, 24, 0], COUNTS):
        x = tokens(device) * torch.logspace(-2, 2, 24, device=device)[:, None]
        with te.autocast(recipe=RECIPES[recipe]):
            got, want = layer(x, counts), torch.cat([each(part) for each, part in zip(linears, x.split(counts))])
        assert all(map(same_bits, results(got, x, layer.parameters()), results(want, x, linears.parameters())))
        assert error(got, plainly(layer, x, counts)) > 0.01


@pytest.mark.slow
def test_a_compiled_model_takes_new_counts_without_a_new_graph(device):
    layer, x = experts(device), tokens(device)
    compiled = torch.compile(lambda x, counts: layer(2 * x, counts).tanh(), backend="aot_eager")
    for step, counts in enumerate(torch.tensor([COUNTS, COUNTS[::-1], [0, 24, 0], [1, 1, 22]])):
        with te.autocast(), torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            got, want = compiled(x, counts), layer(2 * x, counts).tanh()
        assert max(map(error, results(got, x, layer.parameters()), results(want, x, layer.parameters()))) < 1e-5


def test_a_state_dict_resumes_delayed_scaling(device):
    layer, resumed, x = experts(device), experts(device), tokens(device)

    def step(layer, x):
        with te.autocast(recipe=RECIPES["delayed"]):
            return results(layer(x, COUNTS), x, layer.parameters())

    step(layer, 3 * x)
    resumed.load_state_dict(copy.deepcopy(layer.state_dict()))
    assert {"weight0", "bias2", "gemm2_fp8_scale"} <= layer.state_dict().keys()
    assert all(map(same_bits, step(resumed, x), step(layer, x)))


@pytest.mark.parametrize("delayed", [False, True])
def test_main_grad_sums_the_microbatches_of_each_expert(device, delayed):
    layer, batches = experts(device, fuse_wgrad_accumulation=True, delay_wgrad_compute=delayed), []
    weights = [layer.weight0, layer.weight1, layer.weight2]
    for each in weights:
        each.main_grad = torch.full_like(each, 7.0)
    for first, counts in ((True, COUNTS), (False, [0, 20, 4])):
        batches.append((x := tokens(device), counts))
        layer(x, counts, first).square().sum().backward()
        layer.backward_dw()
    want = torch.autograd.grad(sum(plainly(layer, *each).square().sum() for each in batches), weights)
    assert max(error(each.main_grad, grad) for each, grad in zip(weights, want)) < 1e-5


def test_leading_dimensions_stay_and_the_biases_can_be_left_to_the_caller(device):
    layer, x = experts(device, return_bias=True), tokens(device)
    y, biases = layer(x.view(4, 6, 32), COUNTS)
    added = torch.stack(biases).repeat_interleave(torch.tensor(COUNTS, device=device), 0)
    assert y.shape == (4, 6, 48) and error(y.view(24, 48) + added, plainly(layer, x, COUNTS)) < 1e-5


def test_weights_in_fp8_load_from_wide_ones(device):
    wide, x = experts(device), tokens(device)
    with te.quantized_model_init():
        layer = experts(device)
    layer.load_state_dict(wide.state_dict())
    with te.autocast():
        assert layer.weight1.itemsize == 1 and error(layer(x, COUNTS), wide(x, COUNTS)) < 1e-5


def test_explain_lists_every_expert(device, capsys):
    layer = experts(device)
    with te.autocast():
        layer(tokens(device), COUNTS)
    te.explain(layer)
    text = capsys.readouterr().out
    assert all(f"weight{i}: 48 x 32" in text for i in range(3)) and "100.0%" in text, text


@pytest.mark.parametrize("counts", [[5, 19], [5, 1, 19], [25, -1, 0], [5.0, 0, 19], [COUNTS], 24, None])
def test_counts_that_do_not_fit_are_named(counts):
    with pytest.raises(ValueError, match="must be 3 counts that add up to 24 tokens"):
        experts("cpu")(tokens("cpu"), counts)
