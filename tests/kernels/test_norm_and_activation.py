import random

import pytest
import torch
from torch.nn import functional

from distfp8.kernels.activation import (
    NAMES,
    activate,
    activate_backward,
    activate_backward_reference,
    activate_reference,
    is_gated,
)
from distfp8.kernels.norm import (
    forward_spec,
    normalize,
    normalize_backward,
    normalize_backward_reference,
    normalize_reference,
)
from tests.helpers import error, same_bits
from tests.kernels.matrices import DTYPES, describe, on_cpu, strided

CURVES = {
    ("gelu", "geglu"): lambda x: 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ("qgelu", "qgeglu"): lambda x: x / (1 + torch.exp(-1.702 * x)),
    ("relu", "reglu"): lambda x: x.clamp(min=0),
    ("srelu", "sreglu"): lambda x: x.clamp(min=0) ** 2,
    ("silu", "swiglu"): lambda x: x / (1 + torch.exp(-x)),
    ("glu",): lambda x: 1 / (1 + torch.exp(-x)),
}


@pytest.mark.parametrize("name", NAMES)
def test_activations_and_their_gradients(device, name):
    curve = next(curve for names, curve in CURVES.items() if name in names)
    x = torch.randn(9, 22, device=device, dtype=torch.float64, requires_grad=True)
    want = curve(x[:, :11]) * x[:, 11:] if is_gated(NAMES[name]) else curve(x)
    grad = torch.randn_like(want)
    assert error(activate(x.float(), NAMES[name]), want) < 1e-5
    assert error(activate_backward(grad.float(), x.float(), NAMES[name]), torch.autograd.grad(want, x, grad)[0]) < 1e-5


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 8e-3)])
@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_norms_and_their_gradients(device, dtype, limit, zero_centered, biased):
    for rows, width in [(0, 8), (1, 7), (33, 200)]:
        x, grad = (torch.randn(2, width, rows, device=device) + 1).to(dtype).transpose(1, 2)
        weight, bias = torch.randn(2, width, device=device)
        exact = [tensor.double().requires_grad_() for tensor in (x, weight, bias)[: 2 + biased]]
        norm = functional.layer_norm if biased else functional.rms_norm
        want = norm(exact[0], (width,), exact[1] + zero_centered, *exact[2:], eps=1e-5)
        forward = (x, weight, bias if biased else None, 1e-5, zero_centered)
        out, statistics = normalize(*forward)
        backward = (grad, x, weight, statistics, zero_centered, None)
        assert error(out, want) < limit
        for got, wanted in zip(normalize_backward(*backward), torch.autograd.grad(want, exact, grad.double())):
            assert error(got, wanted) < limit


def check(got, want, case):
    """Within one rounding of the FP32 reference, which is itself good to 1e-5 of the largest value."""
    slack = 1e-5 * max(1.0, want.abs().max().item()) if want.numel() else 0
    rounding = torch.finfo(got.dtype).eps
    assert got.is_contiguous(), case
    torch.testing.assert_close(got.cpu().float(), want.float(), rtol=rounding, atol=slack, msg=lambda m: f"{case}: {m}")


@pytest.mark.parametrize("name", NAMES)
def test_ragged_activations_match_the_reference(device, name):
    rng, index = random.Random(name), NAMES[name]
    for rows, width in [(0, 8), (1, 1), (7, 129), (128, 128), (130, 264), (257, 100)]:
        dtype = rng.choice(DTYPES)
        x = strided(rng, 3 * torch.randn(rows, width * (1 + is_gated(index))).to(dtype), device)
        grad = strided(rng, torch.randn(rows, width).to(rng.choice([dtype, dtype, DTYPES[0]])), device)
        out, dx = activate(x, index), activate_backward(grad, x, index)
        assert out.dtype == dx.dtype == dtype
        check(out, activate_reference(x.cpu(), index), describe(x))
        check(dx, activate_backward_reference(grad.cpu(), x.cpu(), index), describe(x, grad))


