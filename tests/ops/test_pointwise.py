import pytest
import torch
from torch.nn import functional

from distfp8.ops.activation import GATED, PLAIN, activate, activate_backward
from distfp8.ops.dropout import dropout, dropout_reference
from distfp8.ops.norm import normalize, normalize_backward
from tests.helpers import error, same_bits

CURVES = {
    ("gelu", "geglu"): lambda x: 0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ("qgelu", "qgeglu"): lambda x: x / (1 + torch.exp(-1.702 * x)),
    ("relu", "reglu"): lambda x: x.clamp(min=0),
    ("srelu", "sreglu"): lambda x: x.clamp(min=0) ** 2,
    ("silu", "swiglu"): lambda x: x / (1 + torch.exp(-x)),
    ("glu",): lambda x: 1 / (1 + torch.exp(-x)),
}


@pytest.mark.parametrize("name", [*PLAIN, *GATED])
def test_activations_and_their_gradients(device, name):
    curve = next(curve for names, curve in CURVES.items() if name in names)
    x = torch.randn(9, 22, device=device, dtype=torch.float64, requires_grad=True)
    want = curve(x[:, :11]) * x[:, 11:] if name in GATED else curve(x)
    grad = torch.randn_like(want)
    assert error(activate(x.float(), name), want) < 1e-5
    assert error(activate_backward(grad.float(), x.float(), name), torch.autograd.grad(want, x, grad)[0]) < 1e-5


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
        out, mean, rstd = normalize(*forward)
        backward = (grad, x, weight, mean if biased else None, rstd, zero_centered)
        assert error(out, want) < limit
        for got, wanted in zip(normalize_backward(*backward), torch.autograd.grad(want, exact, grad.double())):
            assert error(got, wanted) < limit
    torch.library.opcheck(normalize, forward)
    torch.library.opcheck(normalize_backward, backward)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dropout_gives_the_references_bits(device, dtype):
    for count in (0, 1, 7, 8, 2049, 10000):
        x, seed = torch.randn(count + 1, device=device).to(dtype)[count % 2 :][:count], torch.randint(2**62, (1,))
        assert same_bits(dropout(x, seed.to(device), 3, 0.3), dropout_reference(x.cpu(), seed, 3, 0.3))
    torch.library.opcheck(dropout, (x.view(100, 100).t(), seed.to(device), 3, 0.3))


def test_dropout_keeps_the_mean_and_streams_are_independent(device):
    ones, seed = torch.ones(200_000, device=device), torch.tensor([5], device=device)
    masks = torch.stack([dropout(ones, seed + step, stream, 0.25) for step, stream in [(0, 0), (0, 1), (1, 0)]])
    assert ((masks == 0).float().mean(1) - 0.25).abs().max() < 0.004 and (masks.mean(1) - 1).abs().max() < 0.006
    shifted = torch.cat([masks, masks.roll(1, 1), masks.roll(4, 1)])
    assert (shifted.corrcoef().cpu() - torch.eye(9)).abs().max() < 0.01
