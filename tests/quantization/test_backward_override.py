import copy

import pytest
import torch

import distfp8 as te
from distfp8.recipe import Float8BlockScaling, Float8CurrentScaling
from tests.helpers import error
from tests.quantization.model import E4M3, current_scale, parallel_pair, randn, rounded, step

overrides = pytest.mark.parametrize("override", ["high_precision", "dequantized"])
kinds = pytest.mark.parametrize("kind", [Float8CurrentScaling, Float8BlockScaling])


@overrides
@pytest.mark.parametrize("saves_input", [False, True])
def test_the_forward_is_fp8_and_the_backward_multiplies_what_was_asked_for(device, override, saves_input):
    layer = te.Linear(19, 21, bias=False, save_original_input=saves_input, device=device)
    x, dy = randn(7, 19, device=device, seed=0), randn(7, 21, device=device, seed=1)
    y, dx, dw = step(layer, x, Float8CurrentScaling(backward_override=override), dy)
    assert torch.equal(y, step(layer, x, Float8CurrentScaling(), dy)[0])
    x, w = (
        rounded(each, current_scale(each.cpu(), E4M3).to(device), E4M3) if override == "dequantized" else each.double()
        for each in (x, layer.weight.detach())
    )
    assert error(dx, dy.double() @ w) < 1e-5 and error(dw, dy.double().t() @ x) < 1e-5


@overrides
@kinds
@pytest.mark.parametrize("frozen", [False, True])
def test_a_fused_mlp_matches_its_parts(device, kind, override, frozen):
    mlp, recipe = te.LayerNormMLP(24, 40, activation="relu", device=device), kind(backward_override=override)
    parts = torch.nn.Sequential(
        te.LayerNorm(24, device=device),
        te.Linear(24, 40, device=device),
        torch.nn.ReLU(),
        te.Linear(40, 24, device=device),
    )
    x, dy = randn(9, 24, device=device, seed=0), randn(9, 24, device=device, seed=1)
    results = []
    for ours, theirs in zip(mlp.parameters(), parts.parameters()):
        theirs.data.copy_(ours)
    for model in (mlp, parts):
        for parameter in list(model.parameters())[: 4 * frozen]:
            parameter.requires_grad_(False)
        with te.autocast(recipe=recipe):
            y = model(x)
        results.append(torch.autograd.grad(y, [p for p in model.parameters() if p.requires_grad], dy))
    assert max(map(error, *results)) < 1e-4


@overrides
def test_compiling_changes_nothing(device, override):
    torch._dynamo.reset()
    mlp, x = te.LayerNormMLP(24, 40, activation="swiglu", device=device), randn(9, 24, device=device, seed=0)
    recipe, compiled = (
        Float8CurrentScaling(backward_override=override),
        torch.compile(mlp, backend="aot_eager", fullgraph=True),
    )
    assert max(map(error, step(mlp, x, recipe, call=compiled), step(mlp, x, recipe))) < 1e-5


def sequence_parallel(group, device, recipe):
    """The first layer's gradients, whose backward uses both of a pair's gathers."""
    model, x = parallel_pair(group, device), randn(6, 16, device=device, seed=group.rank())
    dy = randn(6, 16, device=device, seed=2 + group.rank())
    return max(map(error, step(model, x, recipe, dy)[1:4], step(copy.deepcopy(model), x, None, dy)[1:4]))


@kinds
def test_sequence_parallel_gradients_see_only_the_rounding_that_was_asked_for(ranks, kind):
    assert max(ranks.run(2, sequence_parallel, kind(backward_override="high_precision"))) < 1e-5
    assert all(0.01 < each < 0.06 for each in ranks.run(2, sequence_parallel, kind(backward_override="dequantized")))