@pytest.mark.parametrize("name", NAMES)
def test_activations_stay_finite_far_out_and_keep_nan(device, name):
    index, x = NAMES[name], torch.tensor([[-1e12], [-200], [-88], [88], [200], [1e12], [torch.nan]])
    x = torch.cat([x, torch.ones_like(x)], 1) if is_gated(index) else x
    out, dx = activate(x.to(device), index), activate_backward(torch.ones(7, 1, device=device), x.to(device), index)
    torch.testing.assert_close(out.cpu(), activate_reference(x, index), equal_nan=True)
    torch.testing.assert_close(dx.cpu(), activate_backward_reference(torch.ones(7, 1), x, index), equal_nan=True)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "shape", [(0, 8), (3, 3), (33, 200), (9000, 24), (20, 1031), (600, 4096), (5, 8192), (7, 8200), (3, 16400)], ids=str
)
def test_ragged_norms_match_the_reference(device, shape, biased):
    rng = random.Random(f"{shape}{biased}")
    for dtype in DTYPES if device == "cuda" else [rng.choice(DTYPES)]:
        x, grad, skip = (strided(rng, (torch.randn(shape) + 0.5).to(dtype), device) for _ in range(3))
        skip, zero_centered = rng.choice([None, skip, skip, skip.float()]), rng.random() < 0.5
        weight, bias = torch.randn(2, shape[1]).to(device, rng.choice([dtype, dtype, *DTYPES]))
        forward = x, weight, bias if biased else None, 1e-5, zero_centered
        results, case = normalize(*forward), describe(x, grad, skip, weight)
        for got, want in zip(results, normalize_reference(*map(on_cpu, forward))):
            check(got, want, f"forward of {case}")
        backward = grad, x, weight, results[1], zero_centered, skip
        gradients, again = normalize_backward(*backward), normalize_backward(*backward)
        assert [each.dtype for each in gradients[:2]] == [dtype, weight.dtype] and (gradients[2] is None) != biased
        wanted = normalize_backward_reference(*map(on_cpu, backward))
        for name, got, repeated, want in zip(["dx", "dweight", "dbias"][: 2 + biased], gradients, again, wanted):
            check(got, want, f"{name} of {case}")
            assert same_bits(got, repeated), f"{name} of {case} is not deterministic"


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("shape", [(1, 8), (700, 24), (130, 64), (300_000, 128), (1031, 200), (999, 256)], ids=str)
@pytest.mark.gpu
def test_heads_get_the_bits_that_unaligned_rows_do(shape, biased):
    for dtype in DTYPES:
        x, grad = (torch.randn(2, *shape, device="cuda") + 0.5).to(dtype)
        weight, bias = torch.randn(2, shape[1], device="cuda")
        results = []
        for rows in (x, functional.pad(x, (1, 0))[:, 1:]):
            out, statistics = normalize(rows, weight, bias if biased else None, 1e-5, True)
            results.append((out, statistics, *normalize_backward(grad, rows, weight, statistics, True, None)))
        assert all(map(same_bits, results[0][:2], results[1][:2]))
        limits = torch.finfo(dtype).eps + 1e-6, 1e-5, 1e-5
        assert all(error(*pair) < limit for *pair, limit in zip(results[0][2:], results[1][2:], limits[: 2 + biased]))


def test_margins_change_no_result(device, monkeypatch):
    x, grad = torch.randn(2, 300, 520, device=device)
    weight, results = torch.randn(520, device=device), []
    for margin in ("0", "1000"):
        monkeypatch.setenv("NVTE_FWD_LAYERNORM_SM_MARGIN", margin)
        monkeypatch.setenv("NVTE_BWD_LAYERNORM_SM_MARGIN", margin)
        out, statistics = normalize(x, weight, None, 1e-5, False)
        results.append((out, *normalize_backward(grad, x, weight, statistics, False, None)[:2]))
    assert all(error(got, want) < 1e-6 for got, want in zip(*results))


def test_inference_has_its_own_margin(monkeypatch):
    monkeypatch.setenv("NVTE_FWD_LAYERNORM_SM_MARGIN", "3")
    monkeypatch.setenv("NVTE_INF_LAYERNORM_SM_MARGIN", "5")
    for mode, margin in [(torch.enable_grad, 3), (torch.no_grad, 3), (torch.inference_mode, 5)]:
        with mode():
            assert forward_spec(torch.ones(4), None, 1e-5, False, torch.ones(1, 2), False)[-1] == margin
