import itertools
import os

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from distfp8.blocks.attention import AttentionConfig, attention_backward, attention_forward
from distfp8.context_parallel.schedule import ring_schedule
from distfp8.layers.attention import DotProductAttention
from tests.helpers import GROUPS, error, same_bits
from tests.ops.attention_reference import TOLERANCE, assert_matches, dense, inputs, through, window_mask
from userbuffers.workspace import Workspace


def positions(tokens, rank, size):
    chunks = torch.arange(tokens).view(2 * size, -1)
    return torch.cat([chunks[rank], chunks[-1 - rank]])


def shards(tensors, group):
    return [tensor[:, positions(tensor.shape[1], group.rank(), group.size())] for tensor in tensors]


def build(group, channels=16, **arguments):
    return DotProductAttention(4, channels, num_gqa_groups=2, cp_group=group, **arguments)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_the_schedule_covers_the_causal_mask_with_even_work(size):
    tokens, work = 6 * size, set()
    covered = torch.zeros(tokens, tokens, dtype=torch.int64)
    for rank in range(size):
        before = int(covered.sum())
        for step, (queries, keys, offset) in enumerate(ring_schedule(rank, size, 6, 6, causal=True)):
            down, across = positions(tokens, rank, size), positions(tokens, (rank - step) % size, size)
            covered[down[queries][:, None], across[keys]] += window_mask(len(queries), len(keys), -1, 0, offset)
        work.add(int(covered.sum()) - before)
    assert torch.equal(covered, torch.ones_like(covered).tril()) and len(work) == 1


def matches_one_rank(group, device, batched):
    os.environ["NVTE_BATCH_MHA_P2P_COMM"] = batched
    for mask_type, dtype, (chunk, wide, qkv_format) in itertools.product(
        ["causal", "no_mask"], [torch.float32, torch.bfloat16], [(35, 16, "sbhd"), (1, 12, "bshd"), (0, 16, "sbhd")]
    ):
        tokens = 2 * group.size() * chunk
        tensors = inputs(device, dtype, 2, tokens, tokens, value_channels=wide)
        got = through(build(group, (16, wide), attn_mask_type=mask_type), *shards(tensors, group), qkv_format)
        want = shards(dense(*tensors, window_mask(tokens, tokens, -1, 0 if mask_type == "causal" else -1))[:4], group)
        assert_matches(got, want, dtype, (mask_type, chunk))
        if chunk > 1:
            assert_matches([t[:, -8:] for t in got], [t[:, -8:] for t in want], dtype, (mask_type, "last rows"))


@pytest.mark.parametrize("members", GROUPS)
@pytest.mark.parametrize(("over", "batched"), [("process_group", "0"), ("process_group", "1"), ("auto", "auto")])
def test_ring_matches_one_rank(ranks, members, over, batched):
    ranks.settings["USERBUFFERS_TRANSPORT"] = over
    ranks.run(members, matches_one_rank, batched)


def cross_attention(group, device):
    tensors = inputs(device, torch.float32, 1, 12, 36)
    got = through(build(group, attn_mask_type="no_mask"), *shards(tensors, group))
    assert_matches(got, shards(dense(*tensors, window_mask(12, 36))[:4], group), torch.float32)


def test_an_unmasked_ring_takes_unequal_queries_and_keys(ranks):
    ranks.run(3, cross_attention)


def repeats(group, device):
    os.environ["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    tensors = shards(inputs(device, torch.bfloat16, 1, 900, 900), group)
    assert all(map(same_bits, through(build(group), *tensors), through(build(group), *tensors)))


def test_deterministic_mode_repeats_bit_for_bit(ranks):
    ranks.run(3, repeats)


def dropped(group, device, dtype):
    """With the identity for V, the output is the weights after dropout."""
    layer = build(group, 128, attn_mask_type="no_mask", attention_dropout=0.5)
    q, k, v, grad = tensors = inputs(device, dtype, 2, 128, 128, channels=128)
    identity = torch.eye(128).to(v)[None, :, None].expand_as(v)
    torch.manual_seed(1)
    kept = through(layer, *shards([q, k, identity, grad], group))[0].cpu() != 0
    torch.manual_seed(1)
    got = through(layer, *shards(tensors, group))
    return [[tensor.float().cpu().numpy() for tensor in part] for part in (tensors, [kept, *got])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_differs_by_rank_and_step_and_repeats_in_backward(ranks, dtype):
    results = ranks.run(2, dropped, dtype)
    tensors, held = map(torch.from_numpy, results[0][0]), [positions(128, rank, 2) for rank in range(2)]
    local = [list(map(torch.from_numpy, result[1])) for result in results]
    kept, *got = (torch.cat(parts, 1)[:, torch.cat(held).argsort()] for parts in zip(*local))
    blocks = [kept[:, queries][..., keys] for queries in held for keys in held]
    for first, second in itertools.combinations(blocks, 2):
        assert abs(first.mean() - 0.5) < 0.02 and abs((first * second).mean() - 0.25) < 0.02
    assert_matches(got, dense(*tensors, window_mask(128, 128), kept=2 * kept.transpose(1, 2)), dtype)


def tensor_parallel_dropout(group, device):
    layer = DotProductAttention(8, 16, num_gqa_groups=4, tp_group=group, attention_dropout=0.5)
    return through(layer, *inputs(device, torch.bfloat16, 1, 40, 40))[0].float().cpu().numpy()


def test_dropout_differs_between_tensor_parallel_ranks(ranks):
    assert error(*map(torch.from_numpy, ranks.run(2, tensor_parallel_dropout))) > 0.3


def under_stock_wrappers(group, device):
    layer, tensors = build(group, qkv_format="bshd"), shards(inputs(device, torch.float32, 2, 24, 24), group)
    want = through(layer, *tensors)
    assert_matches(through(torch.compile(layer, fullgraph=True, backend="aot_eager"), *tensors), want, torch.float32)
    for reentrant in (False, True):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors[:3]]
        checkpoint(layer, *leaves, use_reentrant=reentrant).backward(tensors[3].flatten(2))
        assert all(error(leaf.grad, exact) < TOLERANCE[torch.float32] for leaf, exact in zip(leaves, want[1:]))
    config = AttentionConfig(right=0, ring=Workspace.of(group).handle)
    call = (*tensors[:3], list(config), 0.25, 0.0, None, None, None, None)
    torch.library.opcheck(attention_forward, call)
    torch.library.opcheck(attention_backward, (tensors[3], *attention_forward(*call), *call))


def test_ring_works_under_compile_recompute_and_opcheck(ranks):
    ranks.run(2, under_stock_wrappers)


def refusals(group, device):
    def tensors(queries=8, keys=None):
        return inputs(device, torch.float32, 1, queries, keys or queries)

    with pytest.raises(ValueError, match=r"Ranks disagree.*equal numbers of tokens"):
        through(build(group), *tensors(8 + group.rank()))
    with pytest.raises(ValueError, match=r"7 tokens.*multiple of 4"):
        through(build(group), *tensors(7))
    for name, value in (("window_size", (3, 0)), ("qkv_format", "thd"), ("attn_mask_type", "padding_causal")):
        with pytest.raises(NotImplementedError, match=name):
            through(build(group), *tensors(), **{name: value})
    with pytest.raises(NotImplementedError, match="8 queries and 6 keys"):
        through(build(group), *tensors(8, 6))
    torch.manual_seed(0)  # the unequal lengths drew unequal amounts
    cross_attention(group, device)


def test_what_a_ring_cannot_do_raises_on_every_rank_and_leaves_it_usable(ranks):
    ranks.run(2, refusals)
