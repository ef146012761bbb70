"""Experts on one rank, beside a plain loop over them."""

import copy
import dataclasses
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format
from tests.experts.plain import (
    FP8_NOISE,
    GATED,
    LIMIT,
    RECIPES,
    ROUTINGS,
    assert_close,
    parameters_of,
    plainly,
    results,
    routes,
    spoil_free_memory,
)
from tests.helpers import error, same_bits

BF16 = torch.bfloat16


def layer_of(device, experts=6, hidden=64, inner=128, dtype=BF16, **options):
    layer = te.Experts(experts, hidden, inner, params_dtype=dtype, device=device, **options)
    for each in layer.parameters():
        torch.nn.init.normal_(each, std=each.shape[-1] ** -0.5)
    return layer


def batch(layer, tokens=150, top_k=2, routing="even"):
    like = layer.fc1_weight
    x, dy = torch.randn(2, tokens, layer.hidden_size, dtype=like.dtype).to(like.device)
    return x.requires_grad_(), *routes(routing, tokens, layer.num_experts, top_k, like.device), dy


def step(layer, x, index, weights, dy, recipe=None, call=None, **options):
    with te.autocast(recipe is not None, recipe=RECIPES.get(recipe, recipe)):
        out = (layer if call is None else call)(x, index, weights, **options)
    return results(out, dy, x, weights, *parameters_of(layer))


def plain_step(layer, x, index, weights, dy):
    out = plainly(x, index, weights, *parameters_of(layer), activation=layer.activation)
    return results(out, dy, x, weights, *parameters_of(layer))


def random_case(seed, device, dtype, unit):
    draw = random.Random(seed)
    activation = draw.choice([*GATED, "srelu", "silu"])
    options = {
        "activation": activation,
        "interleaved": activation in GATED and seed % 3 == 1,
        "transposed": seed % 4 == 1,
    }
    experts, hidden, inner = (
        draw.randint(1, 9),
        unit * draw.randint(3, 20),
        draw.choice([unit * draw.randint(3, 20), 128]),
    )
    width, tokens = inner * (1 + (activation in GATED)), draw.choice([70, 200, 600])
    shapes = [(experts, width, hidden), (experts, hidden, inner)] + [(experts, width), (experts, hidden)] * (seed % 2)
    parameters = [torch.randn(shape) * shape[-1] ** -0.5 for shape in shapes]
    parameters = [each.mT.contiguous() if options["transposed"] and each.dim() == 3 else each for each in parameters]
    x, dy, *parameters = (
        each.to(device, dtype).requires_grad_() for each in (*torch.randn(2, tokens, hidden), *parameters)
    )
    index, weights = routes(ROUTINGS[seed % 4], tokens, experts, draw.randint(1, min(4, experts)), device)
    return x, index, weights, parameters, dy, options


def functional_step(x, index, weights, parameters, dy, options):
    limit = {"limit": LIMIT} if options["activation"] == "clamped_swiglu" else None
    state = te.functional.ScalingState(), te.functional.ScalingState()
    out = te.functional.experts(x, index, weights, *parameters, activation_params=limit, state=state, **options)
    return results(out, dy, x, weights, *parameters)


@pytest.mark.parametrize("seed", range(16))
def test_random_cases_are_exact_in_fp64(device, seed):
    x, index, weights, parameters, dy, options = random_case(seed, device, torch.float64, 1)
    weights = weights.double()
    want = results(plainly(x, index, weights, *parameters, **options), dy, x, weights, *parameters)
    assert_close(functional_step(x, index, weights, parameters, dy, options), want, 1e-12)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_random_cases_match_outside_fp8(device, seed, dtype):
    case = x, index, weights, parameters, dy, options = random_case(seed, device, dtype, 8 if seed % 5 else 3)
    want = results(plainly(x, index, weights, *parameters, **options), dy, x, weights, *parameters)
    spoil_free_memory(device)
    steps = options["activation"] == "clamped_swiglu"  # a rounding may cross the limit, where the slope jumps
    assert_close(functional_step(*case), want, 1e-5 if dtype != BF16 else 0.06 if steps else 0.01)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("recipe", RECIPES)
