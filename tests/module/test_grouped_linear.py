"""GroupedLinear, beside plain PyTorch and beside `grouped_linear`."""

import copy
import random

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import distfp8 as te
from distfp8.functional import ScalingState
from distfp8.functional.grouped import grouped_linear
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from distfp8.tensor_parallel.main_grad import Bypass
from tests.helpers import error, same_bits

RECIPES = {"current": Float8CurrentScaling(), "delayed": DelayedScaling(), "block": Float8BlockScaling()}
COUNTS = [5, 0, 19]
SINGLE = {"single_grouped_weight": True, "single_grouped_bias": True}


def experts(device, count=3, **options):
    layer = te.GroupedLinear(count, 32, 48, device=device, **options)
    for each in layer.parameters():
        if each.requires_grad:
            torch.nn.init.normal_(each)
    return layer


def tokens(device, count=24):
    return torch.randn(count, 32, device=device, requires_grad=True)


def named(layer, kind):
    return [each for name, each in layer.named_parameters() if name.startswith(kind)]


def stacked(layer, kind):
    return getattr(layer, kind) if hasattr(layer, kind) else torch.stack(named(layer, kind))


def plainly(layer, x, counts):
    parts = zip(x.split(counts), stacked(layer, "weight"), stacked(layer, "bias"))
    return torch.cat([part @ weight.T + bias for part, weight, bias in parts])


def results(y, x, parameters):
    return y, *torch.autograd.grad(y.square().sum(), [x, *parameters])


@pytest.mark.parametrize("seed", range(8))
def test_any_counts_give_pytorchs_results(device, seed):
    draw = random.Random(seed)
    counts = [draw.choice([0, 1, draw.randrange(40)]) for _ in range(draw.randint(1, 5))]
    options = {name: bool(seed >> i & 1) for i, name in enumerate(SINGLE)}
    layer, x = experts(device, len(counts), params_dtype=torch.float64, **options), tokens(device, sum(counts)).double()
    got = results(layer(x, torch.tensor(counts) if seed % 2 else counts), x, layer.parameters())
    assert max(map(error, got, results(plainly(layer, x, counts), x, layer.parameters()))) < 1e-12


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_in_fp8_it_is_the_function_whichever_input_it_saves(device, recipe, saves):
    layer, state = experts(device, save_original_input=saves), ScalingState()
    for gain, counts in enumerate((COUNTS, COUNTS[::-1], [0, 24, 0]), 1):
        x = tokens(device) / gain
        with te.autocast(recipe=RECIPES[recipe]):
            got = layer(x, counts)
            want = grouped_linear(x, stacked(layer, "weight"), counts, stacked(layer, "bias"), state=state)
        assert all(map(same_bits, results(got, x, layer.parameters()), results(want, x, layer.parameters())))
        assert 0.01 < error(got, plainly(layer, x, counts)) < 0.1


def test_a_grouped_tensor_may_end_in_tokens_of_no_expert(device):
    layer, x = experts(device, use_grouped_tensor=True), tokens(device, 30)
    y = layer(x, torch.tensor(COUNTS, device=device))
    assert error(y[:24], plainly(layer, x[:24], COUNTS)) < 1e-5 and not y[24:].any()


@pytest.mark.parametrize("option", SINGLE)
def test_single_parameters_are_drawn_alike_and_load_in_either_form(device, option):
    layers = []
    for options in ({}, {option: True}):
        torch.manual_seed(0)
        layers.append(te.GroupedLinear(3, 32, 48, device=device, **options))
    for source, target in (layers, layers[::-1], layers):
        assert all(same_bits(stacked(source, kind), stacked(target, kind)) for kind in ("weight", "bias"))
        for each in source.parameters():
            torch.nn.init.normal_(each)
        target.load_state_dict(source.state_dict())


@pytest.mark.slow
def test_a_compiled_model_takes_new_counts_without_a_new_graph(device):
    layer, x = experts(device), tokens(device)
    compiled = torch.compile(lambda x, counts: layer(2 * x, counts).tanh(), backend="aot_eager", fullgraph=True)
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
    assert {"weight0", "bias2", "fp8_scale"} <= layer.state_dict().keys()
    assert all(map(same_bits, step(resumed, x), step(layer, x)))


def test_transformer_engines_scales_of_each_expert_are_merged(device):
    """The second expert has had no tokens."""
    forward, backward = torch.tensor([4.0, 2, 0, 0, 0, 0, 8, 1, 0]), torch.tensor([3.0, 0, 0, 0, 1, 0])
    extra = {"scale_fwd": (448 / forward).where(forward > 0, 1), "scale_bwd": (57344 / backward).where(backward > 0, 1)}
    extra |= {"amax_history_fwd": torch.stack([0 * forward, forward]), "recipe": None}
    extra |= {"amax_history_bwd": torch.stack([0 * backward, backward])}
    layer = experts(device)
    layer.load_state_dict(layer.state_dict() | {"_extra_state": extra})
    state = layer.state_dict()
    assert state["fp8_scale"].tolist() == pytest.approx([56, 224, 57344 / 3])
    assert state["fp8_amax_history"][:, 0].tolist() == [8, 2, 3]


BUFFERS = {
    "apart": lambda whole: [each.clone() for each in whole],
    "in order": lambda whole: whole.unbind(),
    "reversed": lambda whole: whole.unbind()[::-1],
    "single": lambda whole: [whole],
}


