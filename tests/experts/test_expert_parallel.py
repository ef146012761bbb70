"""Experts that are spread over real ranks, beside one rank that has them all and everyone's tokens."""

import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.expert_parallel import sizes
from tests.experts.plain import (
    FP8_NOISE,
    RECIPES,
    ROUTINGS,
    assert_close,
    parameters_of,
    results,
    routes,
    spoil_free_memory,
)
from tests.helpers import same_bits

EXPERTS, HIDDEN, INNER = 12, 144, 128


def built(device, dtype, **options):
    torch.manual_seed(1)
    init = {"init_method": lambda w: w.normal_(0, 0.1), "output_layer_init_method": lambda w: w.normal_(0, 0.1)}
    return te.Experts(EXPERTS, HIDDEN, INNER, bias=True, params_dtype=dtype, device=device, **init, **options)


def pair(device, dtype, **options):
    whole, part = built(device, dtype), built(device, dtype, **options)
    for name in ("fc1_bias", "fc2_bias") if "tp_group" not in options else ():
        getattr(part, name).data.copy_(getattr(whole, name).data.normal_()[part.local_experts])
    return whole, part


def step(layer, recipe, x, index, weights, dy, recomputes=False):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    with te.autocast(recipe is not None, recipe=RECIPES.get(recipe)):
        out = checkpoint(layer, x, index, weights, use_reentrant=False) if recomputes else layer(x, index, weights)
    return results(out, dy, x, weights, *parameters_of(layer))


def batch(device, dtype, tokens, routing):
    x, dy = torch.randn(2, tokens, HIDDEN).to(device, dtype)
    index, weights = routes(routing, tokens, EXPERTS, 3, device)
    return x, index, weights.to(torch.promote_types(dtype, torch.float32)), dy


def matches_one_rank(group, device, recipe, dtype, part_rows, limit, capacity=None, recomputes=False):
    whole, part = pair(device, dtype, ep_group=group, capacity=capacity)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizes, "_PART_ROWS", part_rows)
        for i, routing in enumerate(ROUTINGS):
            counts = [[40] * 4, [0, 70, 3, 41], [50, 0, 0, 0], [33, 20, 9, 140]][i][: group.size()]
            given = batch(device, dtype, sum(counts), routing)
            own = [each.split(counts)[group.rank()] for each in given]
            want = step(whole, recipe, *given)
            want = [each.split(counts)[group.rank()] for each in want[:3]] + [
                each[part.local_experts] for each in want[3:]
            ]
            spoil_free_memory(device)
            assert_close(got := step(part, recipe, *own, recomputes), want, limit)
            assert recipe == "delayed" or all(map(same_bits, step(part, recipe, *own), got))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_fp64_is_exact(ranks, transport, size):
    ranks.run(size, matches_one_rank, None, torch.float64, 1, 1e-12)


def test_bf16_differs_by_its_roundings(ranks):
    ranks.run(4, matches_one_rank, None, torch.bfloat16, 1, 0.008)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("part_rows", [1, 8, 1000])
def test_blocks_round_as_one_ranks_do(ranks, transport, size, part_rows):
    ranks.run(size, matches_one_rank, "block", torch.float32, part_rows, 1e-3)


@pytest.mark.parametrize("recipe", ["current", "delayed"])
@pytest.mark.parametrize("part_rows", [1, 1000])
@pytest.mark.parametrize("recomputes", [False, True])
def test_one_scale_for_each_rank_and_part_stays_within_fp8s_noise(ranks, recipe, part_rows, recomputes):
    ranks.run(4, matches_one_rank, recipe, torch.bfloat16, part_rows, FP8_NOISE, None, recomputes)


