"""Ranks that disagree about a layer's call all raise, with the cause, and can go on afterwards."""

import copy
import functools
import os
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import distfp8 as te
import userbuffers
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling, Format, QParams
from tests.context_parallel.cases import group_for
from tests.helpers import error, same_bits
from tests.jobs import GPU_WAYS, on_gpu, run_job, values
from tests.quantization.model import randn, step
from tests.userbuffers.arenas import transport_of

CURRENT, DELAYED = Float8CurrentScaling(), DelayedScaling()
MODES = ["p2p", "all_gather", "a2a", "a2a+p2p"]
GATHERING = ["column", "row", "mlp", "transformer"]
KINDS = [*GATHERING, "plain column", "plain row", "plain mlp", "plain transformer"]


def is_odd(group):
    return group.rank() == group.size() - 1


def refusal(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except ValueError as failure:
        return str(failure)
    return "no error"


def assert_named(messages, cause):
    assert all("Ranks disagree" in message and re.search(cause, message) for message in messages), messages


def build(kind, group, device, **options):
    """A plain one has no sequence parallelism. Each takes 16 features on a rank."""
    options |= {"tp_group": group, "sequence_parallel": "plain" not in kind, "device": device}
    if "column" in kind:
        return te.Linear(16, 48, parallel_mode="column", **options)
    if "row" in kind:
        return te.Linear(16 * group.size(), 16, parallel_mode="row", **options)
    if "mlp" in kind:
        return te.LayerNormMLP(16, 48, set_parallel_mode=True, **options)
    return te.TransformerLayer(16, 48, 4, hidden_dropout=0, attention_dropout=0, set_parallel_mode=True, **options)


def tokens(device, shape=(4, 2)):
    return randn(*shape, 16, device=device, seed=0)


def settle(group, device):
    """Other tests may have left layers on only some of these ranks."""
    step(build("row", group, device), tokens(device, (2 * group.size(), 2)), None)


def under_recipes(group, device, kind, usual, odd):
    layer = build(kind, group, device)
    message = refusal(step, layer, tokens(device), odd if is_odd(group) else usual)
    assert all(result.isfinite().all() for result in step(layer, tokens(device), usual))
    return message


RECIPES = {
    "powers of two": (CURRENT, Float8CurrentScaling(use_power_2_scales=True), "use_power_2_scales=True"),
    "epsilon": (CURRENT, Float8CurrentScaling(fp8_quant_bwd_grad=QParams(amax_epsilon=64)), "amax_epsilon=64"),
    "format": (CURRENT, Float8CurrentScaling(fp8_format=Format.E4M3), "fp8_format=E4M3"),
    "off": (CURRENT, None, "outside FP8"),
    "blocks": (CURRENT, Float8BlockScaling(), "Float8BlockScaling"),
    "block shape": (Float8BlockScaling(), Float8BlockScaling(x_block_scaling_dim=2), "x_block_scaling_dim=2"),
    "delayed": (CURRENT, DELAYED, "DelayedScaling"),
    "margin": (DELAYED, DelayedScaling(margin=2), "margin=2"),
    "history": (DELAYED, DelayedScaling(amax_history_len=2), "amax_history_len=2"),
    "algorithm": (DELAYED, DelayedScaling(amax_compute_algo="most_recent"), "amax_compute_algo=most_recent"),
    "warm-up": (DELAYED, DelayedScaling(warmup_steps=1), "warmup_steps=1"),
}


@pytest.mark.parametrize("case", RECIPES)
def test_another_recipe_is_named(ranks, transport, case):
    *recipes, cause = RECIPES[case]
    for kind in (*GATHERING, "plain row"):
        assert_named(ranks.run(2, under_recipes, kind, *recipes), cause)


def test_a_recipe_that_is_too_long_to_travel_is_named_by_its_rank(ranks):
    floor = QParams(True, 1 / 3)
    recipe = functools.partial(Float8CurrentScaling, True, fp8_quant_fwd_inp=floor, fp8_quant_fwd_weight=floor)
    messages = ranks.run(2, under_recipes, "row", *(recipe(fp8_quant_bwd_grad=QParams(True, e)) for e in (5, 7)))
    for message, epsilon in zip(messages, (5, 7)):
        assert_named([message], f"fp8_quant_bwd_grad.amax_epsilon={epsilon}")


def nested_recipes(group, device):
    with te.autocast(recipe=DELAYED), te.autocast(recipe=DelayedScaling(margin=3 * is_odd(group))):
        return refusal(build("column", group, device), tokens(device))


def test_the_innermost_recipe_is_compared(ranks, transport):
    assert_named(ranks.run(2, nested_recipes), "margin=3")


def updates(group, device, named):
    layer = te.Linear(16, 16, device=device)
    layer.set_context_parallel_group(None if named else group)
    return refusal(step, layer, tokens(device), DelayedScaling(margin=is_odd(group)), group=group if named else None)


@pytest.mark.parametrize("named", [False, True])
def test_ranks_that_only_share_amaxes_compare_their_recipes(ranks, transport, named):
    assert_named(ranks.run(3, updates, named), "margin=1")


def equal_recipes(group, device):
    def newest(history):
        return history[0]

    recipe = DelayedScaling(margin=1.0 if is_odd(group) else 1, amax_compute_algo=newest)
    return refusal(step, build("mlp", group, device), tokens(device), recipe)


def test_equal_recipes_pass_however_they_are_written(ranks):
    assert ranks.run(2, equal_recipes) == ["no error"] * 2


def with_shape(group, device, kind, shape):
    return refusal(step, build(kind, group, device), tokens(device, shape if is_odd(group) else (4, 2)), CURRENT)


@pytest.mark.parametrize("kind", KINDS)
def test_another_token_count_is_named(ranks, transport, kind):
    assert_named(ranks.run(2, with_shape, kind, (6, 2)), "(6|12) tokens")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "plain column"])
