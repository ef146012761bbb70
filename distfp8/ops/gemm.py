"""a @ b.T + bias, on FP8 or unquantized operands."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.ops import native
from distfp8.ops.library import operation
from distfp8.ops.quantize import Plane, aligned


def gemm_reference(a: Plane, b: Plane, bias: Tensor | None, out: Tensor) -> None:
    assert a.scale_inv is not None and b.scale_inv is not None
    # The two scales are not multiplied first, since their product may overflow when the result does not.
    product = a.data.float() @ b.data.float().t()
    product.mul_(torch.minimum(a.scale_inv, b.scale_inv)).mul_(torch.maximum(a.scale_inv, b.scale_inv))
    out.copy_(product if bias is None else product.add_(bias))


def _cublaslt(a: Plane, b: Plane, bias: Tensor | None, out: Tensor, fast: bool) -> None:
    width = len(b.data)
    if padding := aligned(width) - width:
        wide = out.new_empty(len(out), width + padding)
        b = Plane(pad(b.data.view(torch.uint8), (0, 0, 0, padding)).view(b.data.dtype), b.scale_inv)
        _cublaslt(a, b, None if bias is None else pad(bias, (0, padding)), wide, fast)
        out.copy_(wide[:, :width])
        return
    assert a.scale_inv is not None and b.scale_inv is not None
    # cuBLASLt's epilogue takes an aligned bias, and none beside FP32 output.
    fused = bias is not None and out.dtype != torch.float32 and bias.is_contiguous() and bias.data_ptr() % 16 == 0
    torch._scaled_mm(
        a.data, b.data.t(), a.scale_inv, b.scale_inv, bias if fused else None, None, out.dtype, fast, out=out
    )
    if bias is not None and not fused:
        out.add_(bias)


def gemm_into(out: Tensor, a: Plane, b: Plane, bias: Tensor | None = None, fast: bool = False) -> Tensor:
    """`out` is contiguous and `bias` has its dtype. `fast` keeps FP8 sums in the tensor cores' short accumulator."""
    if a.scale_inv is None:
        if bias is None:
            torch.mm(a.data, b.data.t(), out=out)
        else:
            torch.addmm(bias, a.data, b.data.t(), out=out)
    elif a.data.numel() and native.has_fp8_cores(out):
        _cublaslt(a, b, bias, out, fast)
    else:
        gemm_reference(a, b, bias, out)
    return out


def empty_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


def _fake(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, dtype: torch.dtype, fast: bool) -> Tensor:
    return empty_product(a, b, dtype)


@operation(_fake)
def gemm(
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    return gemm_into(empty_product(a, b, dtype), Plane(a, a_scale), Plane(b, b_scale), bias, fast)
