"""Split sequences with a mask or lengths under the default mask type, or without their layout."""

import pytest
import torch
from torch import nn

import distfp8 as te
from tests.context_parallel.cases import assert_close, build, documents_mask
from tests.context_parallel.test_layer import shards
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import dense, inputs, through, window_mask


def lengths_alone(group, device, mode):
    layer, tensors = build(group, mode), inputs(device, torch.float32, 2, 16, 16)
    real, lengths = torch.arange(16) < torch.tensor([[16], [5]]), torch.tensor([0, 16, 21])
    want = dense(*tensors, window_mask(16, 16, -1, 0) & real[:, None, None] & real[:, None, :, None])[:4]
    for mask in (None, ~real[:, None, None], ~shards([real], group)[0][:, None, None]):
        got = through(layer, *shards(tensors, group), "sbhd", cu_seqlens_q=lengths, attention_mask=mask)
        assert_close(got, shards(want, group), want, torch.float32)
    layout, tensors = te.SequenceLayout([4, 12], group), [tensor[:1] for tensor in tensors]
    want = dense(*tensors, documents_mask([4, 12], -1, 0))[:4]
    got = through(layer, *(layout.shard(t, 1) for t in tensors), "sbhd", cu_seqlens_q=torch.tensor([0, 4, 16]))
    assert_close(got, [layout.shard(t, 1) for t in want], want, torch.float32)


@pytest.mark.parametrize("mode", ["p2p", "a2a"])
def test_lengths_count_under_the_default_mask_type(ranks, mode):
    ranks.run(2, lengths_alone, mode)


def masks(group, device):
    layer, tensors = build(group), shards(inputs(device, torch.float32, 1, 16, 16), group)
    want, future = through(layer, *tensors)[0], ~window_mask(16, 16, -1, 0)[None].to(device)
    for mask in (future, future[:, :8, :8], shards([future], group)[0], torch.zeros_like(future[:, :1, :8])):
        assert same_bits(through(build(group), *tensors, attention_mask=mask[None])[0], want)
    only_one_ranks = shards([(torch.arange(16, device=device) < 2)[None]], group)[0][None, None]
    for mask in (only_one_ranks, ~documents_mask([4, 12]).to(device)):
        with pytest.raises(ValueError, match="attention_mask hides keys"):
            through(build(group), *tensors, attention_mask=mask)
    assert same_bits(through(layer, *tensors)[0], want)


def test_a_mask_passes_if_it_repeats_the_type_and_otherwise_raises_on_all_ranks(ranks):
    ranks.run(2, masks)


LAYOUTS = [([12, 20], {}), ([32], {"order": "contiguous"}), ([29], {"multiple_of": 4}), ([7, 3, 9], {})]


def shards_name_their_layout(group, device):
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "device": device}
    model = nn.ModuleList([te.TransformerLayer(32, 48, 2, **options) for _ in range(2)])
    attention, table = build(group), te.RotaryPositionEmbedding(16)(32)
    for layer in model:
        layer.set_context_parallel_group(group)
    for lengths, how in LAYOUTS:
        layout = te.SequenceLayout(lengths, group, **how)
        x, q, k = (
            layout.shard(torch.randn(sum(lengths), 1, *shape, device=device)) for shape in [[32], [4, 16], [2, 16]]
        )
        results = []
        for call in ({}, {"layout": layout}):
            with torch.no_grad():
                stacked = model[1](model[0](x, rotary_pos_emb=table, **call), rotary_pos_emb=table, **call)
            results.append([stacked, attention(q, k, k, **call), te.apply_rotary_pos_emb(q, table, **call)])
        assert all(map(same_bits, *results))


@pytest.mark.parametrize("size", [1, 2])
def test_shards_and_layers_outputs_bring_their_layout(ranks, size):
    ranks.run(size, shards_name_their_layout)


def computed_from_shards(group, device):
    attention, rope = build(group, heads=2), te.RotaryPositionEmbedding(16)
    embedding, place = nn.Embedding(9, 32, device=device), {"cp_size": group.size(), "cp_rank": group.rank()}
    for lengths, how in LAYOUTS[:3]:
        layout = te.SequenceLayout(lengths, group, **how)
        x = embedding(layout.shard(torch.randint(9, (sum(lengths), 1), device=device))).unflatten(-1, (2, 16))
        for forgetful in (lambda x: attention(x, x, x), lambda x: te.apply_rotary_pos_emb(x, rope(32), **place)):
            with pytest.raises(ValueError, match="Pass that as layout="):
                forgetful(x)
        gathered = te.apply_rotary_pos_emb(x, rope(32)[layout.positions.to(rope.inv_freq.device)])
        assert error(gathered, te.apply_rotary_pos_emb(x, rope(32), layout=layout)) < 1e-6
        if how.get("order"):
            with pytest.raises(ValueError, match="Pass that as layout="):
                attention(x, x, x, cu_seqlens_q=torch.tensor([0, 32]))
        later = attention(x, x, x, layout=layout).unflatten(-1, (2, 16)) + x
        with pytest.raises(ValueError, match="Pass that as layout="):
            attention(later, later, later)
        # Transformer Engine's layout still serves tensors that were split by hand.
        tensors = inputs(device, torch.float32, 1, 32, 32, heads=2)
        want = dense(*tensors, window_mask(32, 32, -1, 0))[:4]
        assert_close(through(attention, *shards(tensors, group)), shards(want, group), want, torch.float32)


