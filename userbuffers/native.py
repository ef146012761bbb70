"""How tensors are described to native code, which knows addresses and sizes only."""

import functools
import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from userbuffers import _torch, build

# A library that is present but does not load is an error, not a reason to fall back.
kernels: Any = importlib.import_module("userbuffers._C") if importlib.util.find_spec("userbuffers._C") else None

# In the order of `Type` in csrc/common/types.h.
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
TYPES = {dtype: code for code, dtype in enumerate(_DTYPES)}


def stream(device: int) -> tuple[int, int]:
    return device, _torch.raw_stream(device)


def serves(tensor: Tensor) -> bool:
    return (
        tensor.is_cuda and tensor.dtype in _DTYPES[:3] and tensor.numel() > 0 and missing(tensor.get_device()) is None
    )


@functools.cache
def missing(device: int) -> str | None:
    """Why the kernels cannot run on this GPU, if they cannot."""
    capability = torch.cuda.get_device_capability(device)
    return "the kernels need sm_89 or later" if capability < (8, 9) else build.lacks(capability, kernels is not None)
