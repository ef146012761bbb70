"""a @ b.T + bias, on FP8 or unquantized operands.

cuBLASLt does plain products. Our kernel does what it cannot: wait on or report to a gate, add to the output,
leave SMs free, and take block scales. An operand's block scales are [ceil(K / 128), rows] for blocks of 1 x 128,
or [ceil(K / 128), ceil(rows / 128)] for blocks of 128 x 128.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.ops import native
from distfp8.ops.library import operation
from distfp8.ops.plane import BLOCK, Plane, aligned
from distfp8.settings import EXT_MARGIN_SM

_NO_GATE = ((0, 0, 0, 0), False, 1, 0, 1)


class Gate(NamedTuple):
    """Ties a GEMM's rows, in chunks taken upwards from `first_chunk`, to the flags of a lease on peer memory.

    One that waits reads each chunk of `a` but the first only once it has arrived. One that does not reports each
    chunk of the output as it is written. `on_host(part, chunk)` does either for the reference.

    Only one that reports may have several `parts`. The output is then [parts, rows, columns / parts], with parts a
    multiple of 256 wide, and each is finished before the next.
    """

    lease: tuple[int, int, int, int]
    waits: bool
    rows_per_chunk: int
    first_chunk: int
    on_host: Callable[[int, int], None]
    parts: int = 1


def _block_rows(plane: Plane) -> int:
    assert plane.scale_inv is not None
    return 0 if plane.scale_inv.dim() < 2 else 1 if plane.scale_inv.shape[1] == len(plane.data) else BLOCK


def _unscaled(plane: Plane, rows: slice) -> tuple[Tensor, Tensor]:
    """The values with any block scales applied, and the one scale that is left."""
    data, scale_inv = plane
    assert scale_inv is not None
    if not (block_rows := _block_rows(plane)):
        return data[rows].float(), scale_inv
    scales = scale_inv.t().repeat_interleave(block_rows, 0)[: len(data)][rows].repeat_interleave(BLOCK, 1)
    return data[rows].float() * scales[:, : data.shape[1]], scale_inv.new_ones(())


def gemm_reference(
    out: Tensor, a: Plane, b: Plane, bias: Tensor | None = None, accumulate: bool = False, gate: Gate | None = None
) -> None:
    b_values, b_scale = _unscaled(b, slice(None))
    out = out.movedim(0, 1) if out.dim() == 3 else out[:, None]
    chunks, first = (1, 0) if gate is None else (len(out) // gate.rows_per_chunk, gate.first_chunk)
    for chunk in (*range(first, chunks), *range(first)):
        if gate is not None and gate.waits and chunk != first:
            gate.on_host(0, chunk)
        rows = slice(chunk * len(out) // chunks, (chunk + 1) * len(out) // chunks)
        a_values, a_scale = _unscaled(a, rows)
        # The two scales are not multiplied first, since their product may overflow when the result does not.
        product = (a_values @ b_values.t()).mul_(torch.minimum(a_scale, b_scale)).mul_(torch.maximum(a_scale, b_scale))
        product = (product if bias is None else product.add_(bias)).view(out[rows].shape)
        out[rows] = out[rows] + product.to(out.dtype) if accumulate else product
        if gate is not None and not gate.waits:
            for part in range(gate.parts):
                gate.on_host(part, chunk)


def has_kernel(tensor: Tensor) -> bool:
    """Whether our GEMM runs on this tensor's device."""
    return tensor.is_cuda and native.kernels is not None and _built_for(tensor.device)


@functools.cache
def _built_for(device: torch.device) -> bool:
    return native.capability(device) == (9, 0) and native.kernels.has_gemm(device.index)


def _operand(plane: Plane) -> tuple[Any, ...]:
    assert plane.scale_inv is not None and plane.scale_inv.is_contiguous()
    return native.matrix(plane.data), plane.scale_inv.data_ptr(), _block_rows(plane)


