import copy
import io
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling

RECIPES = {
    "current": Float8CurrentScaling(),
    "delayed": DelayedScaling(amax_history_len=3),
    "warmed": DelayedScaling(amax_history_len=3, warmup_steps=2),
    "block": Float8BlockScaling(),
}
recipes = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
whole = partial(torch.compile, backend="aot_eager", fullgraph=True)


def mlp(device, linear=nn.Linear):
    return nn.Sequential(linear(16, 40, device=device), nn.ReLU(), linear(40, 16, bias=False, device=device))


def train(model, device, call=None, steps=range(4), context=nullcontext):
    """Outputs and gradients, with inputs whose range keeps changing."""
    results = []
    for step in steps:
        x = torch.randn(9, 16, generator=torch.Generator().manual_seed(step)).to(device) * 1.7**step
        with context():
            y = (call or model)(x.requires_grad_())
        model.zero_grad()
        y.square().sum().backward()
        results += [y, x.grad, *(parameter.grad for parameter in model.parameters())]
    return results


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@recipes
def test_a_converted_model_is_our_layers_under_autocast(device, recipe):
    plain, ours = mlp(device), mlp(device, te.Linear)
    ours.load_state_dict(plain.state_dict())
    wide = train(plain, device)
    got = train(te.convert(plain, recipe), device)
    assert_same(got, train(ours, device, context=partial(te.autocast, recipe=recipe)))
    assert 0.01 < (got[0] - wide[0]).norm() / wide[0].norm() < 0.1


def test_parameters_ties_hooks_and_the_random_state_stay(device):
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16), nn.Linear(16, 32, bias=False)).to(device)
    model[2].weight, calls = model[0].weight, []
    model[1].register_forward_hook(lambda module, args, out: calls.append(module))
    modules, parameters, random = list(model), dict(model.named_parameters()), torch.get_rng_state()
    keys = list(model.state_dict())
    assert te.convert(model) is model
    model(torch.arange(5, device=device))
    assert list(model) == modules and calls == [model[1]] and list(model.state_dict()) == keys
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    assert model[2].weight is model[0].weight and model[2].bias is None and isinstance(model[2], nn.Linear)
    assert torch.equal(random, torch.get_rng_state())


def test_the_filter_gets_modules_and_names():
    model = te.convert(nn.Sequential(mlp("cpu")), filter=lambda module, name: name != "0.2" and module.in_features)
    assert [isinstance(module, te.Linear) for module in model[0]] == [True, False, False]


def test_an_autocast_overrides_the_bound_recipe(device):
    plain = mlp(device)
    model, block = te.convert(copy.deepcopy(plain), RECIPES["delayed"]), RECIPES["block"]
    torch.testing.assert_close(train(model, device, context=partial(te.autocast, False)), train(plain, device))
    got = train(model, device, context=partial(te.autocast, recipe=block))
    assert_same(got, train(te.convert(plain, block), device))


@pytest.mark.parametrize("recipe", [RECIPES["current"], RECIPES["warmed"]], ids=["current", "delayed"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.forward,
        lambda model: partial(checkpoint, model, use_reentrant=False),
        lambda model: partial(checkpoint, model, use_reentrant=True),
        whole,
        lambda model: whole(lambda x: checkpoint(model, x, use_reentrant=False)),
        lambda model: partial(checkpoint, whole(model), use_reentrant=True),
    ],
    ids=["forward", "checkpoint", "reentrant", "compile", "compiled_checkpoint", "checkpointed_compile"],
)
def test_checkpointing_and_compiling_a_copy_are_exact(device, recipe, wrap):
    def interleaved(call):
        """As a pipeline runs: a forward, and so an update, comes between each forward and its backward."""
        inputs = [(x * 1.7**i).requires_grad_() for i, x in enumerate(data)]
        outputs = [call(inputs[0])]
        for x in inputs[1:]:
            outputs.append(call(x))
            outputs[-2].square().sum().backward()
        return outputs + [x.grad for x in inputs[:-1]]

    torch._dynamo.reset()
    model, data = te.convert(mlp(device), recipe), torch.randn(6, 9, 16, device=device)
    twin = copy.deepcopy(model)
    want, state = interleaved(model), copy.deepcopy(model.state_dict())
    assert_same(interleaved(wrap(twin)), want)
    assert_same(twin.state_dict(), state)


@pytest.mark.parametrize("recipe", [RECIPES["delayed"], RECIPES["warmed"]], ids=["delayed", "warmed"])
def test_the_state_dict_has_its_shape_at_once_and_resumes_exactly(device, recipe):
    model = te.convert(mlp(device), recipe)
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    train(model, device, steps=range(3))
    assert shapes == {key: value.shape for key, value in model.state_dict().items()} and "0.fp8_scale" in shapes
    torch.save(model.state_dict(), file := io.BytesIO())
    want = train(model, device, steps=range(3, 6))
    for resumed in (te.convert(mlp("meta"), recipe).to_empty(device=device), model):
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert_same(train(resumed, device, steps=range(3, 6)), want)


def test_evaluation_leaves_no_trace_and_frozen_layers_get_scales(device):
    model, x = te.convert(mlp(device), RECIPES["delayed"]).requires_grad_(False), torch.randn(9, 16, device=device)
    model(x), model(x)
    state = copy.deepcopy(model.state_dict())
    assert state["0.fp8_scale"][0] == x.new_tensor(448) / x.abs().max()  # a Python number would round twice
    with torch.no_grad():
        model(10 * x)
    assert_same(model.state_dict(), state)


def test_another_models_update_does_not_change_a_recompute(device):
    def gradient(wrap):
        model, other = te.convert(copy.deepcopy(plain), recipe), te.Linear(16, 16, device=device)
        y = wrap(model)(x := data.clone().requires_grad_())
        with te.autocast(recipe=recipe):
            other(data)
        return torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    plain, data, recipe = mlp(device), torch.randn(9, 16, device=device), RECIPES["delayed"]
    assert_same(gradient(lambda model: partial(checkpoint, model, use_reentrant=False)), gradient(lambda model: model))


def test_a_subclass_is_left_alone_with_a_notice(caplog):
    model = te.convert(nn.TransformerEncoderLayer(16, 2, 32))
    assert isinstance(model.linear1, te.Linear) and not isinstance(model.self_attn.out_proj, te.Linear)
    assert "NonDynamicallyQuantizableLinear" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"recipe": "fp8"}, "recipe='fp8'"), ({"filter": ["0"]}, "filter="), ({"mesh": (2, 2)}, "DeviceMesh")],
)
def test_bad_arguments_change_nothing(arguments, message):
    model = mlp("cpu")
    with pytest.raises(ValueError, match=message):
        te.convert(model, **arguments)
    assert type(model[0]) is nn.Linear