def test_as_many_tokens_in_another_shape_are_named(ranks, transport, kind):
    assert_named(ranks.run(2, with_shape, kind, (2, 4)), r"\[\*, 4\]")


def with_frozen(group, device, kind, frozen):
    layer, x = build(kind, group, device), tokens(device).requires_grad_()
    (x if frozen == "input" else layer.weight).requires_grad_(not is_odd(group))
    return refusal(layer(x).sum().backward)


@pytest.mark.parametrize(
    ("kind", "frozen"), [("column", "weight"), ("column", "input"), ("plain column", "input"), ("row", "input")]
)
def test_a_gradient_that_one_rank_does_not_want_is_named(ranks, transport, kind, frozen):
    assert_named(ranks.run(2, with_frozen, kind, frozen), f"no gradient for the {frozen}")


def with_setting(group, device):
    layer = build("plain row", group, device)
    layer(tokens(device))
    os.environ["USERBUFFERS_ALLREDUCE"] = "two_shot" if is_odd(group) else "one_shot"
    return refusal(layer, tokens(device))


def test_a_setting_that_changes_after_the_first_call_is_named(ranks, transport):
    assert_named(ranks.run(2, with_setting), "USERBUFFERS_ALLREDUCE=two_shot")


def swapped(group, device, kind, when):
    settle(group, device)
    layers, x = [build(kind, group, device)], tokens(device)
    layers.append(copy.deepcopy(layers[0]) if when == "copied" else build(kind, group, device))
    if when == "backward":
        outputs = [layer(x.requires_grad_()) for layer in layers]
        return refusal(outputs[is_odd(group)].sum().backward)
    for layer in layers if when == "later" else ():
        step(layer, x, CURRENT)
    message = refusal(step, layers[is_odd(group)], x, CURRENT)
    assert all(result.isfinite().all() for layer in layers for result in step(layer, x, CURRENT))
    return message


@pytest.mark.parametrize("kind", KINDS)
def test_like_layers_in_another_order_are_named(ranks, transport, kind):
    for when in ("first", "later", "copied") + ("backward",) * (kind != "plain row"):
        assert_named(ranks.run(2, swapped, kind, when), r"linear \d+.* but .*linear \d+")


def swapped_beside_an_extra(group, device):
    layers = [build("row", group, device) for _ in range(2 + is_odd(group))][:2]
    return refusal(lambda: [layer(tokens(device)) for layer in layers[:: -1 if is_odd(group) else 1]])


def test_another_order_is_found_even_where_one_rank_built_more(ranks, transport):
    assert_named(ranks.run(2, swapped_beside_an_extra), "built after")