def test_random_cases_match_in_fp8_and_rerun_with_the_same_bits(device, seed, recipe):
    dtype = [BF16, BF16, torch.float32, BF16, torch.float16][seed % 5]
    case = x, index, weights, parameters, dy, options = random_case(seed, device, dtype, 8 if seed % 7 else 5)
    want = results(plainly(x, index, weights, *parameters, **options), dy, x, weights, *parameters)
    runs = []
    for on in (device, device, "cpu") if device == "cuda" else (device, device):
        spoil_free_memory(on)
        with te.autocast(recipe=RECIPES[recipe]):
            runs.append(
                functional_step(*torch.utils._pytree.tree_map_only(torch.Tensor, lambda t, on=on: t.to(on), case))
            )
    assert_close(runs[0], want, FP8_NOISE)
    assert error(runs[0][0], want[0]) > 0.01 and all(map(same_bits, *runs[:2]))
    # The references round alike, but a current scale that is an ulp off rounds a few values the other way.
    assert_close(runs[0], runs[-1], 0.05)


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_steps_in_a_row_match_and_an_idle_expert_gets_zeros(device, routing, recipe):
    layer = layer_of(device, bias=True)
    for tokens in (2400 if device == "cuda" else 90, 90, 90):
        given = batch(layer, tokens, routing=routing)
        spoil_free_memory(device)
        got = step(layer, *given, recipe)
        assert_close(got, plain_step(layer, *given), 1.5 * FP8_NOISE if recipe == "delayed" else FP8_NOISE)
        assert routing != "empty" or not any(each[1::2].any() for each in got[3:])


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_no_tokens_give_zero_gradients(device, recipe):
    layer = layer_of(device, bias=True)
    spoil_free_memory(device)
    out, dx, dweights, *others = step(layer, *batch(layer, 0), recipe)
    assert out.shape == dx.shape == (0, 64) and dweights.shape == (0, 2) and not any(each.any() for each in others)


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_nan_logits_spoil_only_their_own_tokens_and_experts(device, recipe):
    layer = layer_of(device)
    x, _, _, dy = batch(layer)
    logits = torch.randn(len(x), 6, device=device).index_fill_(0, torch.tensor([3, 77], device=device), torch.nan)
    weights, index = logits.softmax(1).topk(2)
    index[3] = index[77] = 1  # as some top-k kernels have it
    given = x * 0.1, index, weights.requires_grad_(), dy * 1e-6
    got, want = step(layer, *given, recipe), plain_step(layer, *given)
    for ours, theirs in zip(got, want):
        assert torch.equal(ours.isnan().flatten(1).any(1), theirs.isnan().flatten(1).any(1))
        sound = ~theirs.isnan().flatten(1).any(1)
        assert error(ours[sound], theirs[sound]) < (FP8_NOISE if recipe else 0.01)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_dead_expert_has_scales_of_its_own(device, recipe):
    layer = layer_of(device)
    layer.fc1_weight.data[2] *= 1e-23
    layer.fc2_weight.data[2] *= 1e-23
    layer.fc2_weight.data[4] *= 1e-6
    x, index, weights, dy = batch(layer)
    assert_close(step(layer, x, index, weights, dy, recipe), plain_step(layer, x, index, weights, dy), FP8_NOISE)
    given = x, torch.full_like(index, 4), weights, dy
    assert_close(step(layer, *given, recipe), plain_step(layer, *given), FP8_NOISE)


@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_changes_no_bit(device, recipe, reentrant):
    layer = layer_of(device, bias=True)
    again = copy.deepcopy(layer)
    for _ in range(3):
        (x, index, weights, dy), found = batch(layer), []
        for each, call in ((layer, layer), (again, lambda *given: checkpoint(again, *given, use_reentrant=reentrant))):
            x.grad = weights.grad = None
            with te.autocast(recipe is not None, recipe=RECIPES.get(recipe)):
                out = call(x, index, weights)
            out.backward(dy)
            found.append([out, x.grad, weights.grad, *(p.grad for p in each.parameters())])
        assert all(map(same_bits, *found))


@pytest.mark.parametrize("recipe", [None, "current", "block"])
@pytest.mark.parametrize("trained", range(6))
def test_each_gradient_alone_is_the_same(device, recipe, trained):
    layer = layer_of(device, bias=True)
    x, index, weights, dy = batch(layer)
    want, leaves = step(layer, x, index, weights, dy, recipe)[1 + trained], [x, weights, *parameters_of(layer)]
    for i, each in enumerate(leaves):
        each.requires_grad_(i == trained)
    with te.autocast(recipe is not None, recipe=RECIPES.get(recipe)):
        assert same_bits(results(layer(x, index, weights), dy, leaves[trained])[1], want)


