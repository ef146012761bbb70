import random

import pytest
import torch

from distfp8.ops.gemm import gemm
from distfp8.ops.quantize import FromAmax, amax, quantize
from tests.helpers import error, opcheck

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def operand(x, dtype):
    rows, _, scale_inv = quantize(x, dtype, FromAmax(amax(x)), True, False)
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
    opcheck(gemm, (a, None, b, None, b[:, 0], torch.float32, False))