def test_what_is_computed_from_shards_raises_without_the_layout(ranks):
    ranks.run(2, computed_from_shards)


def odd_on_one_rank(group, device):
    layer, layout = te.MultiheadAttention(32, 2, device=device), te.SequenceLayout([7, 3, 9], group)
    layer.set_context_parallel_group(group)
    with pytest.raises(ValueError, match="Pass that as layout="):
        layer(
            layout.shard(torch.randn(19, 1, 32, device=device)) * 2, rotary_pos_emb=te.RotaryPositionEmbedding(16)(32)
        )


def test_a_rotating_layer_names_the_layout_on_all_ranks(ranks):
    ranks.run(2, odd_on_one_rank)


def compiled(group, device):
    torch.compiler.reset()
    attention, layout = build(group, heads=2), te.SequenceLayout([12, 20], group)
    x, step = layout.shard(torch.randn(32, 1, 2, 16, device=device)), lambda x, **call: attention(x, x, x, **call)
    with pytest.raises(Exception, match="Pass that as layout="):
        torch.compile(step, fullgraph=True, backend="aot_eager")(x)
    assert same_bits(torch.compile(step, fullgraph=True, backend="aot_eager")(x, layout=layout), step(x))
    short, table = te.SequenceLayout([12, 11, 9], group), te.RotaryPositionEmbedding(16)(32).to(device)
    turn, x = torch.compile(te.apply_rotary_pos_emb, fullgraph=True, backend="aot_eager"), x.clone()
    for rows in (table[:16], table[short.positions.to(device)]):
        assert same_bits(turn(x, rows, layout=short), te.apply_rotary_pos_emb(x, table, layout=short))


@pytest.mark.slow
def test_a_compiled_call_raises_without_the_layout(ranks):
    ranks.run(2, compiled)


def rows_for_tokens(group, device):
    layer, rope = te.MultiheadAttention(32, 2, attention_dropout=0.0, device=device), te.RotaryPositionEmbedding(16)
    layer.set_context_parallel_group(group)
    for lengths, how in [([5, 6, 5], {}), ([4, 8, 4], {"order": "contiguous"}), ([3, 4, 6], {"multiple_of": 4})]:
        layout, whole = te.SequenceLayout(lengths, group, **how), rope(32, offset=3).to(device)
        x = layout.shard(torch.randn(sum(lengths), 1, 32, device=device))
        q = x.view(-1, 1, 2, 16)
        want = layer(x, rotary_pos_emb=whole, layout=layout), te.apply_rotary_pos_emb(q, whole, layout=layout)
        for table in (whole[layout.positions.to(device)], whole[: layout.local_length]):
            assert same_bits(layer(x, rotary_pos_emb=table, layout=layout), want[0])
            assert same_bits(layer(x, rotary_pos_emb=table), want[0])
            assert same_bits(te.apply_rotary_pos_emb(q, table, layout=layout), want[1])
    layout = te.SequenceLayout([9, 8], group)  # one rank of two has as many rows as the longest document
    x, table = layout.shard(torch.randn(17, 1, 32, device=device)), whole[layout.positions.to(device)]
    with pytest.raises(ValueError, match="Pass the table of whole documents"):
        layer(x, rotary_pos_emb=table, layout=layout)


def test_a_rotary_table_with_a_row_for_each_token_is_indexed_once(ranks):
    ranks.run(2, rows_for_tokens)


def another_layout(group, device):
    layer, other = te.MultiheadAttention(32, 2, attention_dropout=0.0, device=device), te.SequenceLayout([9, 7], group)
    layer.set_context_parallel_group(group)
    x, table = torch.randn(16, 1, 32, device=device), te.RotaryPositionEmbedding(16)(16)
    want = layer(other.shard(x), layout=other)
    for lengths in ([5, 6, 5], [16]):
        shard = te.SequenceLayout(lengths, group).shard(x)
        with pytest.raises(ValueError, match="split by another"):
            layer(shard, layout=other)
        with pytest.raises(ValueError, match="split by another"):
            te.apply_rotary_pos_emb(shard.view(8, 1, 2, 16), table, layout=other)
        assert same_bits(layer(shard.copy_(other.shard(x)), layout=other), want)
    one, alike = (te.SequenceLayout(lengths, group, order="contiguous") for lengths in ([16], [9, 7]))
    assert same_bits(layer(one.shard(x), layout=alike), layer(alike.shard(x), layout=alike))


def test_a_shard_raises_with_a_layout_that_splits_otherwise(ranks):
    ranks.run(2, another_layout)


def later_layer(group, device, mode):
    layer = te.MultiheadAttention(32, 2, attention_dropout=0.0, device=device)
    layer.set_context_parallel_group(group)
    by_hand = torch.randn(8, 1, 32, device=device)
    with getattr(torch, mode)():
        want = layer(by_hand)
        for lengths, table in (([7, 3, 9], te.RotaryPositionEmbedding(16)(32)), ([5, 6, 5], None)):
            layout = te.SequenceLayout(lengths, group)
            x = 2 * layer(layout.shard(torch.randn(sum(lengths), 1, 32, device=device)), layout=layout)
            with pytest.raises(ValueError, match="Pass that as layout="):
                layer(x, rotary_pos_emb=table)
        layout.unshard(x)
        assert same_bits(layer(by_hand), want)


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_a_later_layer_raises_without_the_layout_or_a_graph(ranks, mode):
    ranks.run(2, later_layer, mode)
