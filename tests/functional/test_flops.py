"""FlopCounterMode counts our layers as it counts PyTorch's."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling

RECIPES = {"plain": None, "current": Float8CurrentScaling(), "delayed": DelayedScaling(), "block": Float8BlockScaling()}


def counts(function, *inputs, recipe=None):
    """Of the forward, and of the backward."""
    with FlopCounterMode(display=False) as counter:
        with te.autocast(recipe is not None, recipe=recipe):
            y = function(*inputs)
        forward = counter.get_total_flops()
        if y.requires_grad:
            y.sum().backward()
    return forward, counter.get_total_flops() - forward


def mlp(device):
    return nn.Sequential(nn.LayerNorm(21), nn.Linear(21, 35), nn.GELU(), nn.Linear(35, 21)).to(device)


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("frozen", [0, 2, 4, 6], ids=["nothing", "norm", "first", "all"])
def test_linears_count_without_their_padding(device, recipe, frozen):
    plain, fused, x = mlp(device), te.LayerNormMLP(21, 35, device=device), torch.randn(3, 5, 21, device=device)
    for model in (plain, fused):
        for parameter in list(model.parameters())[:frozen]:
            parameter.requires_grad_(False)
    want = counts(plain, x)
    assert want[0] and counts(fused, x, recipe=recipe) == counts(te.convert(plain), x, recipe=recipe) == want


def test_a_recompute_and_the_modules_names_count_alike(device):
    plain, x = mlp(device), torch.randn(9, 21, device=device, requires_grad=True)
    tables = []
    for model in (te.convert(copy.deepcopy(plain)), plain):
        with FlopCounterMode(display=False) as counter:
            checkpoint(model, x, use_reentrant=True).sum().backward()
        tables.append({name: sum(each.values()) for name, each in counter.get_flop_counts().items()})
    assert tables[0] == tables[1]


@pytest.mark.parametrize("recipe", [None, RECIPES["current"]], ids=["plain", "current"])
def test_a_gradient_that_goes_to_main_grad_counts_once(device, recipe):
    layer, x = te.Linear(21, 35, fuse_wgrad_accumulation=True, device=device), torch.randn(9, 21, device=device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    assert counts(layer, x, recipe=recipe) == counts(nn.Linear(21, 35, device=device), x)


def test_a_model_on_the_meta_device_counts():
    x = torch.randn(9, 21, device="meta")
    assert counts(te.convert(mlp("meta")), x) == counts(mlp("meta"), x)


def plain_attention(q, k, v):
    """On a CPU, torch counts only its unfused attention."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION if q.is_cuda else SDPBackend.MATH):
        k, v = (each.repeat_interleave(2, 2) for each in (k, v))
        return functional.scaled_dot_product_attention(*(x.permute(1, 2, 0, 3) for x in (q, k, v)), is_causal=True)


def heads(tokens, device):
    return [torch.randn(tokens, 2, n, 64, device=device, dtype=torch.bfloat16, requires_grad=True) for n in (4, 2, 2)]


@pytest.mark.parametrize(
    ("recipe", "options"), [(None, {}), (Float8CurrentScaling(fp8_dpa=True), {}), (None, {"softcap": 9.0})]
)
def test_attention_counts_as_pytorchs(device, recipe, options):
    layer, inputs = te.DotProductAttention(4, 64, num_gqa_groups=2, **options), heads(11, device)
    assert counts(layer, *inputs, recipe=recipe) == counts(plain_attention, *inputs) > (0, 0)


def test_packed_documents_count_by_their_lengths(device):
    layer = te.DotProductAttention(4, 64, num_gqa_groups=2, qkv_format="thd", attn_mask_type="padding_causal")
    offsets = torch.tensor([0, 3, 6, 13, 20], dtype=torch.int32, device=device)
    packed = [each.flatten(0, 1) for each in heads(10, device)]
    got = counts(lambda: layer(*packed, cu_seqlens_q=offsets, cu_seqlens_kv=offsets, max_seqlen_q=7, max_seqlen_kv=7))
    assert got == tuple(map(sum, zip(*(counts(plain_attention, *heads(n, device)) for n in (3, 7)))))


def parallel_counts(group, device, split):
    sequence, recipe = split != "features", Float8CurrentScaling()
    options = (
        {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": sequence} if split != "context" else {}
    )
    whole, part = (te.TransformerLayer(24, 40, 2, device=device, **each) for each in ({}, options))
    if split == "context":
        part.set_context_parallel_group(group)
    x = torch.randn(8, 3, 24, device=device, requires_grad=True)
    got = counts(part, x.chunk(2)[group.rank()] if sequence else x, recipe=recipe)
    assert tuple(2 * each for each in got) == counts(whole, x, recipe=recipe)


@pytest.mark.parametrize("split", ["features", "sequence", "context"])
def test_each_rank_counts_its_share(ranks, split):
    ranks.run(2, parallel_counts, split)
