"""All that userbuffers uses of PyTorch's private API. tests/test_private_torch.py checks each use."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["current_device", "empty_strided", "raw_stream", "tree_flatten", "tree_unflatten"]

# A build of torch without CUDA lacks these, and has no tensor that would need them.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)


def empty_strided(device_type: str) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """Inductor's own way to the allocator of the current device, which skips the dispatcher."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}")  # type: ignore[attr-defined]