@pytest.mark.parametrize(
    "recipe",
    [
        Float8CurrentScaling(fp8_format=Format.E4M3),
        Float8BlockScaling(w_block_scaling_dim=1),
        Float8BlockScaling(x_block_scaling_dim=2, grad_block_scaling_dim=2, w_block_scaling_dim=1),
        Float8BlockScaling(use_f32_scales=True),
        *(
            dataclasses.replace(each, backward_override=how)
            for each in (RECIPES["current"], RECIPES["block"])
            for how in ("high_precision", "dequantized")
        ),
    ],
    ids=range(8),
)
def test_a_recipes_options_are_served(device, recipe):
    layer = layer_of(device, hidden=144, inner=256, bias=True)
    given = batch(layer)
    assert_close(
        step(layer, *given, recipe), plain_step(layer, *given), 0.085 if recipe.backward_override else FP8_NOISE
    )


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_cached_weights_serve_until_they_change(device, recipe):
    layer = layer_of(device)
    given = batch(layer)
    want = step(layer, *given, recipe)
    assert all(map(same_bits, step(layer, *given, recipe, is_first_microbatch=True), want))
    layer.fc2_weight.data.mul_(2)  # unseen
    assert all(map(same_bits, step(layer, *given, recipe, is_first_microbatch=False), want))
    with torch.no_grad():
        layer.fc2_weight.mul_(2)
    assert same_bits(step(layer, *given, recipe, is_first_microbatch=False)[0], 4 * want[0])


@pytest.mark.parametrize("recipe", [None, "current", "block"])
@pytest.mark.parametrize("later", [False, True])
def test_main_grad_sums_the_microbatches(device, recipe, later):
    layer = layer_of(device, fuse_wgrad_accumulation=True, delay_wgrad_compute=later)
    plain, want = layer_of(device), 0
    plain.load_state_dict(layer.state_dict())
    for each in layer.parameters():
        each.main_grad = torch.full_like(each, 7.0, dtype=torch.float32)
    for first, routing in ((True, "empty"), (False, "hot")):
        x, index, weights, dy = batch(layer, 2400 if device == "cuda" else 90, routing=routing)
        with te.autocast(recipe is not None, recipe=RECIPES.get(recipe)):
            layer(x, index, weights, first).backward(dy)
        layer.backward_dw()
        want = want + torch.cat([each.flatten() for each in step(plain, x, index, weights, dy, recipe)[3:]]).float()
    assert error(torch.cat([each.main_grad.flatten() for each in layer.parameters()]), want) < 0.004
    assert layer.fc1_weight.grad is None


def test_a_state_dict_resumes_delayed_scaling(device):
    layer, resumed = layer_of(device), layer_of(device)
    x, *given = batch(layer)
    step(layer, 3 * x, *given, "delayed")
    resumed.load_state_dict(copy.deepcopy(layer.state_dict()))
    assert all(map(same_bits, step(resumed, x, *given, "delayed"), step(layer, x, *given, "delayed")))


def test_calibration_records_what_the_casts_would(device):
    layers = [layer_of(device)]
    layers.append(copy.deepcopy(layers[0]))
    given = batch(layers[0])
    for layer, enabled in zip(layers, (False, True)):
        with te.autocast(enabled, calibrating=True, recipe=DelayedScaling()), torch.no_grad():
            layer(*given[:3])
    for name in ("fc1_fp8_scale", "fc2_fp8_scale"):
        got, want = (each.state_dict()[name][0] for each in layers)
        assert want != 1 and error(got, want) < 0.1


