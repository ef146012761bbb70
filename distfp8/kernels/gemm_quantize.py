"""A GEMM, and the cast of the activation that follows it or, in the backward, of that activation's gradient.

The reference is `gemm` and then `quantize`. On Hopper, SwiGLU runs in our GEMM's epilogue and gives the same bits.
Under a stored scale the epilogue casts, so nothing is read back. Otherwise it finds the amax, which saves one pass.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8.kernels import activation, native
from distfp8.kernels.gemm import gemm, has_kernel, ours_is_as_fast
from distfp8.kernels.matrix import BLOCK, E4M3
from distfp8.kernels.prologue import ACTIVATION, ACTIVATION_BACKWARD, Source
from distfp8.kernels.quantize import Quantized, Recomputed, prepared, quantize
from distfp8.kernels.quantizer import MEASURE, NO_TARGET, CastJob, CastTarget
from distfp8.kernels.scales import FromAmax, FromInverse, Scaling
from distfp8.settings import EXT_MARGIN_SM

_SWIGLU = activation.NAMES["swiglu"]


class Deferred(NamedTuple):
    """The arguments of a `gemm` that has not run yet."""

    a: Tensor
    a_scale: Any
    b: Tensor
    b_scale: Any
    bias: Tensor | None
    dtype: torch.dtype
    fast: bool


def source_after(result: Tensor, option: int, y: Tensor | None) -> Source:
    """A product is the input of an activation or, given that input as `y`, the gradient of its output."""
    return Source(result, ACTIVATION, option) if y is None else Source(y, ACTIVATION_BACKWARD, option, others=(result,))


def has_epilogue(product: Deferred, option: int, y: Tensor | None) -> bool:
    a, a_scale, b, b_scale, bias, dtype, fast = product
    if option != _SWIGLU or dtype != torch.bfloat16 or not has_kernel(a) or a_scale.dim() or b_scale.dim():
        return False
    (m, k), n = a.shape, len(b)
    if not (m and n and k and b.dtype == E4M3 and (EXT_MARGIN_SM() or ours_is_as_fast(m, n, k))):
        return False
    if y is None:
        return a.dtype == E4M3 and n % (2 * BLOCK) == 0
    dense = y.dtype == dtype and y.is_contiguous() and y.data_ptr() % 16 == 0
    return dense and n % BLOCK == 0 and bias is None and not fast


def _launch(product: Deferred, out: Tensor | None, y: Tensor | None, job: CastJob, recomputed: CastTarget) -> None:
    a, b, margin = (*product[:2], 0), (*product[2:4], 0), EXT_MARGIN_SM()
    if y is None:
        bias = None if product.bias is None else product.bias.contiguous()
        native.kernels.gemm_swiglu(a, b, out, bias, product.fast, margin, job, out)
    else:
        native.kernels.gemm_swiglu_backward(a, b, y, out, margin, recomputed, job, y)


def _epilogue_casts(product: Deferred, y: Tensor | None, dtype: torch.dtype, wanted: Any, recomputed: Any) -> bool:
    """It writes what a trained MLP needs, and has no column sums for a bias."""
    if y is None:
        return dtype == E4M3 and wanted == (True, False, False)
    recomputes = recomputed is not None and recomputed.dtype == E4M3 and type(recomputed.scaling) is FromInverse
    return recomputes and dtype == product.a.dtype and wanted == (True, True, False)


def gemm_quantize(
    product: Deferred,
    option: int,
    y: Tensor | None,
    dtype: torch.dtype,
    scaling: Scaling,
    rows: bool,
    columns: bool,
    record: Tensor | None = None,
    sums: bool = False,
    recomputed: Recomputed | None = None,
) -> tuple[Tensor | None, Quantized]:
    """The product, unless it is a gradient, and `quantize` of `source_after` it."""
    fuses, how = has_epilogue(product, option, y), (rows, columns, record, sums, recomputed)
    shape, empty = (len(product.a), len(product.b)), native.allocator(product.a)
    if fuses and isinstance(scaling, Tensor) and _epilogue_casts(product, y, dtype, (rows, columns, sums), recomputed):
        out: Any = empty(shape, (shape[1], 1), product.dtype) if y is None else None
        result, job, again = prepared(source_after(out, option, y), dtype, scaling, *how)
        _launch(product, out, y, job, again)
        return out, result
    if fuses and isinstance(scaling, FromAmax) and scaling.amax is None:
        out, largest = empty(shape, (shape[1], 1), product.dtype), empty((), (), torch.float32)
        _launch(product, out, y, (MEASURE, largest, None, None), NO_TARGET)
        scaling = scaling._replace(amax=largest)
    else:
        out = gemm(*product, None)
    return out if y is None else None, quantize(source_after(out, option, y), dtype, scaling, *how)
