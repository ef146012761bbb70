"""All that userbuffers uses of PyTorch's private API. tests/test_private_torch.py checks each use."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten

# A build of torch without CUDA lacks these, and has no tensor that would need them.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)


def empty_strided(device_type: str) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """Inductor's own way to the allocator of the current device, which skips the dispatcher."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device_type}")  # type: ignore[attr-defined]


default_group = dist.distributed_c10d._get_default_group  # raises where `dist.group.WORLD` would be None
default_store = dist.distributed_c10d._get_default_store
all_gather_of = attrgetter("_allgather_base")  # a group's method that gathers into one tensor, and takes a timeout
timeout_of: Callable[[Any], timedelta] = attrgetter("_timeout")  # of a backend's options


def is_alive(group: dist.ProcessGroup) -> bool:
    return group in dist.distributed_c10d._world.pg_map


def backend_of(group: Any, device: torch.device) -> Any:
    """Without the wrapper that TORCH_DISTRIBUTED_DEBUG puts around it."""
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)


def backend_options(group: Any) -> list[Any]:
    """They hold the timeout, which may change later."""
    found: list[Any] = []
    for backend in [backend_of(group, device) for device in group._device_types]:
        with contextlib.suppress(AttributeError, RuntimeError):  # a third party's backend need have none
            options = backend.options
            if options._timeout and not any(options is other for other in found):
                found.append(options)
    return found


def gloo_options(device: Any, timeout: timedelta) -> Any:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [device], timeout
    return options
