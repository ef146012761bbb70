"""RoPE inside FP8 attention's quantizers."""

import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8.kernels import rope
from distfp8.kernels.attention.quantized import (
    KEY,
    QUERY,
    VALUE,
    AttentionOperand,
    Tokens,
    measure,
    measure_reference,
    quantize_heads,
    quantize_heads_reference,
    widths_of,
)
from distfp8.kernels.attention.quantized_scales import forward_scales
from distfp8.kernels.attention.task import Softmax
from distfp8.kernels.rope import Angles, RopeTable
from distfp8.recipe import Float8CurrentScaling
from tests.attention.test_qkv import call_of, layer_on, step_by_step
from tests.attention.test_rope import held
from tests.helpers import error, same_bits
from userbuffers import plan

RECIPE = Float8CurrentScaling(fp8_dpa=True)
CHANNELS = [16, 40, 64, 80, 128, 160, 256]


def random_angles(rng, device, batch, tokens, channels):
    width = 16 * rng.choice([channels // 16, rng.randint(1, channels // 16)])
    table = torch.randn(tokens + 50, 1, 1, width, device=device) * rng.choice([1, 1e6])
    positions = torch.randint(len(table), (tokens, rng.choice([1, batch])), device=device).t()
    return Angles(table, rng.choice([None, positions]))


def test_the_table_holds_cosines_and_sines(device):
    rng = random.Random(0)
    for number in range(20):
        t = torch.empty(rng.choice([1, 3]), rng.choice([0, 1, 17, 150]), 1, 128, device=device, dtype=torch.half)
        angles = random_angles(rng, device, *t.shape[:2], 128)
        got, chosen = RopeTable.of(angles, t, False).table, angles.for_tokens(t, 1).double()
        miss = (got - torch.cat([chosen.cos(), chosen.sin()], -2)).abs()
        assert (miss < 2.5e-4).all(), f"case {number}, {list(got.shape)}: off by {miss.max()}"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotating_quantizers_match_their_references(dtype, interleaved, device="cuda"):
    rng = random.Random(f"{dtype} {interleaved}")
    for number in range(15):
        batch, tokens, channels = rng.choice([1, 3]), rng.choice([1, 17, 64, 150]), rng.choice(CHANNELS)
        if number % 5 == 4:
            batch, tokens = 3, 3001  # so many that blocks use their slots again
        groups, share, shift = rng.choice([1, 2, 5]), rng.choice([1, 3, 4]), rng.choice([0, 0, 1])
        stored = torch.randn(tokens, batch, groups * (share + 2), channels + shift, device=device).add(1).to(dtype)
        heads = stored[..., shift:].transpose(0, 1).split([groups * share, groups, groups], 2)
        tables = [RopeTable.of(random_angles(rng, device, batch, tokens, channels), t, interleaved) for t in heads[:2]]
        real = rng.choice(
            [None, (torch.rand(tokens, device=device) < 0.7).index_fill(0, torch.tensor(0).to(device), 1)]
        )
        width, roles = widths_of(channels, channels)[0], zip((QUERY, KEY, VALUE), heads, [*tables, None])
        sides = [AttentionOperand(role, x, width, Tokens(None, real), own) for role, x, own in roles]
        case = f"case {number}: {[list(x.shape) for x in heads]}, tables {[list(t.table.shape) for t in tables]}"
        ranges, exact = measure(sides), torch.cat([measure_reference(side, max(width, 128)) for side in sides], 1)
        assert torch.allclose(ranges, exact, 1e-5, 1e-5), f"{case}: ranges are off by {(ranges - exact).abs().max()}"
        table = forward_scales(exact, groups, Softmax(0.1)).contiguous()
        for side, got in zip(sides, quantize_heads(sides, table)):
            miss = (got.int() - quantize_heads_reference(side, table)).abs().float()
            if side.role != VALUE:  # a byte that holds a bit of a mark moves by twos
                miss[..., 0] /= 2
                miss[..., 1:8] /= 1 + got[..., :1] % 2
            if tokens > 1 and (real is None or real.sum() > 1):  # a lone key's step is below FP32's rounding
                assert miss.max() <= 1 and miss.sum() <= 2 + miss.numel() / 1000, f"{case}: {side.role}, {miss.sum()}"


@pytest.fixture
def splits(monkeypatch):
    """The calls of the kernel that writes rotated Q and K, as plans are built."""
    plan.forget_all()
    calls, empty_parts = [], rope.empty_parts
    monkeypatch.setattr(rope, "empty_parts", lambda *args: calls.append(args) or empty_parts(*args))
    return calls


def in_fp8(call, x, grad):
    with te.autocast(recipe=RECIPE):
        out = call(x.bfloat16())
    return out, torch.autograd.grad(out, x, grad.bfloat16())[0]


def wide_projections(layer):
    """Leaves attention's as the only FP8 error."""
    for linear in (layer.qkv, layer.proj):
        linear.forward = lambda x, _=None, linear=linear: wide(linear, x)
    return layer


def wide(linear, x):
    with te.autocast(enabled=False):
        return te.Linear.forward(linear, x)


@pytest.mark.parametrize(
    ("qkv_format", "tables", "interleaved", "extra"),
    [
        ("sbhd", 1, False, None),
        ("bshd", 2, True, None),
        ("thd", 2, False, None),
        ("sbhd", 1, False, "layout"),
        ("bshd", 1, False, "layout"),
        ("sbhd", 1, True, "bf16_backward"),
    ],
)
def test_rotating_in_the_quantizers_costs_no_accuracy(device, splits, qkv_format, tables, interleaved, extra):
    options = {"rotary_pos_interleaved": interleaved, "init_method": lambda w: torch.nn.init.normal_(w, std=0.2)}
    layer = wide_projections(layer_on(device, qkv_format=qkv_format, **options)).bfloat16()
    x, rotary, attention = call_of(device, qkv_format, tables, 150)
    attention |= {None: {}, "layout": {"layout": te.SequenceLayout([100, 50])}}.get(extra, {extra: True})
    grad = torch.randn_like(x)
    got = in_fp8(lambda x: layer(x, rotary_pos_emb=rotary, **attention), x, grad)
    assert not splits
    apart = in_fp8(lambda x: step_by_step(layer, x, rotary, **attention), x, grad)
    out = layer.float()(x, rotary_pos_emb=rotary, **attention)
    for name, ours, theirs, exact in zip(("out", "dx"), got, apart, (out, *torch.autograd.grad(out, x, grad))):
        assert error(ours, exact) < 1.15 * error(theirs, exact), (name, error(ours, exact), error(theirs, exact))


@pytest.mark.parametrize(
    "reason", ["hook", "backward hook", "wrapper", "forward", "by_group", "padding", "learned", "width"]
)
def test_otherwise_attention_is_given_rotated_heads(device, splits, reason):
    layer = layer_on(device, fuse_qkv_params=reason == "by_group", params_dtype=torch.bfloat16)
    (x, rotary, attention), core = call_of(device, "sbhd", 1), layer.core_attention
    if reason == "hook":
        core.register_forward_pre_hook(lambda *_: None)
    elif reason == "backward hook":
        core.register_full_backward_hook(lambda *_: None)
    elif reason == "wrapper":
        del layer.core_attention
        layer.core_attention = lambda q, k, v, mask=None: core(q, k, v, mask)
    elif reason == "forward":
        core.forward = lambda q, k, v, mask=None: te.DotProductAttention.forward(core, q, k, v, mask)
    elif reason == "padding":
        attention = {"attn_mask_type": "padding", "cu_seqlens_q": torch.tensor([0, 20, 30], device=device)}
    rotary = rotary[..., : 20 if reason == "width" else None].requires_grad_(reason == "learned")
    with te.autocast(recipe=RECIPE):
        got = layer(x.bfloat16(), rotary_pos_emb=rotary, **attention)
        assert bool(splits) == (reason != "learned")
        want = step_by_step(layer, x.bfloat16(), rotary, **attention)
    assert same_bits(got, want), error(got, want)


@pytest.mark.slow
def test_it_works_under_compile_and_recompute():
    torch.compiler.reset()
    layer = layer_on("cpu", qkv_format="thd", params_dtype=torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (19, 24):
        x, rotary, attention = call_of("cpu", "thd", 1, tokens)
        attention = {name: bounds.clone() for name, bounds in attention.items()} | {"rotary_pos_emb": rotary}
        grad = torch.randn_like(x)
        want = in_fp8(lambda x, given=attention: layer(x, **given), x, grad)
        for call in (compiled, lambda x, **given: checkpoint(layer, x, use_reentrant=False, **given)):
            assert all(map(same_bits, in_fp8(lambda x, call=call, given=attention: call(x, **given), x, grad), want))


def split_sequence_errors(group, device):
    layer = layer_on(device, init_method=lambda w: torch.nn.init.normal_(w, std=0.2), params_dtype=torch.bfloat16)
    x, rotary, _ = call_of(device, "sbhd", 1, 64)
    layer, grad, rows = wide_projections(layer), torch.randn_like(x), held(64, group.rank(), group.size())
    whole = in_fp8(lambda x: layer(x, rotary_pos_emb=rotary), x, grad)
    layer.set_context_parallel_group(group)
    part = in_fp8(lambda x: layer(x, rotary_pos_emb=rotary), x[rows], grad[rows])
    return [error(ours, theirs[rows]) for ours, theirs in zip(part, whole)]


def test_context_parallel_ranks_rotate_by_their_own_positions(ranks):
    found = ranks.run(2, split_sequence_errors)
    assert max(map(max, found)) < 0.15, found  # tiles round FP8 weights differently; wrong positions give about 1
