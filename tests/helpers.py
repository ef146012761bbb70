import torch

GROUPS = [(0, 1), (0, 1, 2), (0, 1, 2, 3), (0, 2)]


def error(got, want):
    """‖got - want‖ / ‖want‖, and NaN if either holds one."""
    assert got.shape == want.shape, f"{got.shape} != {want.shape}"
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    difference = (got - want).norm()
    return 0.0 if difference == 0 else (difference / want.norm()).item()


def same_bits(got, want):
    return got.dtype == want.dtype and got.shape == want.shape and torch.equal(as_bytes(got), as_bytes(want))


def as_bytes(tensor):
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
