import random

import torch

from distfp8.kernels.quantize import dequantize_rows, quantize_rows
from tests.helpers import error, same_bits


def round_trip(x):
    return dequantize_rows(*quantize_rows(x), x.dtype)


def test_random_rows_give_the_references_bits_and_keep_their_own_precision(device):
    rng = random.Random(0)
    for _ in range(40):
        rows, width, skip = rng.choice([1, 9, 100]), rng.choice([1, 7, 128, 1000]), rng.choice([0, 3])
        dtype = rng.choice([torch.bfloat16, torch.float32])
        x = (torch.randn(rows, width + skip) * torch.logspace(-20, 20, rows)[:, None]).to(device, dtype)[:, skip:]
        got = round_trip(x)
        assert same_bits(got, round_trip(x.cpu())) and same_bits(round_trip(got), got)
        assert max(map(error, got, x)) < 1 / 16


def test_overflow_stays_visible_and_finite_values_stay_finite(device):
    x = torch.tensor([[torch.inf, 1], [torch.nan, 1], [65504, -65504], [0, 0]], device=device, dtype=torch.float16)
    got = round_trip(x)
    assert got[:2, 0].isnan().all() and torch.equal(got[2:], x[2:])
