"""Sequence parallelism over lengths that the ranks do not divide, against one rank."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

import distfp8 as te
import userbuffers
from tests.helpers import error
from tests.tensor_parallel.compare import part, run, seeded
from tests.tensor_parallel.test_matches_serial import PRECISIONS, check
from tests.tensor_parallel.test_methods import CONFIGS, GEMMS, OFF
from tests.transformer.training import llama, rotary

SPLIT = {"sequence_parallel": True, "set_parallel_mode": True}


FP32, BF16 = torch.float32, torch.bfloat16


def matches(group, device, build, options, tokens, precision, dims=(0, 0)):
    check(group, device, build, options, torch.randn(tokens, 2, 48), torch.randn(tokens, 2, 48), dims, precision)


def mlp(**options):
    return te.LayerNormMLP(48, 120, **options)


def every_method(group, device):
    size = group.size()
    for options, *_ in [({}, None), *CONFIGS]:
        te.initialize_ub([1, 1], 1, ub_cfgs=dict.fromkeys(GEMMS, options) if options else None)
        flags = SPLIT if options else SPLIT | OFF
        for precision, tokens in [((FP32, None), 5 * size + 1), ((BF16, "current"), 40 * size - 1), ((FP32, None), 1)]:
            matches(group, device, mlp, flags, tokens, precision)
    te.initialize_ub([1, 1], 1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_method_matches_one_rank(ranks, transport, size):
    ranks.run(size, every_method)


def each_layer(group, device, precision):
    column, row = ({"parallel_mode": mode, "sequence_parallel": True} for mode in ("column", "row"))
    plain = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "fuse_qkv_params": True, "bias": False}
    for build, options, dims in [
        (functools.partial(te.Linear, 48, 48), column, (0, 2)),
        (functools.partial(te.LayerNormLinear, 48, 48), column, (0, 2)),
        (functools.partial(te.Linear, 48, 48), row, (2, 0)),
        (functools.partial(mlp, checkpoint=True), SPLIT, (0, 0)),
        (functools.partial(te.TransformerLayer, 48, 96, 6, **plain), SPLIT, (0, 0)),
    ]:
        matches(group, device, build, options, 25, precision, dims)


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
def test_each_layer_matches_one_rank(ranks, precision):
    ranks.run(3, each_layer, precision)


def in_chunks(group, device):
    """Five tokens as 2, 2, 1 and 0. The attention's output layer must split as its input was."""
    options = {"tp_group": group, "num_gqa_groups": 4, **SPLIT}
    whole, sharded = llama(device, num_gqa_groups=4).float(), llama(device, **options).float()
    x, angles = torch.randn(5, 2, 128, device=device), rotary(device, 5)
    want = run(whole, x, x, **angles)
    for rows in (slice(2 * group.rank(), 2 * group.rank() + 2), part(torch.arange(5), 0, group)):
        got = run(sharded, x[rows], x[rows], **angles)
        assert all(error(got[name], want[name][rows]) < 1e-4 for name in ("output", "input"))


def test_chunks_serve_too(ranks):
    ranks.run(4, in_chunks)


def mixed_splits(group, device, hooked):
    """Seven queries as 3, 2 and 2, and seven keys as 3, 3 and 1."""
    build = functools.partial(te.TransformerLayer, 48, 96, 6, hidden_dropout=0.0, attention_dropout=0.0, device=device)
    whole, sharded = (seeded(build, layer_type="decoder", **each) for each in ({}, {"tp_group": group, **SPLIT}))
    if hooked:  # which keeps the residual out of the GEMM
        sharded.inter_attention.proj.register_forward_hook(lambda *_: None)
    x, encoded = torch.randn(2, 7, 2, 48, device=device)
    got = sharded(part(x, 0, group), encoder_output=encoded.chunk(3)[group.rank()])
    assert error(got, part(whole(x, encoder_output=encoded), 0, group)) < 1e-4


@pytest.mark.parametrize("hooked", [False, True])
def test_a_decoder_follows_its_queries_however_the_keys_are_split(ranks, hooked):
    ranks.run(3, mixed_splits, hooked)


def with_residual(group, device):
    x, weight = torch.randn(2, 7, 16, device=device)
    options = {"parallel": te.functional.TensorParallel(group, sequence_parallel=True), "parallel_mode": "row"}
    plain = te.functional.linear(x, weight, **options)
    assert error(te.functional.linear(x, weight, residual=plain, **options), 2 * plain) < 1e-6


def test_a_row_layer_adds_a_residual_of_its_share(ranks):
    ranks.run(3, with_residual)


def ends(group, device):
    ids, results = torch.randint(50, (7, 2), device=device), []
    for split in ({}, {"tp_group": group, "sequence_parallel": True}):
        embedding = seeded(te.VocabParallelEmbedding, num_embeddings=50, embedding_dim=48, device=device, **split)
        options = {"return_layernorm_output": True, "return_layernorm_output_gathered": True, **split}
        layer = seeded(mlp, device=device, set_parallel_mode=True, **options)
        x, normed = te.checkpoint(layer, embedding(ids), use_reentrant=False)
        logits = embedding.output_layer(tied=True)(x)
        loss = te.parallel_cross_entropy(logits, ids, dist_process_group=split.get("tp_group")).sum()
        (loss + normed.sum(0).square().sum() / (group.size() if split else 1)).backward()
        results.append((loss, normed, embedding.weight.grad))
    (want_loss, want_normed, want), (loss, normed, shard) = results
    assert error(loss, want_loss) < 1e-5 and error(normed, want_normed) < 1e-5
    assert error(userbuffers.all_gather(shard, group)[:50], want[:50]) < 1e-4


def test_a_model_from_its_embedding_to_its_loss(ranks):
    ranks.run(3, ends)


def styled(group, device):
    mesh, x = DeviceMesh.from_group(group, device), torch.randn(2, 10, 16, device=device)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).to(device)
    want = model(x)
    column, row = (
        te.ColwiseParallel(input_layouts=Shard(1)),
        te.RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    )
    parallelize_module(model, mesh, {"0": column, "2": row})
    assert error(model(distribute_tensor(x, mesh, [Shard(1)])).full_tensor(), want) < 1e-5
    with pytest.raises(ValueError, match=r"the last of 4 ranks has none.*Pad the sequence to 12"):
        model(distribute_tensor(x[:, :9], mesh, [Shard(1)]))


def test_the_styles_split_as_dtensor_does(ranks):
    ranks.run(4, styled)


def compiled(group, device):
    layer = torch.compile(mlp(device=device, tp_group=group, **SPLIT), backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match=r"Ranks have from 2 to 3 rows .* under torch.compile"):
        layer(torch.randn(3 - group.rank(), 48, device=device))
    assert layer(torch.randn(3, 48, device=device)).shape == (3, 48)


def test_a_compiled_column_layer_refuses_on_every_rank(ranks):
    ranks.run(2, compiled)
