"""Sharded layers against whole ones: outputs and every gradient."""

import functools
import itertools
import random
import time

import pytest
import torch

import distfp8 as te
from tests.helpers import GROUPS, error
from tests.tensor_parallel.compare import RECIPES, errors, part, run, seeded

FLAGS = ("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad", "ub_bulk_dgrad", "ub_bulk_wgrad")
PRECISIONS = [(torch.float32, None), *((torch.bfloat16, recipe) for recipe in (None, "current", "delayed", "block"))]


def check(group, device, build, parallel, x, dy, dims, precision, sections=None, **call):
    """In FP8 two right answers differ, so there each side is measured against FP32."""
    (dtype, recipe), build = precision, functools.partial(build, device=device)
    x, dy = x.to(device, dtype), dy.to(device, dtype)
    whole, sharded = seeded(build, params_dtype=dtype), seeded(build, params_dtype=dtype, tp_group=group, **parallel)
    got = run(sharded, part(x, dims[0], group), part(dy, dims[1], group), recipe, **call)
    want = run(whole, x, dy, recipe, **call)
    if recipe is None:
        found = errors(sharded, got, want, group, *dims, sections)
        assert max(found.values()) < (1e-4 if dtype == torch.float32 else 0.015), (found, parallel)
        return
    exact = run(whole.float(), x.float(), dy.float(), **call)
    ours = errors(sharded, got, exact, group, *dims, sections)
    # A vector holds too few values to measure a ratio of 1.15 by itself, so the vectors are pooled.
    vectors = [name for name in ours if exact[name].dim() == 1]
    for names in [vectors, *([name] for name in ours if name not in vectors)]:
        sizes = torch.tensor([exact[name].numel() for name in names])
        sides = torch.tensor([[ours[name], error(want[name], exact[name])] for name in names])
        mine, theirs = (sizes / sizes.sum() @ sides.square()).sqrt()
        assert mine <= max(1.15 * theirs, 0.015), (names, mine, theirs, parallel, recipe)


def linears(group, device, precision):
    size = group.size()
    for mode, sequence, overlap in itertools.product(["column", "row"], [False, True], [False, True]):
        tokens, features, outputs = 13 * size, 21 * size, 19 * size
        parallel = {"parallel_mode": mode, "sequence_parallel": sequence} | dict.fromkeys(FLAGS, overlap)
        split = 0 if sequence else None
        x, dy = torch.randn(tokens, 2, features), torch.randn(tokens, 2, outputs)
        x[-1] *= 5  # the ranks' amaxes differ
        build = functools.partial(te.Linear, features, outputs)
        check(group, device, build, parallel, x, dy, (split, 2) if mode == "column" else (2, split), precision)


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("members", GROUPS, ids=str)
def test_linears(ranks, members, precision):
    ranks.run(members, linears, precision)


def transformer_layers(group, device, precision):
    size, rng = group.size(), random.Random(group.size())
    for sequence, fused, interleaved in [(True, True, True), (True, True, False), (False, False, False)]:
        llama = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False} if fused else {}
        build = functools.partial(
            te.TransformerLayer,
            384,
            40 * size,
            2 * size,
            num_gqa_groups=size,
            kv_channels=16,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            fuse_qkv_params=fused,
            qkv_weight_interleaved=interleaved,
            init_method=functools.partial(torch.nn.init.normal_, std=0.04),
            **llama,
        )
        parallel = {"set_parallel_mode": True, "sequence_parallel": sequence}
        parallel |= {flag: rng.choice([None, True, False]) for flag in FLAGS}
        sections = {"self_attention.layernorm_qkv.weight": [1] if interleaved else [2, 1, 1]}
        sections["layernorm_mlp.fc1_weight"] = [1, 1] if llama else [1]
        x, dy = torch.randn(2, 11 * size, 4, 384)
        rotary = te.RotaryPositionEmbedding(16).to(device)(len(x))
        dims = (0, 0) if sequence else (None, None)
        check(group, device, build, parallel, x, dy, dims, precision, sections, rotary_pos_emb=rotary)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("members", GROUPS, ids=str)