@pytest.mark.parametrize("recipe", [None, "block"])
@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("buffers", BUFFERS)
def test_main_grad_sums_the_microbatches_of_each_expert(device, buffers, delayed, recipe):
    options = SINGLE if buffers == "single" else {}
    layer, plain = (
        experts(device, fuse_wgrad_accumulation=True, delay_wgrad_compute=delayed, **options),
        experts(device),
    )
    plain.load_state_dict(layer.state_dict())
    weights = named(layer, "weight")
    for each, buffer in zip(weights, BUFFERS[buffers](torch.full((3, 48, 32), 7.0, device=device))):
        each.main_grad = buffer
    for first, counts in ((True, COUNTS), (False, [0, 20, 4])):
        x = tokens(device)
        with te.autocast(recipe is not None, recipe=RECIPES.get(recipe)):
            loss = layer(x, counts, first).square().sum() + plain(x, counts).square().sum()
        loss.backward()
        layer.backward_dw()
    got = torch.stack([each.main_grad for each in weights]).view(3, 48, 32)
    assert max(error(own, each.grad) for own, each in zip(got, named(plain, "weight"))) < 1e-5
    assert all(each.grad is None for each in weights)
    in_place = Bypass(weights, True, None).target()[0].data_ptr() == weights[0].main_grad.data_ptr()
    assert in_place == (buffers in ("in order", "single"))


@pytest.mark.parametrize("buffers", ["in order", "reversed"])
def test_each_experts_main_grad_follows_its_own_flags(device, buffers):
    layer, x = experts(device, 4, fuse_wgrad_accumulation=True), tokens(device)
    weights, counts = named(layer, "weight"), [*COUNTS[::-1], 0]
    for each, buffer in zip(weights, BUFFERS[buffers](torch.full((4, 48, 32), 7.0, device=device))):
        each.main_grad = buffer
    layer.weight2.overwrite_main_grad = True
    layer(x, counts).sum().backward()
    layer.weight0.requires_grad_(False)
    layer(x, counts).sum().backward()
    for each, part, before in zip(weights, x.split(counts), (7, 7, 0, 7)):
        assert error(each.main_grad, (before + part.sum(0)).expand(48, 32)) < 1e-5


@pytest.mark.parametrize("options", [{}, SINGLE])
def test_backward_dw_gives_the_gradients_that_waited(device, options):
    layer, x = experts(device, delay_wgrad_compute=True, **options), tokens(device)
    layer(x, COUNTS).square().sum().backward()
    assert all(each.grad is None for each in named(layer, "weight"))
    layer.backward_dw()
    _, _, *want = results(plainly(layer, x, COUNTS), x, layer.parameters())
    assert max(error(each.grad, grad) for each, grad in zip(layer.parameters(), want)) < 1e-5


def sharded_step(group, device, gathers_in_fp8, options):
    torch.manual_seed(0)
    whole, x = experts(device, **options), tokens(device)
    layer = fully_shard(copy.deepcopy(whole), mesh=DeviceMesh.from_group(group, device), reshard_after_forward=True)
    if gathers_in_fp8:
        te.enable_fp8_all_gather(layer)
    with te.autocast():
        got, want = layer(x, COUNTS, True), whole(x, COUNTS)
    got.square().sum().backward()
    found = got, x.grad, *[each.grad.full_tensor() for each in layer.parameters()]
    return max(map(error, found, results(want, x, whole.parameters())))


@pytest.mark.parametrize("options", [{}, SINGLE])
@pytest.mark.parametrize("gathers_in_fp8", [False, True])
def test_fsdp2_gives_one_ranks_results(ranks, gathers_in_fp8, options):
    assert max(ranks.run(2, sharded_step, gathers_in_fp8, options)) < 1e-5


def test_leading_dimensions_stay_and_the_biases_can_be_left_to_the_caller(device):
    layer, x = experts(device, return_bias=True), tokens(device)
    y, biases = layer(x.view(4, 6, 32), COUNTS)
    added = torch.stack(biases).repeat_interleave(torch.tensor(COUNTS, device=device), 0)
    assert y.shape == (4, 6, 48) and error(y.view(24, 48) + added, plainly(layer, x, COUNTS)) < 1e-5


STORED = {"current": RECIPES["current"], "block": RECIPES["block"], "rows": Float8BlockScaling(w_block_scaling_dim=1)}


@pytest.mark.parametrize("recipe", [None, *STORED])
@pytest.mark.parametrize("storage", STORED)
def test_weights_in_fp8_load_from_wide_ones_and_serve_any_recipe(device, storage, recipe):
    counts, x = [3, 4], torch.randn(7, 136, device=device, requires_grad=True)
    wide = te.GroupedLinear(2, 136, 264, device=device)
    wide.weight1.data.mul_(torch.logspace(1, 3, 264, device=device)[:, None])
    with te.quantized_model_init(recipe=STORED[storage]):
        layer = te.GroupedLinear(2, 136, 264, device=device)
    layer.load_state_dict(wide.state_dict())
    wide.load_state_dict(layer.state_dict())  # now rounded
    with te.autocast(recipe is not None, recipe=STORED.get(recipe)):
        got, want = (results(each(x, counts), x, named(each, "bias")) for each in (layer, wide))
    assert layer.weight1.itemsize == 1 and max(map(error, got, want)) < 1e-5


def test_explain_counts_its_work(device, capsys):
    layer = experts(device)
    with te.autocast():
        layer(tokens(device), COUNTS)
    te.explain(layer)
    text = capsys.readouterr().out
    assert "weight0: 48 x 32" in text and "100.0%" in text, text


@pytest.mark.parametrize("counts", [[5, 19], [5, 1, 19], [25, -1, 0], [5.0, 0, 19], [COUNTS], 24, None])
def test_counts_that_do_not_fit_are_named(counts):
    with pytest.raises(ValueError, match="must be 3 counts that add up to 24 tokens"):
        experts("cpu")(tokens("cpu"), counts)
