import pytest
import torch
from torch.nn import functional

from distfp8.ops.activation import NAMES, activate, activate_backward, is_gated
from distfp8.ops.norm import normalize, normalize_backward
from tests.helpers import error, opcheck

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
    opcheck(normalize, forward)
    opcheck(normalize_backward, backward)
