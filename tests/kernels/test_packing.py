import pytest
import torch

from distfp8.kernels.attention.packing import moved_rows, packing_order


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("tokens", "batch", "channels"), [(1, 1, 8), (33, 7, 24), (700, 5, 128), (9, 3, 3)])
def test_rows_move_there_and_back(device, dtype, tokens, batch, channels):
    padding = torch.rand(batch, tokens, device=device) < 0.4
    tensors = list(torch.randn(tokens, batch, 7, channels).to(device, dtype).split([4, 2, 1], 2))
    offsets, order, places = packing_order(padding, True)
    packed = moved_rows(order, offsets, tensors, True, 2, [len(order)])
    for rows, tensor in zip(packed, tensors):
        assert torch.equal(rows[: offsets[-1]], tensor.transpose(0, 1)[~padding])
        rows[offsets[-1] :] = 0
    for rows, tensor in zip(moved_rows(places, offsets, packed, False, 1, [tokens, batch]), tensors):
        assert torch.equal(rows, tensor.masked_fill(padding.t()[..., None, None], 0))
