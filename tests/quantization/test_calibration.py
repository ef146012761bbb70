from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from tests.helpers import error
from tests.quantization.model import all_same, gradients, parallel_pair, randn, snapshot, step

RECIPE = DelayedScaling(amax_history_len=4)
calibration = partial(te.autocast, enabled=False, calibrating=True, recipe=RECIPE)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_outputs_stay_unquantized_while_the_scales_are_fitted(device, mode):
    layer, x = te.Linear(16, 24, device=device), randn(5, 16, device=device, seed=0, gain=1e4)
    with mode(), te.autocast(enabled=False, calibrating=True):
        y, _ = layer(x), layer(x / 2)
    assert torch.equal(y, layer(x))
    torch.testing.assert_close(
        layer.state_dict()["fp8_scale"][:2], 448 / torch.stack([x.abs().max(), layer.weight.detach().abs().max()])
    )
    assert 0.01 < error(step(layer, x, DelayedScaling())[0], y) < 0.06  # a scale of 1 would saturate


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: partial(checkpoint, model, use_reentrant=False),
        lambda model: partial(checkpoint, model, use_reentrant=True),
        partial(torch.compile, backend="aot_eager", fullgraph=True),
    ],
    ids=["eager", "checkpoint", "reentrant", "compile"],
)
def test_training_while_calibrating_prepares_every_scale(device, wrap):
    torch._dynamo.reset()
    model, x = te.LayerNormMLP(16, 32, device=device), randn(5, 16, device=device, seed=0).requires_grad_()
    dy, call = randn(5, 16, device=device, seed=1, gain=1e-8), wrap(model)
    want = step(model, x, None, dy)
    for _ in range(2):
        with calibration():
            y = call(x)
        y.backward(dy)
        assert max(map(error, [y, *gradients(model)], [want[0], *want[2:]])) < 1e-6
    assert model.state_dict()["fc1_fp8_steps"][:, 0].tolist() == [2, 2, 1]
    assert max(map(error, step(model, x, RECIPE, dy), want)) < 0.15  # a scale of 1 would lose all of dy


def test_evaluation_in_fp8_updates_the_scales_only_while_calibrating(device):
    model, x = te.convert(nn.Linear(16, 16, device=device), RECIPE), torch.full((4, 16), 2.0, device=device)
    before = snapshot(model)
    with torch.no_grad(), te.autocast(recipe=RECIPE):
        model(x)
    with torch.no_grad(), calibration(recipe=Float8CurrentScaling()):
        model(x)
    assert all_same(snapshot(model), before)
    with torch.no_grad(), calibration(enabled=True):
        model(x)
    assert model.state_dict()["fp8_scale"][0] == 224


def calibrated_ranks(group, device):
    model = parallel_pair(group, device)
    with torch.no_grad(), calibration():
        model(torch.full((4, 16), 1.0 + group.rank(), device=device))
    return model.state_dict()["0.fp8_scale"][0].item()


def test_tensor_parallel_ranks_share_their_amaxes(ranks):
    assert ranks.run(2, calibrated_ranks) == [224, 224]
