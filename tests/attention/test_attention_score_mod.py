"""Biases, ALiBi, soft caps, sinks and the largest logit, against the dense formula."""

import logging
import random

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distfp8 as te
from distfp8 import settings
from distfp8.kernels.gemm import has_kernel
from distfp8.recipe import Float8CurrentScaling
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import (
    TOLERANCE,
    assert_matches,
    dense,
    inputs,
    opcheck_attention,
    through,
    window_mask,
)
from tests.transformer import plain_transformer as plain

KINDS = ["no_bias", "pre_scale_bias", "post_scale_bias", "alibi"]
SOFTMAXES = ["vanilla", "off-by-one", "learnable"]
HEADS = 6  # no power of two, for ALiBi's sake


def drawn_terms(rng, kind, extent, device):
    """A bias that broadcasts to `extent`, and slopes."""
    if kind == "alibi":
        shape = rng.choice([None, extent[1:2], extent[:2]])
        return None, shape and torch.rand(shape, device=device) / 4
    shape = [rng.choice([1, size, size]) for size in extent[:3]] + [extent[3]]
    return None if kind == "no_bias" else torch.randn(shape, device=device, requires_grad=True), None


def drawn_layer(rng, device, **options):
    options = {"softmax_type": rng.choice(SOFTMAXES), "softcap": rng.choice([0.0, 1.5])} | options
    layer = te.DotProductAttention(HEADS, 16, num_gqa_groups=2, device=device, **options)
    for offset in layer.parameters():
        offset.data.normal_()
    return layer


def expected(layer, tensors, seen, kind, bias, slopes):
    """The output, the gradients of q, k, v and any bias and offset, and the largest logits."""
    q, k, v, bias, sinks = given = [
        None if t is None else t.detach().cpu().double().requires_grad_()
        for t in (*tensors[:3], bias, layer.softmax_offset)
    ]
    sinks = q.new_zeros(HEADS) if layer.softmax_type == "off-by-one" else sinks
    slopes = None if slopes is None else slopes.cpu().double()
    out, peaks = plain.attention(q, k, v, *seen, kind, bias, slopes, layer.softcap, sinks)
    leaves = [leaf for leaf in given if leaf is not None]
    return [out, *torch.autograd.grad(out, leaves, tensors[3].flatten(2).cpu().double())], peaks


def computed(layer, stored, kind, bias, slopes, **call):
    """As `expected`, for tensors in the layer's format."""
    leaves = [tensor.detach().requires_grad_() for tensor in stored[:3]]
    result = layer(*leaves, core_attention_bias_type=kind, core_attention_bias=bias, alibi_slopes=slopes, **call)
    out, peaks = result if layer.return_max_logit else (result, None)
    leaves += [leaf for leaf in (bias, layer.softmax_offset) if leaf is not None]
    return [out, *torch.autograd.grad(out, leaves, stored[3].flatten(-2))], peaks


def assert_all_close(got, want, dtype, case):
    assert len(got) == len(want)
    for number, (ours, exact) in enumerate(zip(got, want)):
        assert error(ours, exact) < TOLERANCE[dtype], (number, case)