@mock.patch.object(sizes, "_PART_ROWS", 1)
def with_idle_parts(group, device, recipe):
    """Only one rank has tokens, and at a scale of 1 their activations would underflow."""
    whole, part = built(device, torch.bfloat16), built(device, torch.bfloat16, ep_group=group)
    x, *others = batch(device, torch.bfloat16, 200, "even")
    given = x / 100, *others
    got = step(part, recipe, *(each[: 200 * (group.rank() == 1)] for each in given))
    assert_close(got[3:], [each[part.local_experts] for each in step(whole, None, *given)[3:]], FP8_NOISE)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_part_without_tokens_does_not_set_the_scale(ranks, recipe):
    ranks.run(4, with_idle_parts, recipe)


def test_room_for_any_routing_needs_no_counts(ranks, transport):
    ranks.run(3, matches_one_rank, "block", torch.float32, 1, 1e-3, math.inf)


def overflows(group, device):
    part = built(device, torch.float32, ep_group=group, capacity=1.5)
    x, index, weights, dy = batch(device, torch.float32, 64, "even")
    step(part, None, x, index, weights, dy)
    os.environ["UB_TIMEOUT"] = "1"
    with pytest.raises(RuntimeError, match="Rank 0" if group.rank() else "exceeds the experts' `capacity`"):
        step(part, None, x, torch.zeros_like(index), weights, dy)


@pytest.mark.slow
def test_a_routing_beyond_the_capacity_is_an_error(pools):
    try:
        pools["cpu"].run(4, overflows)
    finally:
        pools["cpu"].stop()


def disagrees(group, device):
    part = built(device, torch.float32, ep_group=group)
    x, index, weights, _ = batch(device, torch.float32, 8, "even")
    with pytest.raises(ValueError, match=r"Ranks disagree.*forward of . torch.int64 routes"):
        part(x, index[:, group.rank() :], weights[:, group.rank() :])
    with pytest.raises(ValueError, match="num_experts=5 does not divide among 2"):
        te.Experts(5, 16, 16, ep_group=group, device=device)


def test_ranks_that_differ_are_named(ranks):
    ranks.run(2, disagrees)


def with_tensor_parallelism(_group, device, sequence, ep):
    tp, across = (dist.new_subgroups_by_enumeration(each)[0] for each in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    options = {"tp_group": tp, "set_parallel_mode": True, "sequence_parallel": sequence}
    whole, part = pair(device, torch.float64, ep_group=across if ep else None, **options)
    given = batch(device, torch.float64, 42 if ep else 21, "stray")

    def own(tokens):
        tokens = tokens.chunk(2)[across.rank()] if ep else tokens
        return tokens.tensor_split(2)[tp.rank()] if sequence else tokens

    got, want = list(step(part, None, *map(own, given))), step(whole, None, *given)
    if sequence:
        dist.all_reduce(got[-1], group=tp)
    w1, w2, b1, b2 = (each[part.local_experts] for each in want[3:])
    w1, b1 = (each.unflatten(1, (2, 2, -1))[:, :, tp.rank()].flatten(1, 2) for each in (w1, b1))
    assert_close(got, [*map(own, want[:3]), w1, w2.chunk(2, 2)[tp.rank()], b1, b2], 1e-12)


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("ep", [False, True])
def test_each_expert_can_be_split_too(ranks, sequence, ep):
    ranks.run(4, with_tensor_parallelism, sequence, ep)


@mock.patch.object(sizes, "_PART_ROWS", 1)
def replays(group, device):
    eager, part = (built(device, torch.bfloat16, ep_group=group, capacity=each) for each in (None, math.inf))
    torch.manual_seed(group.rank())
    x, index, weights, _ = batch(device, torch.bfloat16, 200, "even")
    graphed = te.make_graphed_callables(
        part, (x.requires_grad_(), index, weights), enabled=True, recipe=RECIPES["block"]
    )
    for routing in ROUTINGS:
        given = batch(device, torch.bfloat16, 200, routing)
        assert_close(step(graphed, "block", *given), step(eager, "block", *given), 1e-3)


@pytest.mark.gpu
def test_a_cuda_graph_replays_any_routing(pools):
    pools["cuda"].run(4, replays)