def test_transformer_layers(ranks, transport, members, precision):
    ranks.run(members, transformer_layers, precision)


def overlap_changes_nothing(group, device):
    delays = random.Random(group.rank())
    x, dy = torch.randn(2, group.size(), 37, 64, device=device, dtype=torch.bfloat16)[:, group.rank()]
    for recipe in (None, "current", "delayed", "block"):
        results = []
        for overlap in (False, True):
            options = {"set_parallel_mode": True, "sequence_parallel": True} | dict.fromkeys(FLAGS, overlap)
            layer = seeded(
                te.LayerNormMLP, hidden_size=64, ffn_hidden_size=120, tp_group=group, device=device, **options
            )
            layer.register_forward_pre_hook(lambda *_: time.sleep(delays.random() * 0.02))
            layer.register_full_backward_pre_hook(lambda *_: time.sleep(delays.random() * 0.02))
            results.append(run(layer.bfloat16(), x, dy, recipe))
        assert max(error(results[1][name], value) for name, value in results[0].items()) < 5e-3


@pytest.mark.parametrize("size", [2, 3, 4])
def test_overlap_changes_nothing_under_any_timing(ranks, size):
    ranks.run(size, overlap_changes_nothing)


def row_error(group, device, overlap):
    x, dy = torch.randn(96, 480).to(device, torch.bfloat16), torch.randn(96, 64).to(device, torch.bfloat16)
    build = functools.partial(te.Linear, 480, 64, bias=False, device=device, params_dtype=torch.bfloat16)
    layer = seeded(build, tp_group=group, parallel_mode="row", sequence_parallel=True, ub_overlap_rs=overlap)
    got = run(layer, part(x, 1, group), part(dy, 0, group))
    return errors(layer, got, run(seeded(build).double(), x.double(), dy.double()), group, 1, 0)["output"]


@pytest.mark.parametrize("overlap", [False, True])
def test_error_does_not_grow_with_the_ranks(ranks, overlap):
    two, three, four = (ranks.run(size, row_error, overlap)[0] for size in (2, 3, 4))
    assert max(three, four) < 1.05 * two < 3e-3


def frozen_parts(group, device):
    x, dy = torch.randn(2, group.size(), 9, 32, device=device)[:, group.rank()]
    options = {"set_parallel_mode": True, "sequence_parallel": True, "tp_group": group, "device": device}
    layer = seeded(te.LayerNormMLP, hidden_size=32, ffn_hidden_size=48, **options)
    for recipe in (None, "current", "block"):
        want = run(layer.requires_grad_(), x, dy, recipe)
        for trained in ("fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias", "layer_norm_weight"):
            layer.requires_grad_(False).zero_grad()
            getattr(layer, trained).requires_grad_()
            with te.autocast(enabled=recipe is not None, recipe=RECIPES[recipe]):
                layer(x).backward(dy)
            assert [name for name, p in layer.named_parameters() if p.grad is not None] == [trained]
            assert error(getattr(layer, trained).grad, want[trained]) < 1e-6


def test_any_parameter_may_be_the_only_one_trained(ranks):
    ranks.run(3, frozen_parts)


def gathered_norm_output(group, device):
    build = functools.partial(te.LayerNormLinear, 24, 24, device=device, return_layernorm_output=True, return_bias=True)
    options = {"parallel_mode": "column", "sequence_parallel": True, "return_layernorm_output_gathered": True}
    x, weights = torch.randn(2, 4 * group.size(), 24, device=device)
    shard, whole = part(x, 0, group).clone().requires_grad_(), x.clone().requires_grad_()
    out, bias, normed = seeded(build, tp_group=group, **options)(shard)
    want_out, want_bias, want_normed = seeded(build)(whole)
    (out.sum() + (normed * weights).sum() / group.size()).backward()
    (want_out.sum() + (want_normed * weights).sum()).backward()
    assert error(normed, want_normed) < 1e-5 and error(out + bias, part(want_out + want_bias, 1, group)) < 1e-5
    assert error(shard.grad, part(whole.grad, 0, group)) < 1e-4


def test_the_norms_output_can_be_returned_gathered(ranks):
    ranks.run(3, gathered_norm_output)
