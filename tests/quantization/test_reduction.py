import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distfp8 as te
from distfp8.recipe import DelayedScaling
from tests.jobs import run_job, values
from tests.quantization.model import RECIPES, mesh_of, parallel_pair, randn, step
from tests.quantization.test_growth import is_level, work
from tests.quantization.test_overflow_and_staleness import evaluation_leaves_no_trace

DELAYED = RECIPES["delayed"]
sizes = pytest.mark.parametrize("size", [2, 3, 4])


@pytest.fixture(scope="module", autouse=True)
def fresh_workers(pools):
    """A named group spans all of a process's layers, and other tests may have left some alive on some ranks."""
    for pool in pools.values():
        pool.stop()


def linears(device, count=3):
    return [te.Linear(16, 16, device=device) for _ in range(count)]


def run(layers, amaxes, group, device, recipe=DELAYED):
    """Gives each layer an input with its amax and a gradient of twice that. None skips the layer."""
    with te.autocast(recipe=recipe, amax_reduction_group=group):
        outputs = [(layer(torch.full((4, 16), a, device=device)), a) for layer, a in zip(layers, amaxes) if a]
    for y, amax in outputs:
        y.backward(torch.full_like(y, 2 * amax))


def newest(layers, row=0):
    """The latest amax of each layer's input (row 0) or gradient (row 2), or None where it has no state."""
    histories = [layer.state_dict().get("fp8_amax_history") for layer in layers]
    return [None if history is None else history[row, 0].item() for history in histories]


def all_reduces(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.name == "c10d::allreduce_" for event in profile.events())


def every_rank_runs(group, device):
    layers, rank = linears(device), group.rank()
    amaxes = [1.0 + rank, 8.0 - rank, 3.0 + (rank == 1)]
    counts = [all_reduces(lambda: run(layers, amaxes, group, device)) for _ in range(2)]
    evaluate = torch.no_grad()(te.autocast(recipe=DELAYED, amax_reduction_group=group)(layers[0].forward))
    counts.append(all_reduces(lambda: evaluate(torch.ones(4, 16, device=device))))
    return counts, newest(layers), newest(layers, 2)


@pytest.mark.sampled(1)
@sizes
def test_one_all_reduce_serves_all_layers_and_both_directions(ranks, process_group, size):
    assert ranks.run(size, every_rank_runs) == [([1, 1, 0], [size, 8, 4], [2 * size, 16, 8])] * size


def skipping(group, device):
    layers, rank, seen = linears(device, 4), group.rank(), []
    for amaxes in (
        [None] * 4 if rank == 0 else [1.0 + rank, None, None, None],
        [None, None, 5.0, None] if rank == 0 else [1.0, None, None, None],
        [None] * 4,
        [None, 7.0, None, None] if rank == 1 else [None] * 4,
        [None, None, 3.0, None] if rank == 1 else [None] * 4,  # the gradient that rank 0 left comes along
    ):
        run(layers, amaxes, group, device)
        seen.append(newest(layers))
    return seen, newest(layers, 2)


@sizes
def test_ranks_may_skip_some_layers_or_all(ranks, size):
    seen = [[size, None, None, None], [1, None, 5, None], [1, None, 5, None], [1, 7, 5, None], [1, 7, 3, None]]
    assert ranks.run(size, skipping) == [(seen, [2 * size, 0, 10, None])] * size


def work_among(group, device, how):
    """In the steps after the first, which pairs all layers that were ever built."""

    def each(count):
        if how == "skipping":
            layers = linears(device, count)
            return work([own if i % 2 == group.rank() else nn.Identity() for i, own in enumerate(layers)], group=group)
        return work([parallel_pair(group, device) for _ in range(count)], group=group if how == "named" else None)

    return each(2)[1:], each(12)[1:]


@pytest.mark.parametrize("how", ["own groups", "named", "skipping"])
def test_a_layer_with_its_own_autocast_costs_the_same_among_many(pools, how):
    assert all(is_level(*counts) for counts in pools["cpu"].run(2, work_among, how))


def default_groups(group, device):
    alone, tied, skipped = layers = linears(device)
    for layer in (tied, skipped):
        layer.set_context_parallel_group(group)
    amax = 1.0 + group.rank()
    count = all_reduces(lambda: run(layers, [amax, amax, 9.0 if group.rank() else None], None, device))
    unreduced = linears(device, 1)
    run(unreduced, [amax], group, device, DelayedScaling(reduce_amax=False))
    return count, newest([alone, tied, skipped, *unreduced])


@sizes
def test_by_default_a_layer_reduces_over_its_own_groups(ranks, process_group, size):
    assert ranks.run(size, default_groups) == [(1, [1 + rank, size, 9, 1 + rank]) for rank in range(size)]


def on_a_mesh(group, device):
    mesh = mesh_of(2, 2)
    model, x = parallel_pair(mesh.get_group("tp"), device), torch.full((4, 16), 1.0 + group.rank(), device=device)
    for layer in model:
        layer.set_context_parallel_group(mesh.get_group("cp"))
    for _ in range(2):  # until a gathered tensor has a history, its ranks share its amax before each cast
        step(model, x, DELAYED)[0].cpu()  # the host hears of that once the GPU has got there
    counts = [all_reduces(lambda: step(model, x, DELAYED)) for _ in range(2)]
    return counts, newest(model)[0], [layer.state_dict()["fp8_scale"].tolist() for layer in model]


