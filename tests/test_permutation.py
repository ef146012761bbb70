"""The permutations of tokens and their padding, beside PyTorch's indexing."""

import random

import pytest
import torch

import distfp8 as te
from distfp8.module.padding import Fp8Padding, Fp8Unpadding
from distfp8.permutation import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from tests.helpers import error, same_bits

DTYPES = {torch.float64: 1e-12, torch.float32: 1e-6}


def leaf(device, *shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def worst(got, want, leaves):
    """Of the outputs, and of the leaves' gradients."""
    grads = [torch.randn_like(each) for each in want]
    got, want = ([*each, *torch.autograd.grad(each, leaves, grads)] for each in (got, want))
    return max(map(error, got, want))


def sums(rows, tokens, weights, count):
    return rows.new_zeros(count, rows.shape[1]).index_add(0, tokens, rows * weights[:, None])


def padded(rows, counts, align):
    parts = [(each, rows.new_zeros(-len(each) % align, *rows.shape[1:])) for each in rows.split(counts)]
    return torch.cat(sum(parts, ()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_a_mask_sorts_by_expert_and_token(device, seed, dtype):
    draw = random.Random(seed)
    count, experts, width = draw.randrange(300) * (seed != 7), draw.randint(1, 9), draw.choice([1, 5, 32])
    mask = (torch.rand(experts, count, device=device) < draw.random()).T.to(draw.choice([torch.bool, torch.int32]))
    leaves = x, probs = leaf(device, count, width, dtype=dtype), leaf(device, count, experts, dtype=dtype)
    kept = int(mask.sum()) // (1 + seed % 2)
    expert, token = mask.T.nonzero()[:kept].T
    rows, row_probs, row_map = moe_permute_with_probs(x, probs, mask, kept if seed % 2 else -1)
    merged = moe_unpermute(rows.sin(), row_map, probs, x.shape)
    plain = moe_unpermute(*moe_permute(x, mask, kept))
    weights = probs[token, expert]
    want = x[token], weights, sums(x[token].sin(), token, weights, count), sums(x[token], token, 1 + 0 * weights, count)
    assert worst((rows, row_probs, merged, plain), want, leaves) < DTYPES[dtype]


@pytest.mark.parametrize("seed", range(8))
def test_indices_sort_by_expert_token_and_route(device, seed):
    draw = random.Random(seed)
    count, top_k = draw.randint(20, 200), draw.randint(1, 4)
    index = torch.randint(-(seed % 2), 7, (count, top_k), device=device, dtype=draw.choice([torch.int32, torch.int64]))
    leaves = x, probs = leaf(device, count, 24), leaf(device, count, top_k)
    flat = index.flatten().tolist()
    routes = sorted((i for i in range(len(flat)) if flat[i] >= 0), key=flat.__getitem__)[: -3 if seed % 4 else None]
    rows, row_map = moe_permute(x, index, len(routes) if seed % 4 else 0, map_type="index")
    token = torch.tensor(routes, device=device) // top_k
    want = x[token], sums(x[token].sin(), token, probs.flatten()[routes], count)
    assert worst((rows, moe_unpermute(rows.sin(), row_map, probs, map_type="index")), want, leaves) < 1e-6


def test_rows_past_the_routes_are_zeros_and_reach_nothing(device):
    x, probs, mask = leaf(device, 6, 8), leaf(device, 6, 3), torch.eye(6, 3, dtype=torch.bool, device=device)
    rows, row_probs, row_map = moe_permute_with_probs(x, probs, mask, 5)
    assert len(rows) == 5 and not rows[3:].any() and not row_probs[3:].any()
    poisoned = torch.cat([rows[:3], rows[3:] + torch.nan])
    out = moe_unpermute(poisoned, row_map, probs=probs.where(mask, torch.nan))
    assert worst([out], [x * (probs * mask).sum(1, keepdim=True)], (x, probs)) < 1e-6


@pytest.mark.parametrize("align", [1, 4, 16])
def test_each_experts_rows_can_be_padded(device, align):
    mask = torch.rand(30, 4, device=device) < torch.tensor([0.5, 0, 0.9, 0.2], device=device)
    leaves, counts, (expert, token) = (leaf(device, 30, 8), leaf(device, 30, 4)), mask.sum(0), mask.T.nonzero().T
    x, probs = leaves
    rows, row_probs, row_map, offsets, totals = moe_permute_and_pad_with_probs(x, probs, mask, counts.cpu(), align)
    merged = moe_unpermute(rows.cos(), row_map, probs, x.shape, pad_offsets=offsets)
    want = [padded(each, counts.tolist(), align) for each in (x[token], probs[token, expert])]
    assert (
        worst((rows, row_probs, merged), [*want, sums(x[token].cos(), token, probs[token, expert], 30)], leaves) < 1e-6
    )
    assert totals.tolist() == [-(-each // align) * align for each in counts.tolist()]
    assert offsets is None if align == 1 else offsets.tolist() == [0, *(totals - counts).cumsum(0).tolist()[:-1]]


@pytest.mark.parametrize("seed", range(8))
def test_chunks_go_to_their_places(device, seed):
    draw = random.Random(seed)
    sizes = [draw.choice([0, draw.randrange(20)]) for _ in range(draw.randint(1, 8))]
    order = draw.sample(range(len(sizes)), len(sizes))
    leaves = x, probs = leaf(device, sum(sizes), 8), leaf(device, sum(sizes))
    given = [torch.tensor(each, device=device if seed % 2 else "cpu") for each in (sizes, order)]
    got = *moe_sort_chunks_by_index_with_probs(x, probs, *given), moe_sort_chunks_by_index(x, *given)
    assert worst(got, [torch.cat([each.split(sizes)[i] for i in order]) for each in (x, probs, x)], leaves) < 1e-6


@pytest.mark.parametrize("align", [None, 1, 8])
def test_unpadding_undoes_padding(device, align):
    x, counts = leaf(device, 24, 3, dtype=torch.bfloat16), [5, 0, 16, 3]
    rows, totals = Fp8Padding(4, align)(x, counts)
    assert totals == ([8, 0, 16, 8] if align == 8 else counts) and same_bits(rows, padded(x, counts, align or 1))
    assert worst([Fp8Unpadding(4, align)(rows.cos(), counts)], [x.cos()], [x]) == 0


def test_bf16_rows_are_summed_in_fp32_and_rounded_once(device):
    x, probs = leaf(device, 50, 16, dtype=torch.bfloat16), torch.randint(1, 9, (50, 8), device=device) / 8
    out = moe_unpermute(*moe_permute(x, torch.ones(50, 8, dtype=torch.bool, device=device), 400), probs)
    assert same_bits(out, (x.float() * probs.sum(1, keepdim=True)).bfloat16())


def round_trip(x, probs, mask, rows):
    sorted_rows, row_probs, row_map = moe_permute_with_probs(x, probs, mask, rows)
    return moe_unpermute(sorted_rows.sin() * row_probs[:, None], row_map, probs)


def test_second_derivatives_are_right(device):
    leaves, mask = [leaf(device, 3, 2, dtype=torch.float64) for _ in range(2)], torch.ones(3, 2, device=device).tril()
    assert torch.autograd.gradgradcheck(lambda *each: round_trip(*each, mask, 5), leaves, fast_mode=True)


@pytest.mark.slow
def test_one_graph_serves_any_routing(device):
    def run(x, probs, mask, index, sizes, order):
        rows, row_map = moe_permute(x, index, index.numel(), map_type="index")
        rows = moe_sort_chunks_by_index(rows, sizes, order)
        return round_trip(x, probs, mask, index.numel()), moe_unpermute(rows, row_map, map_type="index")

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, count in enumerate((11, 30)):
        leaves = _, probs = leaf(device, count, 8), leaf(device, count, 5)
        index, sizes = probs.topk(2).indices, torch.tensor([count - 1, 1, count], device=device)
        mask = torch.zeros_like(probs, dtype=torch.bool).scatter(1, index, True)
        arguments = *leaves, mask, index, sizes, torch.randperm(3, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert worst(compiled(*arguments), run(*arguments), leaves) < 1e-6


X, MASK, MAP, PAIR = torch.ones(4, 8), torch.ones(4, 2), torch.arange(4).int()[:, None], torch.tensor([1, 0])
MISTAKES = {
    "map_type='rows' is not one of": lambda: moe_permute(X, MASK, 8, map_type="rows"),
    "inp is torch.float32 .1, 4, 8.": lambda: moe_permute(X[None], MASK, 8),
    "must be .4, 1 or more.": lambda: moe_permute(X, MASK[1:], 8),
    "must be int32 or int64, not": lambda: moe_permute(X, MASK, 8, map_type="index"),
    "probs is .* but must be floating point .4, 2.": lambda: moe_permute_with_probs(X, X, MASK, 8),
    "align_size=0": lambda: moe_permute_and_pad_with_probs(X, MASK, MASK, PAIR, 0),
    "must count routing_map's routes": lambda: moe_permute_and_pad_with_probs(X, MASK, MASK, PAIR, 4),
    "the one that moe_permute gave": lambda: moe_unpermute(X, MASK),
    "fewer rows than": lambda: moe_unpermute(X[1:], MAP),
    "restore_shape=.5, 8. must be .4, 8.": lambda: moe_unpermute(X, MAP, restore_shape=(5, 8)),
    "Pass only one": lambda: moe_unpermute(X, MAP, X, probs=X),
    "must add up to the rows": lambda: moe_sort_chunks_by_index(X, PAIR, PAIR),
    "name each chunk once": lambda: moe_sort_chunks_by_index(X, 4 * PAIR, 0 * PAIR),
    "must be 2 counts that add up to 4": lambda: Fp8Padding(2, 8)(X, [1, 2]),
    "are 16 tokens, not 4": lambda: Fp8Unpadding(2, 8)(X, [1, 3]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    """What a GPU's tensors hold is asserted there."""
    with pytest.raises((ValueError, RuntimeError), match=message):
        MISTAKES[message]()


def test_indices_are_not_taken_for_a_mask():
    with pytest.raises(RuntimeError, match="pass map_type='index'"):
        te.moe_permute(torch.randn(2, 8), torch.tensor([[0, 3], [2, 1]]), 4)
