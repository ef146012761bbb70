"""What the current GPU can do, as Transformer Engine's scripts ask it. Where FP8 is not available it is emulated."""

import copy

import torch

from distfp8.kernels import native
from distfp8.kernels.gemm import has_kernel
from distfp8.quantization.specs import DEFAULT_RECIPE
from distfp8.recipe import Recipe

Answer = bool | tuple[bool, str]


def _answer(lack: str, return_reason: bool) -> Answer:
    return (not lack, lack) if return_reason else not lack


def _below(least: tuple[int, int], what: str) -> str:
    found = get_device_compute_capability()
    if found >= least:
        return ""
    here = "this one has {}.{}".format(*found) if any(found) else "there is none"
    return f"{what} needs a GPU of compute capability {least[0]}.{least[1]} or more, and {here}. It is emulated."


def get_device_compute_capability(device: torch.device | str | int | None = None) -> tuple[int, int]:
    """By default the current GPU's. (0, 0) for anything but a GPU."""
    if not torch.cuda.is_available():
        return 0, 0
    device = torch.device("cuda" if device is None else device)
    current = device.type == "cuda" and device.index is None
    return native.capability(torch.device("cuda", torch.cuda.current_device()) if current else device)


def get_cudnn_version() -> tuple[int, int, int]:
    """Of the cuDNN that PyTorch uses. (0, 0, 0) without one."""
    version = torch.backends.cudnn.version() or 0
    major, rest = divmod(version, 10000 if version >= 90000 else 1000)
    return major, rest // 100, rest % 100


def get_default_recipe() -> Recipe:
    """That of an `autocast` which is given none."""
    return copy.copy(DEFAULT_RECIPE)


def is_bf16_available(return_reason: bool = False) -> Answer:
    """Whether the GPU has tensor cores for BF16. `return_reason` adds why not, or ""."""
    return _answer(_below((8, 0), "Fast BF16"), return_reason)


def is_fp8_available(return_reason: bool = False) -> Answer:
    """Whether the GPU has tensor cores for FP8. `return_reason` adds why not, or ""."""
    return _answer(_below((8, 9), "Fast FP8"), return_reason)


def is_fp8_block_scaling_available(return_reason: bool = False) -> Answer:
    """Whether `Float8BlockScaling` runs on those cores."""
    fast = torch.cuda.is_available() and has_kernel(torch.empty(0, device="cuda"))
    lack = "Fast block scaling needs a Hopper GPU and a build for sm_90. It is emulated."
    return _answer("" if fast else lack, return_reason)


def is_mxfp8_available(return_reason: bool = False) -> Answer:
    """Never."""
    return _answer("distfp8 does not implement MXFP8.", return_reason)


def is_nvfp4_available(return_reason: bool = False) -> Answer:
    """Never."""
    return _answer("distfp8 does not implement NVFP4.", return_reason)
