import copy
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from tests.module.test_stock_pytorch import train
from tests.quantization.model import RECIPES, all_same, parallel_pair, randn, step

recipes = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
whole = partial(torch.compile, backend="aot_eager", fullgraph=True)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    torch._dynamo.reset()


def two_layers(device):
    return torch.nn.Sequential(te.Linear(16, 32, device=device), te.LayerNormLinear(32, 16, device=device))


def matches_eager(model, wrap, recipe, device, **options):
    """Over several steps, with two passes in flight, down to the scaling state."""
    twin = copy.deepcopy(model)
    calls = [(model, model), (twin, wrap(twin))]
    fp8 = te.autocast(recipe=recipe)
    return all_same(*(train(layers, fp8(lambda _, x, call=call: call(x)), device, **options) for layers, call in calls))


def compiled_pair(group, device, recipe):
    torch._dynamo.reset()
    return matches_eager(parallel_pair(group, device), whole, recipe, device, seed=10 * group.rank())


@pytest.mark.slow
@recipes
def test_two_sequence_parallel_layers_compile_whole(ranks, recipe):
    assert all(ranks.run(2, compiled_pair, recipe))


@pytest.mark.sampled(1)
@recipes
def test_a_transformer_layer_compiles_whole(device, recipe):
    layer = te.TransformerLayer(32, 64, 2, activation="swiglu", device=device)
    assert matches_eager(layer, whole, recipe, device, shape=(8, 2, 32))


@pytest.mark.slow
def test_inductor_matches_eager(device):
    model = torch.nn.Sequential(
        te.Linear(16, 32, bias=False, device=device), te.Linear(32, 16, bias=False, device=device)
    )
    assert matches_eager(model, partial(torch.compile, fullgraph=True), RECIPES["delayed"], device)


@recipes
def test_blocks_share_one_compiled_graph(device, recipe):
    counter = CompileCounterWithBackend("aot_eager")
    model = torch.nn.Sequential(*(te.LayerNormMLP(16, 32, activation="relu", device=device) for _ in range(3)))
    twin = copy.deepcopy(model)
    for block in twin:
        block.compile(backend=counter, fullgraph=True)
    for gain in (1.0, 3.1, 0.2):
        x = randn(8, 16, device=device, seed=0, gain=gain)
        assert all_same(step(twin, x, copy.copy(recipe)), step(model, x, recipe))
    assert counter.frame_count == 1


def test_a_compiled_layer_follows_the_autocast_it_is_called_in(device):
    layer, x = te.Linear(16, 16, device=device), randn(8, 16, device=device, seed=0)
    twin = copy.deepcopy(layer)
    compiled = whole(twin)
    for recipe in (None, *RECIPES.values()) * 2:
        assert all_same(step(twin, x, recipe, call=compiled), step(layer, x, recipe))


@pytest.mark.sampled(1)
@recipes
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_checkpoint_is_exact(device, recipe, reentrant):
    def wrap(model):
        return whole(lambda x: checkpoint(model, x, use_reentrant=reentrant))

    assert matches_eager(two_layers(device), wrap, recipe, device)


@pytest.mark.sampled(1)
@recipes
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_of_a_compiled_layer_is_exact(device, recipe, reentrant):
    def wrap(model):
        return partial(checkpoint, whole(model), use_reentrant=reentrant)

    assert matches_eager(two_layers(device), wrap, recipe, device)


@pytest.mark.sampled(1)
@recipes
def test_autocast_inside_compile_works_with_graph_breaks_and_raises_without(device, recipe):
    def forward(model, x):
        with te.autocast(recipe=recipe):
            return model(x)

    model = two_layers(device)
    twin, x = copy.deepcopy(model), randn(8, 16, device=device, seed=0)
    with pytest.raises(torch._dynamo.exc.Unsupported):
        whole(forward)(twin, x)
    torch._dynamo.reset()
    assert all_same(train(twin, torch.compile(forward, backend="aot_eager"), device), train(model, forward, device))


@pytest.mark.slow
def test_compiled_layers_take_any_token_count(device):
    recipe = RECIPES["delayed"]
    layer = te.TransformerLayer(32, 64, 2, activation="relu", bias=False, device=device)
    model, counter = torch.nn.Sequential(layer, copy.deepcopy(layer)), CompileCounterWithBackend("aot_eager")
    twin = copy.deepcopy(model)
    compiled = torch.compile(twin, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (8, 21, 40):
        x, results = randn(tokens, 2, 32, device=device, seed=tokens), []
        for layers, call in ((twin, compiled), (model, model)):
            torch.manual_seed(0)
            results.append(step(layers, x, recipe, call=call))
        assert all_same(*results)
    assert counter.frame_count <= 2
