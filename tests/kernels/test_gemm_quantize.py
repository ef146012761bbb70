"""An activation in the GEMM's epilogue gives the bits of the GEMM and then the quantizer."""

import copy
import random

import pytest
import torch

import distfp8 as te
from distfp8.kernels import gemm_quantize as module
from distfp8.kernels.activation import NAMES
from distfp8.kernels.gemm import Product, has_kernel
from distfp8.kernels.gemm_quantize import Deferred, gemm_quantize, has_epilogue
from distfp8.kernels.matrix import E4M3, E5M2, QuantizedMatrix
from distfp8.kernels.quantize import quantize
from distfp8.kernels.quantizer import Quantizer, Wanted
from tests.helpers import same_bits
from tests.kernels.test_quantize import tensors_of
from tests.quantization.model import all_same, randn, step
from tests.tensor_parallel.compare import RECIPES, seeded

SWIGLU = NAMES["swiglu"]


def deferred(m, n, k, device, a_format=E4M3, bias=False, fast=False):
    a, b = ((torch.randn(rows, k, device=device) * 60).to(dtype) for rows, dtype in ((m, a_format), (n, E4M3)))
    a_scale, b_scale = (torch.rand((), device=device).add(1) / (60 * k**0.25) for _ in range(2))
    bias = (torch.randn(n, device=device) + 9).bfloat16() if bias else None
    return Deferred(
        QuantizedMatrix(a, a_scale), Product(QuantizedMatrix(b, b_scale), bias, torch.bfloat16, fast), SWIGLU
    )


def alike(got, want):
    """Zeros and NaNs may have either sign."""
    if got is None or want is None:
        return got is want
    return got.dtype == want.dtype and same_bits(got.float().nan_to_num(1e9) + 0.0, want.float().nan_to_num(1e9) + 0.0)


def check(product, y, stored, case):
    product, device, backward = product._replace(y=y), product.a.data.device, y is not None
    assert has_epilogue(product) == has_kernel(product.a.data), case
    quantizer = Quantizer(product.a.data.dtype, scale=torch.tensor(7.3, device=device) if stored else None)
    wanted = Wanted(True, backward, False, Quantizer(scale_inv=torch.tensor(0.17, device=device)) if backward else None)
    records = torch.full((2,), 1e-3, device=device)
    got, out = gemm_quantize(product, quantizer._replace(record=records[0]), wanted)
    x, prologue = product.source(plain := product.product.of(product.a))
    want = tensors_of(quantize(x, quantizer._replace(record=records[1]), prologue, wanted))
    assert alike(out, None if backward else plain), case
    assert [name for name, each in tensors_of(got).items() if not alike(each, want[name])] == [], case
    assert records[0] == records[1] > 1e-3, case
    return got, records[0]


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "measured"])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_random_problems_give_the_bits_of_two_kernels(device, monkeypatch, stored, backward):
    """A margin makes a Hopper GPU take our kernel, and a large one gives each block many tiles."""
    rng, large = random.Random(f"{stored}{backward}"), 1 if device == "cpu" else 8
    for _ in range(6 * large):
        m, width = rng.choice([1, 99, 256, 300 * large + 1]), 128 * rng.choice([1, 2, 3, 2 * large + 1])
        k, margin = rng.choice([16, 256, 400, 640, 160 * large]), rng.choice([1, 120, 130])
        monkeypatch.setenv("NVTE_EXT_MARGIN_SM", str(margin))
        if backward:
            product = deferred(m, width, k, device, rng.choice([E5M2, E4M3]))
            y = (torch.randn(m, 2 * width, device=device) * 3).bfloat16()
        else:
            product, y = deferred(m, 2 * width, k, device, bias=rng.random() < 0.5, fast=rng.random() < 0.5), None
        check(
            product,
            y,
            stored,
            (m, width, k, margin, product.a.data.dtype, product.product.bias is not None, product.product.fast),
        )


@pytest.mark.parametrize("stored", [True, False], ids=["stored", "measured"])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_overflow_stays_visible(device, stored, bad):
    product = deferred(40, 256, 128, device, bias=True, fast=True)
    product.product.bias[128 + 5] = bad
    got, record = check(product, None, stored, "forward")
    assert record.isinf() and got.rowwise.data.float().isnan().nonzero()[:, 1].tolist() == [5] * 40
    y = torch.randn(40, 256, device=device).bfloat16()
    y[33, 128 + 7] = bad
    got, record = check(deferred(40, 128, 128, device, E5M2), y, stored, "backward")
    assert record.isinf() and got.rowwise.data.float().isnan().nonzero().tolist() == [[33, 7]]


def test_rows_past_the_end_add_nothing_to_the_amax(device):
    """There the product is the bias alone, which the real rows cancel."""
    ones = torch.ones(256, 16, device=device)
    bias, one = ones.new_full((256,), 17, dtype=torch.bfloat16), ones.new_ones(())
    a, b = QuantizedMatrix((-ones[:3]).to(E4M3), one), QuantizedMatrix(ones.to(E4M3), one)
    product = Deferred(a, Product(b, bias, torch.bfloat16, True), SWIGLU)
    assert check(product, None, True, "a bias")[1].item() == pytest.approx(torch.sigmoid(one).item(), rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "current"])
@pytest.mark.parametrize("bias", [False, True])
def test_an_mlp_trains_to_the_same_bits_without_the_epilogues(monkeypatch, recipe, bias):
    monkeypatch.setenv("NVTE_EXT_MARGIN_SM", "100")
    options = {"activation": "swiglu", "bias": bias, "params_dtype": torch.bfloat16, "device": "cuda"}
    fused = seeded(te.LayerNormMLP, hidden_size=640, ffn_hidden_size=1664, **options)
    apart, (x, dy) = copy.deepcopy(fused), randn(2, 1001, 640, device="cuda", seed=0).bfloat16()
    for _ in range(3):
        got = step(fused, x, RECIPES[recipe], dy)
        with monkeypatch.context() as patch:
            patch.setattr(module, "has_epilogue", lambda *_: False)
            assert all_same(got, step(apart, x, RECIPES[recipe], dy))
