"""Awkward inputs for the memory-bound kernels."""

import torch

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def strided(rng, values, device):
    """Contiguous, transposed, or cut from a wider matrix at any offset."""
    kind, offset, values = rng.randrange(4), rng.choice([0, 1, 8]), values.to(device)
    if kind < 3:
        return values.t().contiguous().t() if kind == 2 else values
    rows, columns = values.shape
    wide = torch.full((rows, columns + offset + rng.choice([0, 3, 8])), torch.nan, device=device).to(values.dtype)
    return wide[:, offset : offset + columns].copy_(values)


def on_cpu(tensor):
    return tensor.cpu() if isinstance(tensor, torch.Tensor) else tensor


def describe(*tensors):
    return ", ".join(f"{tuple(t.shape)} by {t.stride()} {t.dtype}" for t in tensors if t is not None)