def swapped_beside_another_kind(group, device):
    settle(group, device)
    layers = [build("row", group, device) for _ in range(2)]
    if is_odd(group):
        build("column", group, device)
    return refusal(layers[is_odd(group)], tokens(device))


def test_an_extra_layer_of_another_kind_does_not_put_off_finding_another_order(ranks):
    assert_named(ranks.run(2, swapped_beside_another_kind), r"linear \d+.* but .*linear \d+")


def all_reduce_refusals(rank, way, device):
    group = dist.group.WORLD
    if way == "nvshmem":
        assert transport_of(group, device).name == way
    found = {
        r"\[9\]": refusal(userbuffers.all_reduce, torch.ones(8 + is_odd(group), device=device)),
        "12 tokens": with_shape(group, device, "plain row", (6, 2)),
        "DelayedScaling": under_recipes(group, device, "plain row", CURRENT, DELAYED),
        r"linear \d+.* but .*linear \d+": swapped(group, device, "plain row", "later"),
    }
    assert userbuffers.all_reduce(torch.ones(200_000, device=device)).eq(group.size()).all()
    return found | {"USERBUFFERS_ALLREDUCE=two_shot": with_setting(group, device)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("way", "where"),
    [("hierarchical", "cpu"), ("nvshmem", "cpu"), on_gpu("hierarchical", "cuda"), on_gpu("nvshmem", "cuda")],
)
def test_differences_are_named_on_ways_that_need_a_job_of_their_own(way, where):
    hosts, variables = GPU_WAYS[way]
    results = values(run_job(hosts, all_reduce_refusals, way, where, device=where, **variables))
    for cause in results[0]:
        assert_named([found[cause] for found in results], cause)


def uneven(group, device, case):
    """Two layers' results, when the last rank has come by them in another way."""
    settle(group, device)
    odd, later = is_odd(group), case == "group set later"
    if odd and case == "extra before":
        build("mlp", group, device)
    layers = []
    for seed in range(2):
        torch.manual_seed(seed)
        layers.append(build("mlp", None if later else group, device, tp_size=group.size()))
        if odd and case == "copy between":
            copy.deepcopy(layers[0])
        if odd and case == "local between":
            te.Linear(16, 48, device=device)
    for layer in layers[:: -1 if odd else 1] if later else ():
        layer.set_tensor_parallel_group(group)
    if odd and case == "group set again":
        layers[0].set_tensor_parallel_group(group)
    if odd and case == "copies run":
        layers = copy.deepcopy(layers)
    return [result for layer in (*layers[::-1], *layers) for result in step(layer, tokens(device), CURRENT)]


def matches_even(group, device, case):
    return all(map(same_bits, uneven(group, device, case), uneven(group, device, None)))


@pytest.mark.parametrize(
    "case", ["extra before", "copy between", "local between", "group set later", "group set again", "copies run"]
)
def test_ranks_may_come_by_their_layers_differently(ranks, case):
    assert all(ranks.run(2, matches_even, case))


def attention(group, mode, **options):
    return te.DotProductAttention(4, 16, cp_group=group_for(group, mode), cp_comm_type=mode, **options)


def attend(layer, device, length=8, **options):
    q = randn(length, 2, 4, 16, device=device, seed=0).requires_grad_()
    return layer(q, q, q, **options)


def attention_refusals(group, device, mode):
    odd, found = is_odd(group), {}
    attend(attention(group, mode), device)
    for cause, options in {
        r"window \(-1, -1\)": {"attn_mask_type": "no_mask"},
        r"window \(3, 0\)": {"window_size": (3, 0)},
        "softmax_scale=0.5": {"softmax_scale": 0.5},
        "dropout=0.25": {"attention_dropout": 0.25},
    }.items():
        found[cause] = refusal(attend, attention(group, mode, **options if odd else {}), device)
    layers = [attention(group, mode) for _ in range(2)]
    found[r"attention \d+ in its \w+ forward.* but .* attention \d+"] = refusal(attend, layers[odd], device)
    outputs = [attend(layer, device) for layer in layers]
    found[r"attention \d+ in its \w+ backward.* but .* attention \d+"] = refusal(outputs[odd].sum().backward)
    found[f"{10 * group.size()} tokens"] = refusal(attend, layers[0], device, 8 + 2 * odd)
    with te.autocast(recipe=Float8CurrentScaling(fp8_dpa=odd)):
        found["FP8"] = refusal(attend, layers[0], device)
    if "a2a" in mode:
        os.environ["DISTFP8_ULYSSES_FLOAT8"] = str(int(odd))
        found["DISTFP8_ULYSSES_FLOAT8"] = refusal(attend, layers[0], device)
        del os.environ["DISTFP8_ULYSSES_FLOAT8"]
    assert same_bits(attend(layers[0], device), outputs[0])
    return found


