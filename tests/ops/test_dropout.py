import pytest
import torch

from distfp8.ops.dropout import dropout, dropout_reference
from tests.helpers import opcheck, same_bits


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