def offsets_of(real):
    return torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0)).int()


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("kind", KINDS)
def test_random_calls_match_the_formula(device, kind, qkv_format):
    rng = random.Random(kind + qkv_format)
    for number in range(12):
        queries, keys = (70, 530) if number == 0 else (rng.randint(6, 40), rng.randint(6, 40))  # the first has 4 tiles
        padded, dtype = qkv_format == "thd" or number % 2, torch.bfloat16 if number % 3 == 2 else torch.float32
        names = ["padding", "padding_causal", "padding_causal_bottom_right"]
        name = rng.choice(names if padded else ["no_mask", "causal", "causal_bottom_right"])
        window, diagonal = rng.choice([None, None, (9, 3)]), rng.choice([None, False])
        mask = {"attn_mask_type": name, "window_size": window, "bottom_right_diagonal": diagonal}
        options = {"qkv_format": qkv_format, "attention_type": "cross", "return_max_logit": rng.random() < 0.5}
        layer, tensors = drawn_layer(rng, device, **mask, **options), inputs(device, dtype, 3, queries, keys, HEADS)
        real = [torch.rand(3, tokens) < (0.8 if padded else 2) for tokens in (queries, keys)]
        real = [side.sort(descending=True).values for side in real] if qkv_format == "thd" else real
        terms = kind, *drawn_terms(rng, kind, (3, HEADS, queries, keys), device)
        want, peaks = expected(layer, tensors, plain.geometry(*real, name, window, diagonal), *terms)

        def store(tensors, sides, real=real):
            if qkv_format == "thd":
                return [tensor[real[side]] for tensor, side in zip(tensors, sides)]
            return [tensor.transpose(0, 1) if qkv_format == "sbhd" else tensor for tensor in tensors]

        call = {"attention_mask": [~side[:, None, None] for side in real]}
        if qkv_format == "thd":
            call = {"cu_seqlens_q": offsets_of(real[0]), "cu_seqlens_kv": offsets_of(real[1])}
            call |= {"max_seqlen_q": queries, "max_seqlen_kv": keys}
        got, largest = computed(layer, store(tensors, (0, 1, 1, 0)), *terms, **call)
        assert_all_close(got, store(want[:4], (0, 0, 1, 1)) + want[4:], dtype, (number, mask, layer.softmax_type))
        assert largest is None or (largest.dtype == dtype and error(largest, peaks) < TOLERANCE[dtype])