def gemm_kernel(
    out: Tensor,
    a: Plane,
    b: Plane,
    bias: Tensor | None = None,
    fast: bool = False,
    accumulate: bool = False,
    gate: Gate | None = None,
    sm_margin: int = 0,
) -> None:
    """The rows of `out` are aligned to 16 bytes."""
    bias = None if bias is None else bias.contiguous()
    options = (accumulate, fast, sm_margin + EXT_MARGIN_SM(), _NO_GATE if gate is None else (*gate[:4], gate.parts))
    first_part = native.matrix(out[0] if out.dim() == 3 else out)
    native.kernels.gemm(_operand(a), _operand(b), first_part, native.address(bias), *options, native.queue(out))


def _cublaslt(out: Tensor, a: Plane, b: Plane, bias: Tensor | None, fast: bool) -> None:
    assert a.scale_inv is not None and b.scale_inv is not None
    # Its epilogue takes an aligned bias, and none beside FP32 output.
    fused = out.dtype != torch.float32
    if bias is not None and (bias.data_ptr() % 16 or not bias.is_contiguous()):
        bias = bias.clone(memory_format=torch.contiguous_format)
    torch._scaled_mm(
        a.data, b.data.t(), a.scale_inv, b.scale_inv, bias if fused else None, None, out.dtype, fast, out=out
    )
    if bias is not None and not fused:
        out.add_(bias)


def widened(b: Plane, bias: Tensor | None) -> tuple[Plane, Tensor | None]:
    """With zeros added, so that the product's rows are aligned as the GPU's GEMMs need."""
    if not (padding := aligned(len(b.data)) - len(b.data)):
        return b, bias
    data = pad(b.data.view(torch.uint8), (0, 0, 0, padding)).view(b.data.dtype)
    scale_inv = pad(b.scale_inv, (0, padding)) if b.scale_inv is not None and _block_rows(b) == 1 else b.scale_inv
    return Plane(data, scale_inv), None if bias is None else pad(bias, (0, padding))


def gemm_into(
    out: Tensor,
    a: Plane,
    b: Plane,
    bias: Tensor | None = None,
    fast: bool = False,
    *,
    accumulate: bool = False,
    gate: Gate | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """`out` is contiguous and `bias` has its dtype. `fast` keeps FP8 sums in the tensor cores' short accumulator.

    A gate needs FP8 operands with `b` widened and, on a GPU, `has_kernel`.
    """
    if a.scale_inv is None:
        addend = bias if not accumulate else out if bias is None else out.add_(bias)
        return (
            torch.mm(a.data, b.data.t(), out=out)
            if addend is None
            else torch.addmm(addend, a.data, b.data.t(), out=out)
        )
    blocks = bool(_block_rows(a) or _block_rows(b))
    ours = has_kernel(out) and (gate is not None or accumulate or blocks or sm_margin > 0 or EXT_MARGIN_SM() > 0)
    library = not (accumulate or blocks) and native.has_fp8_cores(out)
    if not (a.data.numel() and out.dtype in native.TYPES and (ours or library)):
        gemm_reference(out, a, b, bias, accumulate, gate)
    elif (padded := widened(b, bias))[0] is not b:
        wide = pad(out, (0, len(padded[0].data) - len(b.data)))
        out.copy_(gemm_into(wide, a, *padded, fast, accumulate=accumulate, sm_margin=sm_margin)[:, : len(b.data)])
    elif ours:
        gemm_kernel(out, a, b, bias, fast, accumulate, gate, sm_margin)
    else:
        _cublaslt(out, a, b, bias, fast)
    return out


def plain_kernel(tensor: Tensor) -> str:
    """What computes an FP8 product with no gate on this tensor's device."""
    if has_kernel(tensor) and EXT_MARGIN_SM():
        return "distfp8's GEMM"
    return "cuBLASLt" if native.has_fp8_cores(tensor) else "PyTorch reference"


def _fake(a: Tensor, a_scale: Any, b: Tensor, b_scale: Any, bias: Any, dtype: torch.dtype, fast: bool) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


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
    return gemm_into(a.new_empty((len(a), len(b)), dtype=dtype), Plane(a, a_scale), Plane(b, b_scale), bias, fast)
