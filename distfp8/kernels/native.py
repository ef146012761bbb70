"""The door to distfp8._C, which takes addresses and sizes, or reads them off a matrix with dense rows."""

import functools
import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from distfp8.settings import notice
from userbuffers import build
from userbuffers._torch import raw_stream
from userbuffers.native import TYPES as TYPES

# A library that is present but does not load is an error, not a reason to fall back.
kernels: Any = importlib.import_module("distfp8._C") if importlib.util.find_spec("distfp8._C") else None


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """(0, 0) for anything but a GPU."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def has_fp8_cores(tensor: Tensor) -> bool:
    return tensor.is_cuda and _has_cores(tensor.get_device())


@functools.cache
def _has_cores(index: int) -> bool:
    if capability(torch.device("cuda", index)) < (8, 9):
        notice("this GPU has no FP8 tensor cores (they begin at sm_89), so FP8 is emulated, slowly.")
        return False
    return True


def runs_kernels(tensor: Tensor) -> bool:
    """Whether our kernels serve this tensor. If not, the PyTorch reference does."""
    return tensor.is_cuda and tensor.dtype in TYPES and has_kernels(tensor.get_device())


@functools.cache
def has_kernels(index: int) -> bool:
    if not _has_cores(index):
        return False
    if why := build.lacks(capability(torch.device("cuda", index)), kernels is not None):
        notice(f"PyTorch's slower operations run in place of our kernels, as {why}")
    return why is None


def stream(tensor: Tensor) -> tuple[int, int]:
    index = tensor.get_device()
    return index, raw_stream(index)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def with_dense_rows(x: Tensor) -> Tensor:
    return x if x.is_contiguous() or x.stride(1) == 1 or x.shape[1] == 1 else x.contiguous()


def heads(x: Tensor) -> tuple[int, ...]:
    """Of [batch, tokens, heads, dense channels]. Bytes in any format count as E4M3."""
    return x.data_ptr(), TYPES[torch.float8_e4m3fn if x.dtype == torch.int8 else x.dtype], *x.shape, *x.stride()[:3]