def test_tensor_and_context_parallel_groups_share_one_all_reduce(ranks, process_group):
    results = ranks.run(4, on_a_mesh)
    assert results == [([1, 1], 4, results[0][2])] * 4


def across_tensor_parallel_groups(group, device):
    mesh = mesh_of(2, 1)
    model, x = parallel_pair(mesh.get_group("tp"), device), torch.full((4, 16), 1.0 + group.rank(), device=device)
    dp = mesh.get_group("dp")
    step(model, x, DELAYED, x, dp)
    if dp.rank() == 0:
        step(model, x, DELAYED, x, dp)
    else:
        run([], [], dp, device)
    return newest(model)[0], newest(model, 2)[1], [layer.state_dict()["fp8_scale"].tolist() for layer in model]


def test_a_named_group_still_leaves_one_scale_for_gathered_tensors(ranks):
    results = ranks.run(4, across_tensor_parallel_groups)
    assert results == [(2, 4, results[0][2])] * 4


def uneven(group, device, case):
    rank = group.rank()
    if case == "garbage before" and rank == 0:
        cycle = linears(device, 2)
        cycle.append(cycle)
        del cycle
    layers = linears(device)
    extras = [copy.deepcopy(layers[0]), te.Linear(8, 24, device=device)] if case == "extras after" and rank else []
    run(layers, [1.0 + rank, 8.0 - rank, None], group, device)
    if case == "freed on one rank" and rank == 0:
        layers[0] = te.LayerNorm(16, device=device)
        gc.collect()
    run(layers, [None, 16.0 + rank, 32.0 if rank else None], group, device)
    return newest(layers[1:]), set(newest(extras)) <= {None}


@pytest.mark.sampled(1)
@sizes
@pytest.mark.parametrize("case", ["garbage before", "extras after", "freed on one rank"])
def test_ranks_may_differ_in_layers_that_do_not_run(ranks, size, case):
    assert ranks.run(size, uneven, case) == [([15 + size, 32], True)] * size


def in_another_order(group, device):
    widths = [8, 24] if group.rank() else [24, 8]
    with pytest.raises(ValueError, match="same layers in the same order") as caught:
        run([te.Linear(16, width, device=device) for width in widths], [1.0, 1.0], group, device)
    return str(caught.value)


@sizes
def test_layers_built_in_another_order_raise_on_every_rank(ranks, size):
    assert all("from 16 to 24" in message for message in ranks.run(size, in_another_order))


def parallel_evaluation(group, device):
    x = randn(4, 16, device=device, seed=group.rank())
    if group.rank() == 0:
        with torch.no_grad(), te.autocast(recipe=DELAYED, amax_reduction_group=group):
            te.Linear(16, 16, device=device)(x)
    return all(evaluation_leaves_no_trace(parallel_pair(group, device), x, named) for named in (None, group))


@pytest.mark.sampled(1)
@sizes
def test_evaluation_leaves_no_trace_on_ranks_and_one_may_do_it_alone(ranks, size):
    assert all(ranks.run(size, parallel_evaluation))


def regrouped(group, device):
    mesh, layers = mesh_of(2, 2), linears(device, 2)
    for layer in layers:
        layer.set_context_parallel_group(mesh.get_group("tp"))
    run(layers, [1.0, 1.0], None, device)
    layers[0].set_context_parallel_group(mesh.get_group("cp"))
    run(layers, [1.0 + group.rank()] * 2, None, device)
    return newest(layers)


def test_a_layer_may_move_to_another_group(ranks):
    assert ranks.run(4, regrouped) == [[3, 2], [4, 2], [3, 4], [4, 4]]


def unshared_scales(group, device):
    with pytest.raises(ValueError, match="reduce_amax=False") as caught:
        step(parallel_pair(group, device), torch.ones(4, 16, device=device), DelayedScaling(reduce_amax=False))
    return str(caught.value)


def test_sequence_parallelism_refuses_unreduced_amaxes(ranks):
    assert all("sequence parallelism" in message for message in ranks.run(2, unshared_scales))


def mixing_groups(group, device):
    """A layer keeps its place when the group that it is reduced over changes."""
    layers = linears(device, 2)
    pair = mesh_of(2, 1).get_group("tp")
    run(layers, [1.0 + group.rank(), None], pair, device)
    first = newest(layers)
    run(layers, [1.0 + group.rank(), 2.0], group, device)
    return first, newest(layers)


def test_the_group_may_change_between_steps(ranks):
    assert ranks.run(4, mixing_groups) == [([amax, None], [4, 2]) for amax in (2, 2, 4, 4)]


def train_on_new_groups_twice(rank):
    layers = []
    for _ in range(2):
        tp, across = (dist.new_subgroups_by_enumeration(pairs)[0] for pairs in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
        layers.append(te.Linear(32, 32, tp_group=tp, parallel_mode="column", sequence_parallel=True, device="cpu"))
        for _ in range(2):
            with te.autocast(recipe=DelayedScaling(), amax_reduction_group=across):
                y = layers[-1](torch.full((16, 32), rank + 1.0))
            y.sum().backward()
        dist.destroy_process_group(tp)
        dist.destroy_process_group(across)
    return [{name: value.tolist() for name, value in layer.state_dict().items() if "amax" in name} for layer in layers]


def test_the_layers_of_destroyed_groups_do_not_hinder_new_ones():
    states = [second for _, second in values(run_job("aaaa", train_on_new_groups_twice))]
    assert states[0] and all(state == states[0] for state in states)
