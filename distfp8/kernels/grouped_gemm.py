"""A GEMM for each group, in one launch. grouped_quantize.py has the operands' layouts.

FP8 runs in our GEMM, and BF16 in PyTorch's grouped one. Neither waits for the device. All else loops over the groups.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from distfp8.kernels import native
from distfp8.kernels.gemm import gemm_reference, has_kernel, unquantized_gemm
from distfp8.kernels.groups import Groups
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.settings import EXT_MARGIN_SM, notice
from userbuffers import plan


def _multiply(out: Tensor, a: QuantizedMatrix, b: QuantizedMatrix, bias: Tensor | None, addend: Tensor | None) -> None:
    if a.scale_inv is None:
        unquantized_gemm(out, a.data, b.data, bias, addend)
        return
    if out.is_cuda:
        notice("our grouped GEMM needs a Hopper GPU, and widths that 8 divides. These experts run one by one, slowly.")
    gemm_reference(out, a, b, bias, addend)


def _layer(matrix: QuantizedMatrix, group: int) -> QuantizedMatrix:
    data, scale_inv, height = matrix
    return QuantizedMatrix(data[group], None if scale_inv is None else scale_inv[group], height)


def _tiles(columns: QuantizedMatrix, rows: slice, tiles: slice) -> QuantizedMatrix:
    data, scale_inv, height = columns
    if scale_inv is None:
        return QuantizedMatrix(data[:, rows])
    return QuantizedMatrix(data[tiles].transpose(0, 1).flatten(1), scale_inv[tiles] if height else scale_inv, height)


def by_rows_reference(out: Tensor, a: QuantizedMatrix, b: QuantizedMatrix, bias: Any, groups: Groups) -> None:
    for group, span in enumerate(groups.spans()):
        if span.stop > span.start:
            _multiply(out[span], a.part(span), _layer(b, group), None if bias is None else bias[group], None)


def by_depth_reference(out: Tensor, a: QuantizedMatrix, b: QuantizedMatrix, addend: Any, groups: Groups) -> None:
    for group, spans in enumerate(zip(groups.spans(), groups.tile_spans())):
        _multiply(out[group], _tiles(a, *spans), _tiles(b, *spans), None, None if addend is None else addend[group])


def _is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and all([each == 1 or each * x.itemsize % 16 == 0 for each in x.stride()])


def _ours(out: Tensor, a: QuantizedMatrix) -> bool:
    whole_rows = out.shape[-1] * out.itemsize % 16 == 0
    return a.scale_inv is not None and has_kernel(out) and out.dtype in native.TYPES and whole_rows and _is_aligned(out)


def _torchs(a: QuantizedMatrix, b: QuantizedMatrix, groups: Groups, widths: tuple[int, ...]) -> bool:
    """Its offsets leave no gaps between the groups."""
    whole = groups.last - groups.first + 1 == groups.counts.shape[1]
    if not (a.data.is_cuda and a.data.dtype == torch.bfloat16 and whole and groups.rows > 1):
        return False
    return all([each % 8 == 0 for each in widths]) and all(
        [_is_aligned(x) and 1 in x.stride() for x in (a.data, b.data)]
    )


def _by_torch(a: Tensor, b: Tensor, counts: Tensor, bias: Tensor | None = None) -> Tensor:
    out = grouped_mm(a, b.mT, offs=(ends := counts.sum(1).cumsum(0, dtype=torch.int32)))
    if bias is None:
        return out
    return out.add_(bias[torch.bucketize(torch.arange(len(a), device=a.device), ends[:-1], right=True)])


def gemm_by_rows(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    groups: Groups,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast: bool = False,
    out: Tensor | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """Each group's rows times the transpose of its layer of `b`, plus its row of `bias`, which is of that dtype.
    Given `out`, which holds other parts of the groups, it leaves their rows alone."""

    def empty() -> Tensor:
        return a.data.new_empty(a.data.shape[0], b.data.shape[1], dtype=dtype)

    if out is None and _torchs(a, b, groups, b.data.shape[1:]):
        return plan.produce(empty, _by_torch, a.data, b.data, groups.counts, bias)
    out = empty() if out is None else out
    if not _ours(out, a):
        plan.call(by_rows_reference, out, a, b, bias, groups)
    elif groups.rows:
        bias, how = None if bias is None else bias.contiguous(), (fast, sm_margin + EXT_MARGIN_SM(), native.stream(out))
        native.kernels.gemm_by_rows(a, _layer(b, 0), out, native.address(bias), groups.for_kernels(), *how)
    return out


def gemm_by_depth(
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    groups: Groups,
    dtype: torch.dtype,
    fast: bool = False,
    out: Tensor | None = None,
    addend: Tensor | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """From two sets of columns, each group's sum over its rows: [groups, a's width, b's width]. `out` is contiguous and
    of any dtype, and `addend` may be `out` itself. With one scale each, sums of up to 2048 terms are always `fast`."""
    widths = a.data.shape[-2], b.data.shape[-2]

    def empty(dtype: torch.dtype) -> Tensor:
        return a.data.new_empty(groups.size, *widths, dtype=dtype)

    if _torchs(a, b, groups, widths):
        product = plan.produce(lambda: empty(a.data.dtype), _by_torch, a.data, b.data, groups.counts)
        return product.to(dtype) if out is None else out.copy_(product) if addend is None else out.add_(product)
    out = empty(dtype) if out is None else out
    if not _ours(out, a):
        plan.call(by_depth_reference, out, a, b, addend, groups)
        return out
    operands, how = (a._replace(data=a.data[0]), b._replace(data=b.data[0])), (fast, sm_margin + EXT_MARGIN_SM())
    to = out[0], native.address(addend)
    native.kernels.gemm_by_depth(*operands, *to, groups.for_kernels(), *how, native.stream(out))
    return out
