"""Whether a call of attention runs in FP8."""

from collections.abc import Iterator

import torch

from distfp8 import settings
from distfp8.kernels.attention.quantized import WIDEST
from distfp8.kernels.gemm import has_kernel
from distfp8.quantization.specs import Attention


def _objections(
    device: torch.device, dtype: torch.dtype, channels: tuple[int, int], feature: str, scale: float
) -> Iterator[str]:
    if feature:
        yield feature
    if channels[0] != channels[1]:
        yield "unequal K and V sizes"
    if channels[0] > WIDEST:
        yield f"heads of more than {WIDEST} channels"
    if dtype == torch.float64:
        yield "FP64"
    if scale <= 0:
        yield "a softmax_scale of 0 or less"
    if device.type == "cuda" and not (settings.EMULATE_FP8_ATTN() and settings.UNFUSED_ATTN()):
        if not has_kernel(torch.empty(0, device=device)):
            yield "GPUs other than Hopper, or builds without sm_90"
        if not settings.FUSED_ATTN():
            yield f"{settings.FUSED_ATTN.name}=0"


@torch.compiler.assume_constant_result
def precision_of(
    wanted: int,
    device: torch.device,
    dtype: torch.dtype,
    channels: tuple[int, int],
    feature: str,
    scale: float,
    drops: bool,
) -> int:
    """What is `wanted`, as far as FP8 covers the call. The user hears of the rest once.

    `feature` names anything else in the call that FP8 lacks.
    """
    if objection := next(_objections(device, dtype, channels, feature, scale), None):
        settings.notice(f"FP8 attention does not cover {objection}, so such calls keep their inputs' precision.")
        return Attention.WIDE
    if wanted == Attention.FP8_FORWARD and drops:
        settings.notice(
            "No other backend can repeat FP8 attention's dropout, so with dropout its backward stays in FP8."
        )
        return Attention.FP8
    return wanted
