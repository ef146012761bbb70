"""In FP8 attention, a token or a document of another size costs nothing to the rows that do not see it."""

import random

import pytest
import torch

from distfp8.kernels.attention.quantized import KEY, QUERY, Tokens, dequantize_heads, quantize_inputs
from distfp8.kernels.attention.task import Softmax
from tests.attention.test_fp8_attention import assert_near, emulated, in_fp8, random_call
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import dense, inputs, window_mask

OPERANDS = ["q", "k", "v", "grad"]


def drawn(device, batch, tokens, channels, offset=0):
    torch.manual_seed(0)
    q, k, v, grad = inputs(device, torch.float32, batch, tokens, tokens, channels=channels)
    return [q, k + offset * k[:1, :1], v + offset * v[:1, :1], grad]


def assert_no_worse(changed, before, want, rows, limit=1.15):
    assert all(t.isfinite().all() for t in changed)
    ratios = [error(a[rows], exact[rows]) / error(b[rows], exact[rows]) for a, b, exact in zip(changed, before, want)]
    assert max(ratios) < limit, ratios


@pytest.mark.parametrize("operand", OPERANDS)
@pytest.mark.parametrize("size", [10, 100, 1000])
@pytest.mark.parametrize(("place", "channels", "offset"), [(0, 128, 0), (383, 64, 0), (5, 64, 10), (380, 128, 10)])
def test_an_outlier_token_spares_the_rows_that_do_not_see_it(device, operand, size, place, channels, offset):
    tensors, window = drawn(device, 1, 384, channels, offset), (99, 0)
    want, before = dense(*tensors, window_mask(384, 384, *window)), in_fp8(*tensors, window_size=window)
    changed = tensors[OPERANDS.index(operand)]
    changed[:, place] += (size - 1) * (changed[:, place] - changed.mean(1))
    rows = slice(None), slice(place + 100, None) if place < 100 else slice(place - 99)
    assert_no_worse(in_fp8(*tensors, window_size=window), before, want, rows)


@pytest.mark.parametrize("operands", [*OPERANDS, "q k v grad"])
@pytest.mark.parametrize(("size", "offset"), [(1e6, 0), (4, 3), (0.01, 3), (-1, 10)])
@pytest.mark.parametrize("lengths", [None, (200, 200), (10, 700), (700, 60)], ids=str)
def test_another_document_or_entry_costs_nothing(device, operands, size, offset, lengths):
    """Without `lengths`, there is a batch of two."""
    own, other = lengths or (200, 0)
    tensors, arguments = drawn(device, 1 if lengths else 2, own + other, 64, offset), {}
    if lengths:
        arguments = {"qkv_format": "thd", "cu_seqlens_q": torch.tensor([0, own, own + other])}
    rows = slice(1), slice(own)
    want, alone = dense(*(t[rows] for t in tensors), window_mask(own, own, -1, 0)), in_fp8(*(t[rows] for t in tensors))
    for name in operands.split():
        tensors[OPERANDS.index(name)][(0, slice(own, None)) if lengths else 1] *= size
    assert_no_worse(in_fp8(*tensors, **arguments), alone, want, rows, 1.01)


def test_a_row_whose_only_logit_is_far_below_all_others_gets_its_value(device):
    q, k, v, grad = drawn(device, 1, 384, 128)
    k[0, 0] = -1000 * q[0, 0, ::2]
    assert error(in_fp8(q, k, v, grad)[0][0, 0], v[0, 0].repeat_interleave(2, 0)) < 0.04


def test_keys_of_zero_get_their_gradient(device):
    q, k, v, grad = drawn(device, 1, 200, 64)
    assert error(in_fp8(q, 0 * k, v, grad)[2], dense(q, 0 * k, v, grad, window_mask(200, 200, -1, 0))[2]) < 0.09


def quantized(q, k, v):
    return quantize_inputs(q, k, v, (Tokens(), Tokens()), lambda _: None, Softmax(0.1))


def test_ordinary_tokens_share_their_step(device):
    q, k, *_ = quantized(*drawn(device, 2, 2000, 128, offset=3)[:3])
    assert not (q[..., 0] % 2).any() and not (k[..., 0] % 2).any()


def test_tokens_of_every_size_keep_their_precision(device):
    q, k, v = (t * torch.empty_like(t[..., :1]).uniform_(-14, 14).exp2() for t in drawn(device, 2, 300, 100)[:3])
    *held, table = quantized(q, k, v)
    for role, exact in ((QUERY, q), (KEY, k)):
        miss = dequantize_heads(role, held[role], table, Tokens(), torch.float32, 100) - exact
        assert (miss.norm(dim=3) / exact.norm(dim=3)).max() < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_the_kernels_match_the_reference_where_tokens_have_their_own_steps(monkeypatch, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    for number in range(6):
        tensors, arguments = random_call(rng, "cuda", 600)
        for tensor in tensors[:2]:
            sizes = torch.empty_like(tensor[..., :1]).uniform_(-6, 3).exp2()
            tensor *= torch.where(torch.rand_like(sizes) < rng.choice([0, 0.005, 0.05, 1]), sizes, 1)
        got = in_fp8(*tensors, **arguments)
        assert all(map(same_bits, got, in_fp8(*tensors, **arguments)))
        want = emulated(monkeypatch, *tensors, **arguments)
        assert_near(got, want, [0.035] * 4, (number, [t.shape for t in tensors], arguments))
