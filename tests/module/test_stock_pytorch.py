"""Recompute, torch.autocast, saved-tensor hooks and in-place operations, with no wrapper of ours."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.quantization.update import KEPT_STEPS
from distfp8.recipe import DelayedScaling, Float8CurrentScaling
from tests.helpers import error, same_bits
from tests.quantization.model import RECIPES, all_same, gradients, parallel_pair, randn, snapshot, step

WITH_WARMUP = RECIPES | {"warmup": DelayedScaling(amax_history_len=2, warmup_steps=3)}
recipes = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
modes = pytest.mark.parametrize("reentrant", [False, True])


def directly(function, x):
    return function(x)


def train(model, forward, device, shape=(8, 16), seed=0, backward=torch.autograd.backward):
    """Two rounds of two forwards and then their backwards, oldest first, with an evaluation in between."""
    torch.manual_seed(1)
    results = []
    for gains in ((1.0, 3.1), (0.23, 5.7)):
        inputs = [
            randn(*shape, device=device, seed=seed + i, gain=gain).requires_grad_() for i, gain in enumerate(gains)
        ]
        outputs = [forward(model, x) for x in inputs]
        with torch.no_grad():
            results.append(forward(model, 9 * inputs[0]))
        for x, y in zip(inputs, outputs):
            backward(y, y.detach())
            results += [y.detach(), x.grad, *gradients(model)]
    return results + list(snapshot(model).values())


def recompute_is_exact(model, forward, device, reentrant, **options):
    twin = copy.deepcopy(model)
    want = train(model, partial(forward, directly), device, **options)
    return all_same(
        train(twin, partial(forward, partial(checkpoint, use_reentrant=reentrant)), device, **options), want
    )


def around(recipe, wrap, layers, x):
    with te.autocast(recipe=recipe):
        return wrap(layers[2], wrap(layers[:2], x))


def inside(recipe, wrap, layers, x):
    return wrap(lambda x: te.autocast(recipe=recipe)(layers.forward)(x).tanh(), x)


def inside_after_a_plain_layer(recipe, wrap, layers, x):
    return wrap(lambda x: te.autocast(recipe=recipe)(layers[1:].forward)(layers[0](x)), x)


def inside_with_a_step_per_layer(recipe, wrap, layers, x):
    fp8 = te.autocast(recipe=recipe)
    return wrap(lambda x: fp8(layers[1:].forward)(fp8(layers[0].forward)(x)), x)


def ending_in_another_recipe(recipe, wrap, layers, x):
    other = te.autocast(recipe=Float8CurrentScaling(use_power_2_scales=True))
    with te.autocast(recipe=recipe):
        return wrap(lambda x: other(layers[0].forward)(layers[1:](x)), x)


def one_layer_under_two_recipes(recipe, wrap, layers, x):
    other = te.autocast(recipe=Float8CurrentScaling(use_power_2_scales=True))
    with te.autocast(recipe=recipe):
        return wrap(lambda x: other(layers[0].forward)(layers[0](x)), x)


def ending_outside_fp8(recipe, wrap, layers, x):
    with te.autocast(recipe=recipe):
        return wrap(lambda x: te.autocast(enabled=False)(layers[2].forward)(layers[:2](x)), x)


def nested(recipe, wrap, layers, x):
    with te.autocast(recipe=recipe):
        return wrap(lambda x: wrap(layers[2], layers[1](wrap(layers[0], x))), x)


def nested_with_autocast_between(recipe, wrap, layers, x):
    return wrap(te.autocast(recipe=recipe)(lambda x: wrap(layers[1:], layers[0](x))), x)


def nested_with_autocast_innermost(recipe, wrap, layers, x):
    return wrap(lambda x: wrap(te.autocast(recipe=recipe)(layers[1:].forward), layers[0](x)), x)


def nested_in_the_other_mode(recipe, wrap, layers, x):
    inner = wrap if wrap is directly else partial(checkpoint, use_reentrant=not wrap.keywords["use_reentrant"])
    with te.autocast(recipe=recipe):
        return wrap(lambda x: inner(layers[1:], layers[0](x)), x)


def offloaded(recipe, wrap, layers, x):
    with torch.autograd.graph.save_on_cpu():
        return around(recipe, wrap, layers, x)


def under_torch_autocast(recipe, wrap, layers, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return around(recipe, wrap, layers, x)


ARRANGEMENTS = [
    around,
    inside,
    inside_after_a_plain_layer,
    inside_with_a_step_per_layer,
    ending_in_another_recipe,
    one_layer_under_two_recipes,
    ending_outside_fp8,
    nested,
    nested_with_autocast_between,
    nested_with_autocast_innermost,
    nested_in_the_other_mode,
    offloaded,
    under_torch_autocast,
]


def three_layers(device):
    options = {"device": device, "init_method": partial(torch.nn.init.normal_, std=0.3)}
    return torch.nn.Sequential(
        te.Linear(16, 16, **options), te.LayerNormMLP(16, 32, **options), te.LayerNormLinear(16, 16, **options)
    )


@modes
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("recipe", WITH_WARMUP.values(), ids=WITH_WARMUP)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_recompute_is_exact(device, arrangement, recipe, reentrant):
    assert recompute_is_exact(three_layers(device), partial(arrangement, recipe), device, reentrant)


@modes
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_recompute_is_exact_on_a_thread_that_numbers_its_own_nodes(arrangement, reentrant):
    with ThreadPoolExecutor(1) as thread:

        def backward(y, dy):
            thread.submit(y.backward, dy).result()

        forward = partial(arrangement, RECIPES["delayed"])
        assert recompute_is_exact(three_layers("cpu"), forward, "cpu", reentrant, backward=backward)


@modes
@recipes
def test_recompute_is_exact_with_the_backward_inside_the_autocast(device, recipe, reentrant):
    model, results = three_layers(device), []
    for layers, wrap in ((copy.deepcopy(model), directly), (model, partial(checkpoint, use_reentrant=reentrant))):
        for gain in (1.0, 3.1):
            with te.autocast(recipe=recipe):
                wrap(layers, randn(8, 16, device=device, seed=0, gain=gain).requires_grad_()).square().sum().backward()
        results.append(gradients(layers))
    assert all_same(*results)


@modes
@recipes
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_recompute_repeats_dropout(device, recipe, reentrant, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    layer = te.TransformerLayer(32, 64, 2, hidden_dropout=0.3, attention_dropout=0.3, device=device)

    def forward(wrap, layer, x):
        with te.autocast(recipe=recipe):
            return wrap(layer, x)

    assert recompute_is_exact(layer, forward, device, reentrant, shape=(8, 2, 32))


@modes
def test_two_delayed_steps_of_one_layer_in_one_checkpoint_raise(device, reentrant):
    once = te.autocast(recipe=RECIPES["delayed"])(te.Linear(16, 16, device=device).forward)
    x = randn(8, 16, device=device, seed=0).requires_grad_()
    y = checkpoint(lambda x: once(once(x)), x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="Enter autocast once"):
        y.sum().backward()


def parallel_recompute(group, device):
    return [
        recompute_is_exact(
            parallel_pair(group, device), partial(around_all, recipe), device, reentrant, seed=10 * group.rank()
        )
        for recipe in WITH_WARMUP.values()
        for reentrant in (False, True)
    ]


def around_all(recipe, wrap, layers, x):
    with te.autocast(recipe=recipe):
        return wrap(layers, x)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_recompute_is_exact_under_sequence_parallelism(ranks, size):
    assert ranks.run(size, parallel_recompute) == [[True] * 6] * size


@recipes
def test_torch_autocast_gives_16_bit_activations_and_gradients_like_the_parameters(device, recipe):
    layer, x = te.Linear(16, 32, device=device), randn(8, 16, device=device, seed=0)
    want = step(copy.deepcopy(layer), x.bfloat16().float(), recipe, torch.ones(8, 32, device=device))
    call = torch.autocast(device, torch.bfloat16)(layer.forward)
    got = step(layer, x, recipe, torch.ones(8, 32, dtype=torch.bfloat16, device=device), call=call)
    assert [tensor.dtype for tensor in got] == [torch.bfloat16, *[torch.float32] * 3]
    assert max(map(error, got, want)) < 0.015


@pytest.mark.parametrize("recipe", [None, *RECIPES.values()], ids=["plain", *RECIPES])
def test_saved_tensors_may_be_offloaded(device, recipe):
    model, x, packed = three_layers(device), randn(8, 16, device=device, seed=0), []
    want = step(copy.deepcopy(model), x, recipe)
    offload = torch.autograd.graph.save_on_cpu()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: packed.append(t) or offload.pack_hook(t), offload.unpack_hook
    ):
        assert all_same(step(model, x, recipe), want)
    assert sum(tensor.element_size() == 1 for tensor in packed) == (0 if recipe is None else 5)  # 4 weights and 1 input


def changes_in_place(layer, x, recipe):
    want = step(twin := copy.deepcopy(layer), x, recipe, call=lambda x: (twin(x) * 2).relu())
    return all_same(step(layer, x, recipe, call=lambda x: layer(x).mul_(2).relu_()), want)


@pytest.mark.parametrize("recipe", [None, *RECIPES.values()], ids=["plain", *RECIPES])
def test_an_output_may_be_changed_in_place(device, recipe, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    attention = te.MultiheadAttention(16, 1, attention_dropout=0.0, device=device)
    for layer in (*three_layers(device), te.LayerNorm(16, device=device), te.RMSNorm(16, device=device), attention):
        assert changes_in_place(layer, randn(4, 2, 16, device=device, seed=0), recipe), layer


def parallel_in_place(group, device):
    x = randn(3 * group.size(), 16, device=device, seed=0)
    return all(
        changes_in_place(
            te.Linear(
                16 * (group.size() if mode == "row" else 1),
                12,
                tp_group=group,
                parallel_mode=mode,
                sequence_parallel=sequence,
                ub_overlap_ag=ring,
                ub_overlap_rs=ring,
                device=device,
            ),
            x,
            recipe,
        )
        for mode in ("row", "column")
        for sequence, ring in ((False, False), (True, False), (True, True))
        for recipe in (None, RECIPES["current"])
    )


@pytest.mark.parametrize("size", [2, 3])
def test_a_parallel_output_may_be_changed_in_place(ranks, size):
    assert all(ranks.run(size, parallel_in_place))


@recipes
def test_a_graph_may_be_run_backward_twice(device, recipe):
    model, x = three_layers(device), randn(8, 16, device=device, seed=0).requires_grad_()
    with te.autocast(recipe=recipe):
        loss = checkpoint(model, x, use_reentrant=False).square().sum()
    assert same_bits(*(torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)))


@pytest.mark.slow
@modes
def test_a_recompute_long_after_its_forward_is_exact_or_raises(reentrant):
    layer, x = te.Linear(16, 16, device="cpu"), torch.randn(2, 16, requires_grad=True)
    twin, fp8 = copy.deepcopy(layer), te.autocast(recipe=RECIPES["delayed"])
    with fp8:
        lost = checkpoint(layer, x, use_reentrant=reentrant)
    fp8(twin.forward)(x)
    with fp8:
        kept, want = checkpoint(layer, x, use_reentrant=reentrant), twin(x)
    for _ in range(KEPT_STEPS - 1):
        fp8(layer.forward)(3 * x)
    for y in (kept, want):
        y.sum().backward()
    assert all_same(gradients(layer), gradients(twin))
    with pytest.raises(RuntimeError, match="not among the last"):
        lost.sum().backward()
