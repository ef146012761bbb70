"""`grouped_linear`, beside a loop of PyTorch's products."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import distfp8 as te
from distfp8.functional import ScalingState
from distfp8.functional.grouped import grouped_linear
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.helpers import error, same_bits, without_plans

RECIPES = {
    "current": Float8CurrentScaling(),
    "delayed": DelayedScaling(),
    "block": Float8BlockScaling(),
    "dequantized": Float8CurrentScaling(backward_override="dequantized"),
    "high_precision": Float8BlockScaling(backward_override="high_precision"),
}
COUNTS = [5, 0, 131]


def drawn(device, counts=COUNTS, transposed=False, dtype=torch.float32, spare=0):
    shapes = (sum(counts) + spare, 40), (len(counts), *((40, 24) if transposed else (24, 40))), (len(counts), 24)
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def plainly(x, weight, counts, bias, transposed=False):
    parts = zip(x.split(counts), weight if transposed else weight.mT, bias)
    return torch.cat([part @ matrix + vector for part, matrix, vector in parts])


def results(y, leaves):
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1), device="cpu").to(y)
    return y, *torch.autograd.grad(y, leaves, dy)


@pytest.mark.parametrize("seed", range(12))
def test_any_counts_and_layouts_give_pytorchs_results(device, seed):
    draw, transposed = random.Random(seed), seed % 3 == 0
    counts = [draw.choice([0, 1, draw.randrange(150)]) for _ in range(draw.randint(1, 5))]
    x, weight, bias = leaves = drawn(device, counts, transposed, torch.float64)
    given = (
        (weight.unbind(), counts, bias.unbind()) if seed % 2 else (weight, torch.tensor(counts, device=device), bias)
    )
    got = results(grouped_linear(x, *given, transposed=transposed), leaves)
    assert max(map(error, got, results(plainly(x, weight, counts, bias, transposed), leaves))) < 1e-12


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_is_near_and_the_same_for_matrices_and_without_plans(device, recipe, transposed):
    x, weight, bias = leaves = drawn(device, transposed=transposed)

    def run(weight):
        with te.autocast(recipe=RECIPES[recipe]):
            y = grouped_linear(x, weight, COUNTS, bias, transposed=transposed, state=ScalingState())
        return results(y, leaves)

    got = run(weight)
    errors = list(map(error, got, results(plainly(x, weight, COUNTS, bias, transposed), leaves)))
    assert errors[0] > 0.01 and max(errors) < 0.08 and errors[3] < 1e-5 and not got[2][1].any()
    with without_plans():
        assert all(map(same_bits, got, run(weight.unbind())))


def test_each_weight_has_a_scale_of_its_own(device):
    x, weight, bias = drawn(device)
    weight = weight * torch.tensor([1e-8, 1, 1e4], device=device)[:, None, None]
    with te.autocast():
        assert error(grouped_linear(x, weight, COUNTS)[:5], plainly(x, weight, COUNTS, 0 * bias)[:5]) < 0.05


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_spare_rows_are_ignored_and_get_zeros(device, recipe):
    x, weight, bias = leaves = drawn(device, dtype=torch.bfloat16, spare=7)
    x.data[-7:] = torch.nan
    with te.autocast(recipe is not None, recipe=RECIPES.get(recipe)):
        got = grouped_linear(
            x, weight, torch.tensor(COUNTS, device=device), bias, spare_rows=True, state=ScalingState()
        )
        want = grouped_linear(x[:-7], weight, COUNTS, bias, state=ScalingState())
    dy = torch.cat([torch.randn_like(want), torch.full_like(got[-7:], torch.nan)])
    assert same_bits(got[:-7], want) and not got[-7:].any()
    assert all(map(torch.equal, torch.autograd.grad(got, leaves, dy), torch.autograd.grad(want, leaves, dy[:-7])))


@pytest.mark.parametrize("recipe", [None, "delayed", "block"])
def test_no_rows_give_gradients_of_zero(device, recipe):
    x, weight, bias = leaves = drawn(device, [0, 0])
    with te.autocast(recipe is not None, recipe=RECIPES.get(recipe)):
        y, *gradients = results(grouped_linear(x, weight, [0, 0], bias, state=ScalingState()), leaves)
    assert y.shape == (0, 24) and not any(each.any() for each in gradients)


@pytest.mark.parametrize("wanted", range(3))
def test_a_gradient_alone_is_the_same(device, wanted):
    leaves = drawn(device)
    x, weight, bias = (each if i == wanted else each.detach() for i, each in enumerate(leaves))
    with te.autocast():
        got, want = grouped_linear(x, weight, COUNTS, bias), grouped_linear(*leaves[:2], COUNTS, leaves[2])
    assert same_bits(results(got, leaves[wanted])[1], results(want, leaves)[1 + wanted])


def test_a_first_microbatch_keeps_its_casts_until_the_weight_changes(device):
    (x, weight, _), state = drawn(device), ScalingState()
    with te.autocast():
        first = grouped_linear(x, weight, COUNTS, state=state, is_first_microbatch=True)
        weight.data.mul_(2)  # which leaves no mark
        assert same_bits(grouped_linear(x, weight, COUNTS, state=state, is_first_microbatch=False), first)
        weight.detach().mul_(2)
        later = grouped_linear(x, weight, COUNTS, state=state, is_first_microbatch=False)
        assert same_bits(later, grouped_linear(x, weight, COUNTS)) and error(later, 4 * first) < 1e-6


def test_a_recompute_takes_its_forwards_scales(device):
    (x, weight, _), states = drawn(device), (ScalingState(), ScalingState())
    for gain in (1, 30, 2):
        with te.autocast(recipe=RECIPES["delayed"]):
            want = grouped_linear(gain * x, weight, COUNTS, state=states[0])
            got = checkpoint(grouped_linear, gain * x, weight, COUNTS, state=states[1], use_reentrant=False)
        assert all(map(same_bits, results(got, [x, weight]), results(want, [x, weight])))


def test_its_flops_are_counted(device):
    x, weight, _ = drawn(device)
    with FlopCounterMode(display=False) as counter, te.autocast():
        grouped_linear(x, weight, COUNTS).sum().backward()
    assert counter.get_total_flops() == 6 * 136 * 24 * 40


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [None, "delayed", "block"])
def test_one_graph_serves_any_counts(device, recipe):
    def run(x, weight, counts, bias, state):
        return grouped_linear(x, weight.unbind(), counts, bias, state=state, is_first_microbatch=True)

    torch._dynamo.reset()
    compiled, states = (
        torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True),
        (ScalingState(), ScalingState()),
    )
    for step, counts in enumerate([COUNTS, COUNTS[::-1], [0, 300, 0]]):
        x, weight, bias = leaves = drawn(device, counts)
        arguments = x, weight, torch.tensor(counts, device=device), bias
        with te.autocast(recipe is not None, recipe=RECIPES.get(recipe)):
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                got = compiled(*arguments, states[0])
            want = run(*arguments, states[1])
        assert all(map(same_bits, results(got, leaves), results(want, leaves)))


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[5, 0, 130], [6, 0, 131], [137, -1, 0], [5, 2**32, 131]])
def test_counts_that_the_host_cannot_read_are_checked_by_the_device(counts):
    """On a GPU the assertion would end the process."""
    x, weight, _ = drawn("cpu")
    with pytest.raises(RuntimeError, match="must be at least 0, and add up to the rows"):
        torch.compile(grouped_linear, backend="eager", fullgraph=True)(x, weight, torch.tensor(counts, device="cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, "current", "block"])
def test_a_cuda_graph_follows_the_counts(recipe):
    x, weight, bias = leaves = drawn("cuda", dtype=torch.bfloat16)
    counts, dy = torch.tensor(COUNTS, device="cuda"), torch.randn_like(x[:, :24])

    def run():
        with te.autocast(recipe is not None, recipe=RECIPES.get(recipe)):
            y = grouped_linear(x, weight, counts, bias)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = run()
    counts.copy_(counts.flip(0))
    graph.replay()
    assert all(map(same_bits, got, run()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"counts": [5, 131]}, "must be 3 counts that add up to 136 tokens"),
        ({"counts": [5, 1, 131], "spare_rows": True}, "add up to at most 136 tokens"),
        ({"weight": torch.ones(24, 40)}, "needs 3 dimensions"),
        ({"weight": []}, "must be a tensor of 3 dimensions"),
        ({"weight": [torch.ones(24, 40), torch.ones(8, 40)]}, "must be alike"),
        ({"bias": torch.ones(3, 40)}, r"must be \[3, 24\]"),
        ({"transposed": True}, "takes 24 features"),
        ({"is_first_microbatch": True}, "Give grouped_linear a ScalingState"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    x, weight, _ = drawn("cpu")
    with pytest.raises(ValueError, match=message):
        grouped_linear(x, **{"weight": weight, "counts": COUNTS} | changes)
