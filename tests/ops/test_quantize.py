import random

import pytest
import torch

from distfp8.ops import native
from distfp8.ops.plane import Plane
from distfp8.ops.quantize import amax, quantize, quantize_reference, transpose
from distfp8.ops.scales import FromAmax
from distfp8.ops.source import Source
from tests.helpers import error, same_bits

FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
SIZES = (0, 1, 7, 16, 127, 128, 129, 256, 300, 1031)


def strided(rng, rows, columns, dtype, device):
    """Contiguous, transposed, or cut from a wider matrix at any offset."""
    kind, offset = rng.randrange(3), rng.choice([0, 1, 8])
    values = (torch.randn(rows, columns) * 10 ** rng.uniform(-3, 3)).to(device, dtype)
    if kind < 2:
        return values.t().contiguous().t() if kind else values
    wide = values.new_full((rows, columns + offset + rng.choice([0, 3, 8])), torch.nan)
    return wide[:, offset : offset + columns].copy_(values)


@pytest.mark.gpu
def test_the_kernels_are_built_and_chosen():
    assert native.runs_kernels(torch.ones(1, device="cuda"))


def test_random_matrices_give_the_references_bits(device):
    rng = random.Random(0)
    for _ in range(150):
        dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
        x, fp8 = strided(rng, rng.choice(SIZES), rng.choice(SIZES), dtype, device), rng.choice(FORMATS)
        if x.numel() and rng.random() < 0.2:
            x[rng.randrange(len(x)), rng.randrange(x.shape[1])] = rng.choice([torch.inf, -torch.inf, torch.nan])
        largest = max([torch.inf if v != v else v for v in x.abs().amax().view(1).tolist()]) if x.numel() else 0
        assert amax(Source(x)).item() == largest
        stored, options = torch.tensor(10 ** rng.uniform(-1, 3)), (rng.choice([0.0, 1.0]), rng.random() < 0.3)
        current = rng.random() < 0.5
        wanted, record = rng.choice([(True, True), (True, False), (False, True)]), torch.tensor(0.5, device=device)
        got = quantize(
            Source(x), fp8, FromAmax(amax(Source(x)), *options) if current else stored.to(device), *wanted, record
        )[:3]
        scale = FromAmax(torch.tensor(float(largest)), *options) if current else stored
        want = quantize_reference(Source(x.cpu().contiguous()), fp8, scale, *wanted)
        assert all(g is w or (same_bits(g, w) and g.is_contiguous()) for g, w in zip(got, want)), (
            x.shape,
            x.stride(),
            dtype,
        )
        assert record.item() == max(0.5, largest)
        if all(wanted):
            assert same_bits(transpose(Plane(got[0], got[2]), x.shape[1]).data, got[1])


@pytest.mark.parametrize(("fp8", "low", "high"), [(FORMATS[0], 0.02, 0.03), (FORMATS[1], 0.045, 0.06)])
@pytest.mark.parametrize("magnitude", [1e-36, 1.0, 1e37])
def test_rounding_error_is_the_formats_at_any_magnitude(device, fp8, low, high, magnitude):
    x = torch.randn(50, 70, device=device) * magnitude
    rows, columns, scale_inv = quantize(Source(x), fp8, FromAmax(amax(Source(x))), True, True)[:3]
    assert (rows.shape, columns.shape) == ((50, 80), (70, 64))
    assert not rows.float()[:, 70:].any() and not columns.float()[:, 50:].any()
    assert low < error(rows.double()[:, :70] * scale_inv.double(), x) < high
    assert torch.equal(rows.float()[:, :70], columns.float()[:, :50].t())


@pytest.mark.parametrize("fp8", FORMATS)
def test_finite_values_saturate_and_the_others_become_nan(device, fp8):
    x = torch.tensor([[3e38, -1e6, torch.inf, -torch.inf, torch.nan, 0]], device=device)
    got = quantize(Source(x), fp8, torch.tensor(1e3, device=device), True, False)[0].float()[0]
    assert got[:2].tolist() == [torch.finfo(fp8).max, -torch.finfo(fp8).max]
    assert got[2:5].isnan().all() and got[5] == 0


@pytest.mark.gpu
def test_offsets_past_two_billion_elements():
    x = torch.zeros(66000, 32768, dtype=torch.bfloat16, device="cuda")
    x[-1, -1] = 2
    rows, columns, _ = quantize(Source(x), FORMATS[0], FromAmax(amax(Source(x))), True, True)[:3]
    assert rows[-1].float()[-1] == 448 and columns[-1].float()[-1] == 448