def test_leading_dimensions_a_residual_and_torchs_autocast(device):
    layer = layer_of(device, dtype=torch.float32, bias=True)
    x, index, weights, dy = batch(layer)
    with torch.autocast(device, BF16), te.autocast():
        out = layer(
            x.view(5, 30, 64), index.int().view(5, 30, 2), weights.view(5, 30, 2), residual=x.to(BF16).view(5, 30, 64)
        )
    want = plainly(x, index, weights, *parameters_of(layer)) + x
    assert out.dtype == BF16 and out.shape == (5, 30, 64) and out._base is None  # FSDP2 may lose a view's hook
    leaves = x, weights, *parameters_of(layer)
    assert_close(results(out.flatten(0, 1), dy, *leaves), results(want, dy, *leaves), FP8_NOISE)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_saves_less_than_the_input_and_the_activations_input_in_16_bits(device, recipe):
    layer, sizes = layer_of(device, hidden=256), {}
    x, index, weights, _ = batch(layer, 512, 4)

    def note(tensor):
        sizes[tensor.data_ptr()] = tensor.untyped_storage().nbytes() * (len(tensor.shape) != 3)  # not the weights
        return tensor

    with te.autocast(recipe=RECIPES[recipe]), torch.autograd.graph.saved_tensors_hooks(note, lambda each: each):
        layer(x, index, weights)
    assert index.numel() * 2 * 128 * 2 < sum(sizes.values()) < index.numel() * 2 * 128 * 2 + x.nbytes


def test_the_flop_counter_sees_the_routes(device):
    layer = layer_of(device)
    x, index, weights, dy = batch(layer)
    with FlopCounterMode(display=False) as counter, te.autocast():
        layer(x, index, weights).backward(dy)
    assert counter.get_total_flops() == 18 * index.numel() * 64 * 128


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_it_compiles_into_one_graph_for_any_routing_and_length(device, recipe):
    torch.compiler.reset()
    layer = layer_of(device, bias=True)
    again = copy.deepcopy(layer)
    compiled = torch.compile(again, backend="aot_eager", fullgraph=True)
    for i, routing in enumerate(ROUTINGS):
        given = batch(layer, 100 + 10 * i, routing=routing)
        with torch.compiler.set_stance("fail_on_recompile" if i > 1 else "default"):
            got = step(again, *given, recipe, compiled, is_first_microbatch=True)
        assert all(map(same_bits, got, step(layer, *given, recipe)))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_a_cuda_graph_replays_any_routing(recipe):
    layer = layer_of("cuda", bias=True)
    again, static = copy.deepcopy(layer), batch(layer, 1200)
    with te.autocast(recipe is not None, recipe=RECIPES.get(recipe)):
        graphed = te.make_graphed_callables(again, static[:3], enabled=recipe is not None, recipe=RECIPES.get(recipe))
    for routing in ROUTINGS:
        given = batch(layer, 1200, routing=routing)
        got, want = step(again, *given, recipe, graphed), step(layer, *given, recipe)
        assert_close(got, want, 1.5 * FP8_NOISE if recipe == "delayed" else 0)  # its warm-up has left a history


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["current", "block"])
def test_rows_of_over_two_billion_elements(recipe):
    """Tokens repeat, so that the last rows must equal the first."""
    layer, repeats = layer_of("cuda", 4, 4096, 128), 1100
    x, index, weights, dy = given = batch(layer, 128, 4)
    long = [each.detach().repeat(repeats, 1).requires_grad_(each.requires_grad) for each in given]
    assert long[1].numel() * 4096 > 2**31
    got, want = step(layer, *long, recipe), plain_step(layer, x, index, weights, dy)
    assert all(same_bits(each[:128], each[-128:]) for each in got[:3])
    assert_close([*(each[-128:] for each in got[:3]), *(each / repeats for each in got[3:])], want, FP8_NOISE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, i, w: (x, i.float(), w), "top_k_index is torch.float32"),
        (lambda x, i, w: (x, i, w[:, :1]), r"top_k_weights is torch.float32 \[150, 1\]"),
        (lambda x, i, w: (x, w, i), "top_k_index is"),
        (lambda x, i, w: (x[:9], i, w), "for each token"),
        (lambda x, i, w: (x[:, :9], i, w), "takes 64 features"),
    ],
)
def test_routes_that_do_not_fit_are_named(change, message):
    layer = layer_of("cpu")
    with pytest.raises(ValueError, match=message):
        layer(*change(*batch(layer)[:3]))


def test_weights_that_do_not_fit_are_named():
    layer = layer_of("cpu")
    with pytest.raises(ValueError, match=r"it must be \[6, 128, 64\]"):
        te.functional.experts(*batch(layer)[:3], layer.fc1_weight, layer.fc2_weight, activation="gelu")


def test_a_second_derivative_is_refused():
    layer = layer_of("cpu")
    x, index, weights, dy = batch(layer)
    with pytest.raises(NotImplementedError, match="create_graph=True"):
        torch.autograd.grad(layer(x, index, weights), x, dy, create_graph=True)
