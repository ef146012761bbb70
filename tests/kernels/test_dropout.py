import pytest
import torch

from distfp8.functional.residual import drop
from distfp8.kernels.dropout import dropout, dropout_reference
from tests.helpers import error, opcheck, same_bits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dropout_gives_the_references_bits(device, dtype):
    for count in (0, 1, 7, 8, 2049, 10000):
        x, seed = torch.randn(count + 1, device=device).to(dtype)[count % 2 :][:count], torch.randint(2**62, (1,))
        assert same_bits(dropout(x, seed.to(device), 3, 0.3), dropout_reference(x.cpu(), seed, 3, 0.3))
    opcheck(dropout, (x.view(100, 100).t(), seed.to(device), 3, 0.3))


def test_dropout_keeps_the_mean_and_streams_are_independent(device):
    ones, seed = torch.ones(200_000, device=device), torch.tensor([5], device=device)
    masks = torch.stack([dropout(ones, seed + step, stream, 0.25) for step, stream in [(0, 0), (0, 1), (1, 0)]])
    assert ((masks == 0).float().mean(1) - 0.25).abs().max() < 0.004 and (masks.mean(1) - 1).abs().max() < 0.006
    shifted = torch.cat([masks, masks.roll(1, 1), masks.roll(4, 1)])
    assert (shifted.corrcoef().cpu() - torch.eye(9)).abs().max() < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_residual_is_added_under_the_same_mask(device, dtype):
    for count, shifts in [(0, (0, 0)), (7, (0, 0)), (4096, (0, 0)), (9001, (0, 1)), (9001, (1, 0)), (20000, (0, 0))]:
        x, residual = (torch.randn(count + shift, device=device).to(dtype)[shift:] for shift in shifts)
        seed = torch.randint(2**62, (1,))
        got = dropout(x, seed.to(device), 3, 0.3, residual)
        want = (dropout_reference(x.cpu().float(), seed, 3, 0.3) + residual.cpu()).to(dtype)
        assert same_bits(got, want), f"{count} elements at offsets {shifts}: error {error(got, want)}"
    x, residual = x.view(100, 200), residual.view(200, 100).t()
    got, want = dropout(x, seed.to(device), 3, 0.3, residual), dropout_reference(x.cpu(), seed, 3, 0.3, residual.cpu())
    assert same_bits(got, want), f"a transposed residual: error {error(got, want)}"
    opcheck(dropout, (x, seed.to(device), 3, 0.3, residual))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 16), torch.float32), ((16,), torch.float32), ((9, 16), torch.float64)]
)
@pytest.mark.parametrize("compiled", [False, True])
def test_drop_with_a_residual_equals_the_sum_in_both_directions(device, shape, dtype, compiled):
    x = torch.randn(9, 16, device=device, requires_grad=True)
    residual, results = torch.randn(shape, device=device, dtype=dtype, requires_grad=True), []
    fused = torch.compile(drop, fullgraph=True, backend="aot_eager") if compiled else drop
    for function in (lambda: fused(x, 0.3, 1, None, residual), lambda: residual + drop(x, 0.3, 1, None)):
        torch.manual_seed(1)
        out = function()
        results.append([out, *torch.autograd.grad(out, (x, residual), out)])
    assert all(map(same_bits, *results)), list(map(error, *results))
