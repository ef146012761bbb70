import pytest
import torch

from distfp8.kernels.attention.packing import packing_order


@pytest.mark.parametrize("sequence_first", [False, True])
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (1, 1), (7, 33), (2, 1024), (3000, 3), (5, 4099)], ids=str)
def test_real_tokens_come_first_in_their_order(device, shape, sequence_first):
    for share in (0, 0.3, 1):
        padding = (torch.rand(shape[::-1]) < share).t()
        offsets, order, places = (each.cpu() for each in packing_order(padding.to(device), sequence_first))
        rows = torch.arange(padding.numel())
        stored = rows.view(shape[::-1]).t() if sequence_first else rows.view(shape)
        assert torch.equal(order, torch.cat([stored[~padding], stored[padding]])) and torch.equal(places[order], rows)
        assert offsets[0] == 0 and torch.equal(offsets.diff(), (~padding).sum(1).int())
