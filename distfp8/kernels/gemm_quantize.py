"""A GEMM, and the cast of the activation that follows it or, in the backward, of that activation's gradient.

The reference is `gemm` and then `quantize`. On Hopper, SwiGLU runs in our GEMM's epilogue and gives the same bits.
Under a stored scale the epilogue casts, so nothing is read back. Otherwise it finds the amax, which saves one pass.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from distfp8.kernels import activation, native
from distfp8.kernels.gemm import Product, has_kernel, ours_is_as_fast
from distfp8.kernels.matrix import BLOCK, E4M3, QuantizedMatrix
from distfp8.kernels.quantize import quantize
from distfp8.kernels.quantizer import (
    Activate,
    ActivateBackward,
    Cast,
    CastJob,
    CastTarget,
    Quantizer,
    Wanted,
    casting,
    empty_cast,
    measuring,
)
from distfp8.settings import EXT_MARGIN_SM

_SWIGLU = activation.NAMES["swiglu"]


class Deferred(NamedTuple):
    """A GEMM that has not run yet. It is an activation's input or, given that input as `y`, its output's gradient."""

    a: QuantizedMatrix
    product: Product
    activation: int
    y: Tensor | None = None

    def source(self, result: Tensor) -> tuple[Tensor, Activate | ActivateBackward]:
        """What the quantizer reads, once it has run."""
        y, index = self.y, self.activation
        return (result, Activate(index)) if y is None else (y, ActivateBackward(index, result))


def has_epilogue(deferred: Deferred) -> bool:
    a, (b, bias, dtype, fast, _), index, y = deferred
    if index != _SWIGLU or dtype != torch.bfloat16 or not has_kernel(a.data) or a.block_height or b.block_height:
        return False
    (m, k), n = a.data.shape, len(b.data)
    if not (m and n and k and b.data.dtype == E4M3 and (EXT_MARGIN_SM() or ours_is_as_fast(m, n, k))):
        return False
    if y is None:
        return a.data.dtype == E4M3 and n % (2 * BLOCK) == 0
    dense = y.dtype == dtype and y.is_contiguous() and y.data_ptr() % 16 == 0
    return dense and n % BLOCK == 0 and bias is None and not fast


def _launch(deferred: Deferred, out: Tensor | None, job: CastJob, again: CastTarget) -> None:
    (a, (b, bias, _, fast, _), _, y), margin, stream = deferred, EXT_MARGIN_SM(), native.stream(deferred.a.data)
    if y is None:
        bias = None if bias is None else bias.contiguous()
        native.kernels.gemm_swiglu(a, b, out, bias, fast, margin, job, stream)
    else:
        native.kernels.gemm_swiglu_backward(a, b, y, out, margin, again, job, stream)


def _epilogue_casts(deferred: Deferred, quantizer: Quantizer, wanted: Wanted) -> bool:
    """It writes what a trained MLP needs, and has no column sums for a bias."""
    if quantizer.scale is None or not wanted.rowwise or wanted.sums:
        return False
    if deferred.y is None:
        return quantizer.dtype == E4M3 and not wanted.columnwise
    again = wanted.activation
    recomputes = again is not None and again.dtype == E4M3 and again.scale_inv is not None
    return recomputes and wanted.columnwise and quantizer.dtype == deferred.a.data.dtype


def gemm_quantize(deferred: Deferred, quantizer: Quantizer, wanted: Wanted) -> tuple[Cast, Tensor | None]:
    """`quantize` of its source, and the product unless it is a gradient."""
    (a, product, _, y), fuses = deferred, has_epilogue(deferred)
    if fuses and _epilogue_casts(deferred, quantizer, wanted):
        out = product.empty(len(a.data)) if y is None else None
        x, prologue = deferred.source(out)  # type: ignore[arg-type]
        cast = empty_cast(x, *x.shape, quantizer, prologue, wanted)  # type: ignore[call-arg]
        _launch(deferred, out, *casting(cast, len(x), quantizer, wanted))
        return cast, out
    if fuses and quantizer.measures():
        out = product.empty(len(a.data))
        quantizer = quantizer._replace(amax=(largest := out.new_empty((), dtype=torch.float32)))
        _launch(deferred, out, *measuring(largest))
    else:
        out = product.of(a)
    x, prologue = deferred.source(out)
    return quantize(x, quantizer, prologue, wanted), out if y is None else None