@pytest.mark.parametrize("mode", MODES)
def test_attention_names_what_differs(ranks, transport, mode):
    results = ranks.run(4, attention_refusals, mode)
    for cause in results[0]:
        assert_named([found[cause] for found in results], cause)


def compiled(group, device):
    """All layers share one graph, which also serves every batch size."""
    torch.compiler.reset()
    layers = [build("mlp", group, device) for _ in range(2)]
    cores = [attention(group, "p2p") for _ in range(2)]
    messages = []
    for modules, call in (
        (layers, lambda layer, batch: layer(tokens(device, (4, batch)))),
        (cores, lambda core, batch: attend(core, device, 4 * batch)),
    ):
        graphs = [torch.compile(module, fullgraph=True, backend="aot_eager", dynamic=True) for module in modules]
        call(graphs[0], 3).sum().backward()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert error(call(graphs[1], 5), call(modules[1], 5)) < 1e-5
            messages.append(refusal(call, graphs[is_odd(group)], 5))
    return messages


@pytest.mark.slow
def test_compiled_layers_are_told_apart(ranks):
    linears, cores = zip(*ranks.run(2, compiled))
    assert_named(linears, r"linear \d+.* but .*linear \d+")
    assert_named(cores, r"attention \d+.* but .*attention \d+")


def with_gradients(device, names="ab", shape=(4, 6), dtype=None):
    model = nn.ModuleDict({name: nn.Linear(*shape, bias=False, device=device, dtype=dtype) for name in names})
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    return model


def sum_refusals(group, device):
    mesh, odd = DeviceMesh.from_group(group, device, mesh_dim_names=("dp",)), is_odd(group)
    frozen = with_gradients(device)
    frozen["ab"[odd]].requires_grad_(False)
    models = {
        r"a\.weight": frozen,
        r"b\.weight": with_gradients(device, "ba" if odd else "ab"),
        r"c\.weight": with_gradients(device, "abc" if odd else "ab"),
        r"\[4, 6\]": with_gradients(device, shape=(6, 4) if odd else (4, 6)),
        "float64": with_gradients(device, dtype=torch.float64 if odd else None),
    }
    found = {cause: refusal(te.sync_gradients, model, mesh) for cause, model in models.items()}
    model = with_gradients(device)
    te.sync_gradients(torch.compile(model, backend="eager") if odd else model, mesh)
    assert all(parameter.grad.eq(group.size()).all() for parameter in model.parameters())
    return found


def clip_refusals(group, device):
    mesh, odd = DeviceMesh.from_group(group, device, mesh_dim_names=("tp",)), is_odd(group)
    model = with_gradients(device)
    model["sharded"] = build("plain column", group, device)
    found = {"max_norm=2": refusal(te.clip_grad_norm_, model, 1 + odd, mesh)}
    call = te.sync_gradients if odd else functools.partial(te.clip_grad_norm_, max_norm=1)
    found["(?=.*sync_gradients).*clip_grad_norm_"] = refusal(call, model, mesh=mesh)
    model["sharded"].weight.grad = torch.ones_like(model["sharded"].weight) if odd else None
    norms = userbuffers.all_gather(te.clip_grad_norm_(model, 100 if odd else 100.0, mesh), group)
    assert error(norms.square(), torch.full_like(norms, 48 + 16 * 48 / group.size())) < 1e-6
    model["ab"[odd]].weight.grad = None
    return found | {r"a\.weight": refusal(te.clip_grad_norm_, model, 1, mesh)}


@pytest.mark.parametrize("refusals", [sum_refusals, clip_refusals])
def test_other_gradients_are_named(ranks, transport, refusals):
    results = ranks.run(3, refusals)
    for cause in results[0]:
        assert_named([found[cause] for found in results], cause)
