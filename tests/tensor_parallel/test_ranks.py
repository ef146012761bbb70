"""What the ranks of a group send, share and refuse."""

import functools
import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import distfp8 as te
import userbuffers
from tests.helpers import error
from tests.tensor_parallel.compare import part, run, seeded


def mlp(group, device, **options):
    sharding = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True} if group else {}
    return seeded(te.LayerNormMLP, hidden_size=21, ffn_hidden_size=60, device=device, **sharding, **options)


def changing_counts(group, device):
    for overlap, recipe in itertools.product([False, True], [None, "current", "delayed"]):
        sharded = mlp(group, device, ub_overlap_ag=overlap, ub_overlap_rs=overlap, ub_overlap_rs_dgrad=overlap)
        whole = mlp(None, device)
        for count in (5, 0, 1, 5743 if recipe == "current" else 130, 5):
            x, dy = torch.randn(2, 21, count * group.size(), device=device).transpose(1, 2)
            got, want = run(sharded, part(x, 0, group), part(dy, 0, group), recipe), run(whole, x, dy)
            for name in ("output", "input"):
                joined = userbuffers.all_gather(got[name], group)
                assert error(joined, want[name]) < (1e-4 if recipe is None else 0.15), (name, count, recipe)
            assert count or not any(gradient.any() for gradient in got.values())


@pytest.mark.sampled(1)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_the_token_count_may_change_on_every_call(ranks, transport, size):
    ranks.run(size, changing_counts)


def unequal_counts(group, device):
    layer, last = mlp(group, device), group.size() - 1
    for recipe in (None, "current", "delayed"):
        x = torch.randn(6 if group.rank() == last else 5, 21, device=device)
        with pytest.raises(ValueError, match=rf"rank 0 has .*5 tokens .* but rank {last} has .*6 tokens.*tensor_split"):
            run(layer, x, x, recipe)
        assert run(layer, x[:5], x[:5], recipe)["output"].isfinite().all()
    row = te.Linear(12, 8, tp_group=group, parallel_mode="row", sequence_parallel=True, device=device)
    with pytest.raises(ValueError, match="splits dimension 0"):
        row(torch.ones(row.in_features, device=device))
    with pytest.raises(ValueError, match=f"out_features=25 does not divide among {group.size()}.* 1, 5"):
        te.Linear(12, 25, tp_group=group, parallel_mode="column")


@pytest.mark.parametrize("size", [2, 3, 4])
def test_unequal_counts_raise_on_every_rank(ranks, size):
    ranks.run(size, unequal_counts)


def gathered_bytes(group, device):
    layer = te.Linear(64, 32, tp_group=group, parallel_mode="column", sequence_parallel=True, device=device)
    x, sizes = torch.randn(10, 64, device=device, dtype=torch.bfloat16), []
    run(layer.bfloat16(), x, x.new_ones(20, 16))  # a group's first call also tries its transport out
    for recipe in (None, "current"):
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
            run(layer, x, x.new_ones(20, 16), recipe)
        sizes.append([event.input_shapes[1] for event in trace.events() if event.name == "c10d::_allgather_base_"])
    assert sizes == [[[1280], [1280]], [[640], [640]]], sizes


def test_the_gather_carries_one_byte_for_each_value_in_fp8(ranks, process_group):
    ranks.run(2, gathered_bytes)


def dropout_masks(group, device, sequence_parallel):
    def zero(weight):
        weight.zero_()

    options = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": sequence_parallel, "device": device}
    layer = te.TransformerLayer(48, 48, 12, hidden_dropout=0.5, output_layer_init_method=zero, **options)
    with torch.no_grad():
        layer.layernorm_mlp.fc2_bias.fill_(1)
    torch.manual_seed(0 if sequence_parallel else group.rank())
    out = layer(torch.zeros(20, 4, 48, device=device))
    out.sum().backward()
    assert torch.equal(layer.layernorm_mlp.fc2_bias.grad, out.sum((0, 1))) and abs(out.mean() - 1) < 0.08
    assert layer.eval()(torch.zeros_like(out)).eq(1).all()
    masks = userbuffers.all_gather(out[None], group).flatten(1)
    between = masks.corrcoef()[0, 1:]
    assert between.abs().max() < 0.08 if sequence_parallel else masks.eq(masks[0]).all()


@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_dropout_masks_differ_only_where_the_tokens_do(ranks, size, sequence_parallel):
    ranks.run(size, dropout_masks, sequence_parallel)


def group_set_later(group, device):
    build = functools.partial(te.Linear, 8, 12, parallel_mode="column", device=device)
    layer, x = seeded(build, tp_size=group.size()), torch.ones(2, 8, device=device)
    with pytest.raises(ValueError, match="set_tensor_parallel_group"):
        layer(x)
    layer.set_tensor_parallel_group(group)
    assert torch.equal(layer.weight, part(seeded(build).weight, 0, group))
    assert torch.equal(layer(x), seeded(build, tp_group=group)(x))


def test_the_group_may_be_set_after_construction(ranks):
    ranks.run(3, group_set_later)
