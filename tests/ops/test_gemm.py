import random

import pytest
import torch

from distfp8.ops.gemm import gemm, gemm_into
from distfp8.ops.plane import Plane
from distfp8.ops.quantize import quantize
from distfp8.ops.scales import FromAmax
from distfp8.ops.source import Source
from tests.helpers import error, opcheck

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def operand(x, dtype):
    rows, _, scale_inv = quantize(Source(x), dtype, FromAmax(), True, False)[:3]
    return rows, scale_inv


def test_random_shapes_match_the_exact_product_of_the_same_operands(device):
    rng = random.Random(0)
    for _ in range(40):
        m, n, k = (rng.choice(sizes) for sizes in ([0, 1, 17, 130], [1, 16, 50, 256], [0, 5, 64, 1000]))
        dtype = rng.choice([torch.bfloat16, torch.float16, torch.float32])
        a, a_scale = operand(torch.randn(m, k, device=device), rng.choice([E4M3, E5M2]))
        b, b_scale = operand(torch.randn(n, k, device=device), E4M3)
        bias = torch.randn(n + 1, device=device).to(dtype)[rng.randrange(2) :][:n] if rng.random() < 0.5 else None
        want = (a.double() * a_scale) @ (b.double() * b_scale).t() + (0 if bias is None else bias.double())
        got = gemm(a, a_scale, b, b_scale, bias, dtype, False)
        assert got.dtype == dtype and error(got, want.to(dtype)) < 2e-3, (m, n, k, dtype)


@pytest.mark.parametrize(("dtype", "low", "high"), [(E4M3, 0.03, 0.045), (E5M2, 0.05, 0.07)])
@pytest.mark.parametrize("fast", [False, True])
def test_error_against_unquantized_operands_is_fp8s(device, dtype, low, high, fast):
    a, b = torch.randn(2, 128, 512, device=device)
    got = gemm(*operand(a, dtype), *operand(b, E4M3), None, torch.bfloat16, fast)
    assert low < error(got, a.double() @ b.double().t()) < high


def test_opcheck(device):
    a, b = torch.randn(2, 20, 30, device=device)
    opcheck(gemm, (*operand(a, E5M2), *operand(b, E4M3), None, torch.bfloat16, True))
    opcheck(gemm, (a, None, b, None, b[:, 0], torch.float32, False, a @ b.t()))


def scaled(rows, depth, dtype, block_rows, device):
    """A random operand, and its exact values."""
    data = (torch.randn(rows, depth, device=device) * 60).to(dtype)
    scales = torch.rand((-(-depth // 128), -(-rows // block_rows)) if block_rows else (), device=device) / 60 + 0.01
    each = scales[torch.arange(depth) // 128][:, torch.arange(rows) // block_rows].t() if block_rows else scales
    return Plane(data, scales), data.double() * each


def test_our_gemm_matches_on_random_problems(device):
    """A margin makes a Hopper GPU take our kernel, and a large one gives each block many tiles."""
    rng, large = random.Random(0), 1 if device == "cpu" else 8
    for _ in range(30 * large):
        m, n = rng.choice([1, 100, 256, 400 * large + 1]), rng.choice([13, 16, 128, 136, 130 * large, 384 * large])
        k, dtype = rng.choice([16, 128, 400, 256 * large]), rng.choice([torch.bfloat16, torch.float16, torch.float32])
        formats = rng.choice([(E4M3, E4M3), (E5M2, E4M3), (E4M3, E5M2)])
        blocks = rng.choice([(0, 0), (0, 0), (0, 0), (1, 128), (1, 1), (128, 1), (0, 128)])
        (a, exact_a), (b, exact_b) = (scaled(r, k, f, block, device) for r, f, block in zip((m, n), formats, blocks))
        bias, accumulate = torch.randn(n, device=device).to(dtype) if rng.random() < 0.5 else None, rng.random() < 0.3
        guarded = torch.randn(m + 1, n, device=device).to(dtype)
        out, guard = guarded[:m], guarded[m].clone()
        want = (exact_a @ exact_b.t() + (0 if bias is None else bias) + (out if accumulate else 0)).to(dtype)
        fast = k <= 400 and rng.random() < 0.5
        out = out if accumulate else out.fill_(torch.nan)
        gemm_into(out, a, b, bias, fast, addend=out if accumulate else None, sm_margin=rng.choice([1, 120]))
        assert error(out, want) < 2e-3, (m, n, k, dtype, formats, blocks, accumulate, fast)
        assert out.isfinite().all() and torch.equal(guarded[m], guard)


@pytest.mark.gpu
def test_our_gemm_accumulates_as_cublaslt_does():
    (a, exact_a), (b, exact_b) = (scaled(512, 16384, E4M3, 0, "cuda") for _ in range(2))
    errors = {}
    for fast, margin in [(False, 0), (False, 1), (True, 0), (True, 1)]:
        out = gemm_into(torch.empty(512, 512, device="cuda"), a, b, None, fast, sm_margin=margin)
        errors[fast, margin] = error(out, exact_a @ exact_b.t())
    assert errors[False, 1] < 1.1 * errors[False, 0] < errors[True, 1] < 1.1 * errors[True, 0], errors


@pytest.mark.parametrize(("a_scale", "b_scale", "value"), [(2.0**-70, 2.0**-70, 448), (2.0**64, 2.0**64, 2.0**-9)])
def test_our_gemm_survives_scales_whose_product_does_not_fit(device, a_scale, b_scale, value):
    data = torch.full((16, 16), value, device=device).to(E4M3)
    a, b = (Plane(data, torch.tensor(scale, device=device)) for scale in (a_scale, b_scale))
    out = gemm_into(torch.empty(16, 16, device=device), a, b, sm_margin=1)
    assert out.eq(16 * value**2 * a_scale * b_scale).all()