def test_a_bias_of_minus_infinity_hides_as_an_arbitrary_mask_does(device):
    tensors, hidden = inputs(device, torch.float32, 2, 9, 11), torch.rand(2, 1, 9, 11, device=device) < 0.4
    hidden[0, 0, 3] = True
    layer = te.DotProductAttention(4, 16, num_gqa_groups=2, attn_mask_type="no_mask")
    bias = torch.zeros(hidden.shape, device=device).masked_fill(hidden, -torch.inf)
    got = through(layer, *tensors, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    assert_all_close(
        got, through(layer, *tensors, attn_mask_type="arbitrary", attention_mask=hidden), torch.float32, ""
    )


@pytest.mark.parametrize("softcap", [0.0, 30.0, 50.0])
@pytest.mark.parametrize("hiding", [-1e9, -1e10, -1e30, torch.finfo(torch.bfloat16).min])
def test_a_huge_bias_hides_whole_tiles(device, softcap, hiding):
    tensors, hidden = inputs(device, torch.bfloat16, 1, 40, 300), torch.arange(300, device=device) >= 100
    layer = te.DotProductAttention(4, 16, num_gqa_groups=2, attn_mask_type="no_mask", softcap=softcap)
    bias = tensors[0].new_zeros(1, 1, 40, 300).masked_fill(hidden, hiding)
    got = through(layer, *tensors, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    want = through(layer, *tensors, attn_mask_type="arbitrary", attention_mask=hidden.expand_as(bias))
    assert_all_close(got, want, torch.bfloat16, "")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("hiding", [-1e6, -1e9, -1e30, torch.finfo(torch.bfloat16).min])
def test_a_huge_bias_hides_whole_rows(device, dtype, hiding):
    tensors, hidden = inputs(device, dtype, 1, 150, 150), torch.arange(150) < 70  # left padding, under a causal mask
    layer = te.DotProductAttention(4, 16, num_gqa_groups=2)
    bias = tensors[0].new_zeros(1, 1, 1, 150).masked_fill(hidden.to(device), hiding)
    got = through(layer, *tensors, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    assert_matches(got, dense(*tensors, window_mask(150, 150, right=0) & ~hidden), dtype)


@pytest.mark.parametrize("name", ["arbitrary", "padding"])
def test_a_bias_adds_to_self_attentions_one_mask(device, name):
    layer = drawn_layer(random.Random(0), device, qkv_format="bshd", attn_mask_type=name, softmax_type="off-by-one")
    tensors, hidden = inputs(device, torch.float32, 2, 9, 9, HEADS), torch.rand(2, 1, 1, 9) < 0.3
    terms = "post_scale_bias", torch.randn(2, HEADS, 9, 9, device=device, requires_grad=True), None
    want, _ = expected(layer, tensors, (~(hidden | hidden.mT if name == "padding" else hidden), None), *terms)
    assert_all_close(computed(layer, tensors, *terms, attention_mask=hidden)[0], want, torch.float32, name)


def test_gradients_repeat_the_forwards_dropout():
    layer = te.DotProductAttention(2, 4, attention_dropout=0.3, softmax_type="learnable", softcap=2.0, device="cpu")
    shapes = [(5, 1, 2, 4)] * 3 + [(1, 2, 5, 5), (2,)]

    def function(q, k, v, bias, offset):
        torch.manual_seed(3)
        biased = {"core_attention_bias_type": "pre_scale_bias", "core_attention_bias": bias}
        return torch.func.functional_call(layer, {"softmax_offset": offset}, (q, k, v), biased)

    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("tokens", [0, 1])
def test_hardly_any_tokens(device, tokens):
    layer = drawn_layer(random.Random(0), device, softmax_type="learnable", return_max_logit=True, qkv_format="bshd")
    bias = torch.zeros(HEADS, tokens, tokens, device=device, requires_grad=True)
    got, peaks = computed(layer, inputs(device, torch.float32, 2, tokens, tokens, HEADS), KINDS[2], bias, None)
    assert all(each.isfinite().all() for each in got) and peaks.isfinite().all() == bool(tokens)


@pytest.mark.parametrize("dim", [-3, -2])
def test_stacked_inputs_give_what_separate_ones_do(device, dim):
    layer, (q, k, v, _) = te.DotProductAttention(4, 16), inputs(device, torch.float32, 9, 2, 2, 4, 4)
    want = layer(q, k, v)
    assert error(layer(qkv_layer=torch.stack([q, k, v], dim), qkv_interleave_dim=dim), want) < 1e-6
    assert error(layer(q, kv_layer=torch.stack([k, v], dim), qkv_interleave_dim=dim), want) < 1e-6


@pytest.mark.parametrize(
    ("init", "call", "reason"),
    [
        ({"softcap": 3.0}, {}, "softcap"),
        ({}, {"core_attention_bias_type": "alibi"}, "ALiBi"),
    ],
)
def test_fp8_attention_steps_aside_and_says_so_once(device, caplog, init, call, reason):
    settings.notice.cache_clear()
    layer = te.MultiheadAttention(64, 4, attention_dropout=0, params_dtype=torch.bfloat16, device=device, **init)
    x, table = torch.randn(16, 2, 64).to(device, torch.bfloat16), te.RotaryPositionEmbedding(16)(16)
    results = []
    with caplog.at_level(logging.WARNING, "distfp8"):
        for fp8_dpa in (True, True, False):
            with te.autocast(recipe=Float8CurrentScaling(fp8_dpa=fp8_dpa)):
                results.append(layer(x, rotary_pos_emb=table, **call))
    assert caplog.text.count(f"does not cover {reason}") == 1 and same_bits(results[0], results[2])


def test_the_backend_is_chosen_with_the_bias_in_mind(monkeypatch, device):
    layer, tensors = te.DotProductAttention(4, 16, num_gqa_groups=2), inputs(device, torch.bfloat16, 9, 2, 2)
    choice = layer.backend(*tensors[:3], core_attention_bias_type="alibi")
    assert choice.name == ("16-bit kernel" if has_kernel(tensors[0]) else "PyTorch")
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    choice = layer.backend(*tensors[:3], core_attention_bias_type="alibi")
    assert choice.name == "PyTorch" and (device == "cpu" or "ALiBi" in choice.reasons)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["post_scale_bias", "alibi"])
def test_it_works_under_compile_and_recompute(device, kind):
    torch.compiler.reset()
    rng, options = random.Random(1), {"softmax_type": "learnable", "softcap": 2.0, "return_max_logit": True}
    layer = drawn_layer(rng, device, qkv_format="bshd", attn_mask_type="padding_causal", **options)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (12, 19):
        tensors, padding = inputs(device, torch.float32, 2, tokens, tokens, HEADS), torch.rand(2, 1, 1, tokens) < 0.2
        terms = kind, *drawn_terms(rng, kind, (2, HEADS, tokens, tokens), device)
        want, got = (computed(each, tensors, *terms, attention_mask=padding) for each in (layer, compiled))
        assert_all_close([*got[0], got[1]], [*want[0], want[1]], torch.float32, tokens)
    for reentrant in (False, True):

        def function(q, bias):
            biased = {"core_attention_bias_type": kind, "core_attention_bias": bias, "alibi_slopes": terms[2]}
            return layer(q, *tensors[1:3], padding, **biased)[0]

        q, layer.softmax_offset.grad = tensors[0].clone().requires_grad_(), None
        checkpoint(function, q, terms[1], use_reentrant=reentrant).backward(tensors[3].flatten(2))
        assert_all_close([q.grad, layer.softmax_offset.grad], [want[0][1], want[0][-1]], torch.float32, reentrant)


def test_opcheck(device):
    q, k, v, grad = inputs(device, torch.float32, 2, 5, 7)
    layer = te.DotProductAttention(4, 16, num_gqa_groups=2, qkv_format="bshd", softcap=2.0, return_max_logit=True)
    bias, sinks = torch.randn(1, 4, 5, 7, device=device), torch.randn(4, device=device)
    call, _ = layer._describe(q, k, v, None, LATE | {"core_attention_bias": bias}, sinks)
    opcheck_attention(grad, call, learns_bias=True, learns_sinks=True)


ALIBI, LATE = {"core_attention_bias_type": "alibi"}, {"core_attention_bias_type": "post_scale_bias"}


@pytest.mark.parametrize(
    ("init", "call", "message"),
    [
        ({"softmax_type": "sink"}, {}, "softmax_type='sink'"),
        ({"softcap": -1.0}, {}, "softcap=-1.0"),
        ({}, {"softcap": torch.inf}, "softcap=inf"),
        ({"softmax_type": "learnable", "device": "meta"}, {}, "reset_parameters"),
        ({}, {"core_attention_bias_type": "t5"}, "core_attention_bias_type='t5'"),
        ({}, LATE, "left out"),
        ({}, {"core_attention_bias": torch.ones(9, 9)}, "'no_bias' does not fit"),
        ({}, LATE | {"core_attention_bias": torch.ones(9, 8)}, r"broadcasts to \[2, 4, 9, 9\]"),
        ({}, LATE | {"core_attention_bias": torch.ones(9, 9).bool()}, "torch.bool"),
        ({}, {"alibi_slopes": torch.ones(4)}, "needs core_attention_bias_type='alibi'"),
        ({}, ALIBI | {"alibi_slopes": torch.ones(3)}, r"Pass \[4\] or \[2, 4\]"),
        ({}, ALIBI | {"alibi_slopes": torch.ones(4, requires_grad=True)}, "gets no gradient"),
        ({}, {"value_layer": None}, "Pass query_layer, key_layer and value_layer"),
        ({}, {"qkv_layer": torch.ones(9, 2, 3, 4, 16)}, "or qkv_layer"),
        ({}, {"key_layer": None, "value_layer": None, "kv_layer": torch.ones(9, 2, 4, 2, 16)}, "needs 2 at"),
    ],
)
def test_a_bad_argument_names_itself(init, call, message):
    tensors = dict.fromkeys(("query_layer", "key_layer", "value_layer"), torch.ones(9, 2, 4, 16))
    with pytest.raises(ValueError, match=message):
        te.DotProductAttention(4, 16, **init)(**tensors | call)


def test_a_bias_for_packed_sequences_needs_their_longest():
    layer, tensors = te.DotProductAttention(4, 16, qkv_format="thd"), torch.ones(3, 9, 4, 16)
    call = LATE | {"core_attention_bias": torch.ones(4, 4), "cu_seqlens_q": torch.tensor([0, 4, 9])}
    with pytest.raises(ValueError, match="needs max_seqlen_q"):
        layer(*tensors, **call)
    with pytest.raises(ValueError, match="max_seqlen_q=4 is less than the longest"):
        layer(*tensors, **call, max_seqlen_q=4)
