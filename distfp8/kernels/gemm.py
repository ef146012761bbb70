"""a @ b.T + bias + addend, on FP8 or unquantized operands.

On Hopper our kernel does what cuBLASLt cannot: wait on or report to a gate, add a matrix, leave SMs free, and take
block scales, which may have any strides. It also does the plain products on which it is as fast, since it costs the
host less. Elsewhere cuBLASLt does them all.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8 import _torch
from distfp8.kernels import native
from distfp8.kernels.matrix import ALIGNMENT, E4M3, QuantizedMatrix, aligned, dequantized, padded
from distfp8.settings import EXT_MARGIN_SM, notice
from userbuffers import plan
from userbuffers.peer.layout import Sends


class Gate(NamedTuple):
    """Ties a GEMM's rows, in chunks taken upwards from `first_chunk`, to the flags of a lease on peer memory.

    One that waits reads each chunk of `a` but the first only once it has arrived. One that does not reports each
    chunk of the output as it is written. `on_host(part, chunk)` does either for the reference.

    Only one that reports may have several `parts`. The output is then [parts, rows, columns / parts], with parts a
    multiple of 256 wide, and each is finished before the next.

    With `sends`, some of the kernel's blocks push them to the peers. With chunks of no rows, that is all.
    """

    lease: tuple[int, int, int, int]
    waits: bool = False
    rows_per_chunk: int = 0
    first_chunk: int = 0
    on_host: Callable[[int, int], None] = lambda _part, _chunk: None
    parts: int = 1
    sends: Sends | None = None


def _unscaled(matrix: QuantizedMatrix, rows: slice) -> tuple[Tensor, Tensor]:
    """The values with any block scales applied, and the one scale that is left."""
    data, scale_inv, height = matrix
    assert scale_inv is not None
    return (dequantized(data, scale_inv)[rows], scale_inv.new_ones(())) if height else (data[rows].float(), scale_inv)


def _by_rows(out: Tensor) -> Tensor:
    """As [rows, parts, columns / parts]."""
    return out.movedim(0, 1) if out.dim() == 3 else out[:, None]


def gemm_reference(
    out: Tensor,
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    gate: Gate | None = None,
) -> None:
    """Sums in FP32, and rounds once."""
    b_values, b_scale = _unscaled(b, slice(None))
    out, addend = _by_rows(out), None if addend is None else _by_rows(addend)
    chunks, first = (1, 0) if gate is None else (len(out) // gate.rows_per_chunk, gate.first_chunk)
    for chunk in (*range(first, chunks), *range(first)):
        if gate is not None and gate.waits and chunk != first:
            gate.on_host(0, chunk)
        rows = slice(chunk * len(out) // chunks, (chunk + 1) * len(out) // chunks)
        a_values, a_scale = _unscaled(a, rows)
        # The two scales are not multiplied first, since their product may overflow when the result does not.
        product = (a_values @ b_values.t()).mul_(torch.minimum(a_scale, b_scale)).mul_(torch.maximum(a_scale, b_scale))
        product = (product if bias is None else product.add_(bias)).view(out[rows].shape)
        out[rows] = product if addend is None else product.add_(addend[rows])
        if gate is not None and not gate.waits:
            for part in range(gate.parts):
                gate.on_host(part, chunk)


def has_kernel(tensor: Tensor) -> bool:
    """Whether our GEMM runs on this tensor's device."""
    return tensor.is_cuda and _built_for(tensor.get_device())


@functools.cache
def _built_for(index: int) -> bool:
    on_hopper = native.capability(torch.device("cuda", index)) == (9, 0)
    return on_hopper and native.has_kernels(index) and native.kernels.has_gemm(index)


@functools.lru_cache(maxsize=1024)
def ours_is_as_fast(m: int, n: int, k: int) -> bool:
    """As cuBLASLt, on a plain product. Ours works in waves of 66 tiles of 256 x 256, and in steps of 128 along K.

    With only a wave or two, cuBLASLt's other tile sizes fill the GPU better. That gains nothing where the product is
    over in the 20 µs that cuBLASLt costs the host.
    """
    tiles = ((m + 255) // 256) * ((n + 255) // 256)
    half_waves, steps = (tiles + 32) // 33, (k + 127) // 128
    return half_waves > 6 or half_waves * (steps + 4) <= 40


def gemm_kernel(
    out: Tensor,
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    bias: Tensor | None = None,
    fast: bool = False,
    addend: Tensor | None = None,
    gate: Gate | None = None,
    sm_margin: int = 0,
) -> None:
    """The rows of `out` and `addend` are aligned to 16 bytes. `sm_margin` includes the user's."""
    assert addend is None or (addend.dtype == out.dtype and addend.shape == out.shape and addend.is_contiguous())
    if bias is not None:
        assert bias.dtype == out.dtype
        bias = bias.contiguous()
    if gate is not None and out.dim() == 3:
        out = out[0]
    transfers, sending = (gate and gate.sends) or ((), (1, 0, 0, 0.0))
    lease = gate and (gate.lease, gate.waits, gate.rows_per_chunk, gate.first_chunk, gate.parts, sending)
    native.kernels.gemm(a, b, out, bias, addend, fast, sm_margin, lease, transfers, native.stream(out))


def unquantized_gemm(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, addend: Tensor | None) -> Tensor:
    """If `out` has another dtype than the operands, nothing is rounded to theirs."""
    if addend is None:
        addend = bias
    elif bias is not None:
        addend = torch.add(addend, bias, out=out)
    if out.dtype == a.dtype:
        return torch.mm(a, b.t(), out=out) if addend is None else torch.addmm(addend, a, b.t(), out=out)
    if out.dtype != torch.float32:
        return out.copy_(unquantized_gemm(torch.empty_like(out, dtype=torch.float32), a, b, None, addend))
    if addend is not None:
        addend = out.copy_(addend)
    if not (out.is_cuda and a.numel()):
        return unquantized_gemm(out, a.float(), b.float(), None, addend)
    if addend is None:
        return torch.mm(a, b.t(), out_dtype=out.dtype, out=out)
    return torch.addmm(out, a, b.t(), out_dtype=out.dtype, out=out)


@functools.cache
def _cublas_handle(index: int) -> int | None:
    """None if our launcher cannot reach the cuBLASLt that torch has loaded."""
    major = str(torch.version.cuda).partition(".")[0]
    if not (native.has_kernels(index) and native.kernels.find_cublas(f"libcublasLt.so.{major}")):
        return None
    with torch.cuda.device(index):
        return torch.cuda.current_blas_handle()


@functools.lru_cache(maxsize=1024)
def _library_gemm(handle: int, *problem: Any) -> Any:
    return native.kernels.LibraryGemm(handle, *problem)


def gemm_library(
    out: Tensor,
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    bias: Tensor | None = None,
    fast: bool = False,
    addend: Tensor | None = None,
) -> None:
    """By cuBLAS. The rows of `out` are aligned to 16 bytes. PyTorch chooses an algorithm at every call, and so costs
    the host several launches. It gets only what cuBLASLt cannot do in one."""
    index, fits = out.get_device(), bias is None or (bias.is_contiguous() and bias.data_ptr() % 16 == 0)
    alone = addend is None and (bias is None or out.dtype != torch.float32) and not (a.block_height or b.block_height)
    if not (alone and fits and (handle := _cublas_handle(index))):
        return plan.call(_by_pytorch, out, a, b, bias, fast, addend)
    layouts = [(0, native.TYPES[each.dtype], *each.shape, each.stride(0)) for each in (a.data, b.data, out)]
    chosen = _library_gemm(handle, *layouts, bias is not None, fast, index)
    workspace = out.new_empty(nbytes, dtype=torch.uint8) if (nbytes := chosen.workspace_bytes()) else None
    native.kernels.gemm_by_library(chosen, a, b, *map(native.address, (out, bias, workspace)), native.stream(out))


def _by_pytorch(
    out: Tensor, a: QuantizedMatrix, b: QuantizedMatrix, bias: Tensor | None, fast: bool, addend: Tensor | None
) -> None:
    assert a.scale_inv is not None and b.scale_inv is not None
    if a.block_height or b.block_height:
        notice("our block-scaled GEMM needs a Hopper GPU and a build for it, so these products run in BF16, slowly.")
        # BF16 holds each value exactly if its scale is a power of two.
        values = dequantized(a.data, a.scale_inv).bfloat16(), dequantized(b.data, b.scale_inv).bfloat16()
        unquantized_gemm(out, *values, bias, addend)
        return
    # cuBLASLt's epilogue takes an aligned bias, and none beside FP32 output.
    fused = out.dtype != torch.float32
    if bias is not None and (bias.data_ptr() % 16 or not bias.is_contiguous()):
        bias = bias.clone(memory_format=torch.contiguous_format)
    product = out if addend is None else torch.empty_like(out)
    _torch.scaled_mm(
        a.data, b.data.t(), a.scale_inv, b.scale_inv, bias if fused else None, None, out.dtype, fast, out=product
    )
    if bias is not None and not fused:
        product.add_(bias)
    if addend is not None:
        torch.add(addend, product, out=out)


def _widened(b: QuantizedMatrix, bias: Tensor | None) -> tuple[QuantizedMatrix, Tensor | None]:
    data, scale_inv, height = b
    if (rows := aligned(len(data))) == len(data):
        return b, bias
    if scale_inv is not None and height == 1:
        scale_inv = padded(scale_inv, len(scale_inv), rows)
    wide = QuantizedMatrix(padded(data, rows, data.shape[1]), scale_inv, height)
    return wide, None if bias is None else padded(bias, rows)


def gemm_into(
    out: Tensor,
    a: QuantizedMatrix,
    b: QuantizedMatrix,
    bias: Tensor | None = None,
    fast: bool = False,
    addend: Tensor | None = None,
    gate: Gate | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """`out` is contiguous and `bias` has its dtype. `fast` keeps FP8 sums in the tensor cores' short accumulator.

    `addend` is a contiguous matrix of the shape and dtype of `out`, and may be `out` itself.
    A gate needs FP8 operands with `b` widened and, on a GPU, `has_kernel`.
    """
    (m, k), n = a.data.shape, b.data.shape[0]
    if a.scale_inv is None or b.scale_inv is None:
        plan.call(unquantized_gemm, out, a.data, b.data, bias, addend)
    elif not (native.has_fp8_cores(out) and m and n and k and out.dtype in native.TYPES):
        plan.call(gemm_reference, out, a, b, bias, addend, gate)
    elif n % ALIGNMENT or out.data_ptr() % 16 or (addend is not None and addend.data_ptr() % 16):
        assert gate is None
        wide = out.new_empty((m, aligned(n)))
        if addend is not None:
            wide[:, :n] = addend
        gemm_into(wide, a, *_widened(b, bias), fast, None if addend is None else wide, None, sm_margin)
        out.copy_(wide[:, :n])
    elif has_kernel(out) and (
        (sm_margin := sm_margin + EXT_MARGIN_SM())
        or ours_is_as_fast(m, n, k)
        or gate is not None
        or addend is not None
        or a.block_height
        or b.block_height
    ):
        gemm_kernel(out, a, b, bias, fast, addend, gate, sm_margin)
    else:
        gemm_library(out, a, b, bias, fast, addend)
    return out


class Product(NamedTuple):
    """a @ b.T + bias, for any a."""

    b: QuantizedMatrix
    bias: Tensor | None
    dtype: torch.dtype  # of the result
    fast: bool
    gate: Gate | None = None  # for one that is computed just once, in a single GEMM

    def empty(self, rows: int) -> Tensor:
        return self.b.data.new_empty((rows, self.b.data.shape[0]), dtype=self.dtype)

    def of(
        self, a: QuantizedMatrix, out: Tensor | None = None, addend: Tensor | None = None, sm_margin: int = 0
    ) -> Tensor:
        out = self.empty(a.data.shape[0]) if out is None else out
        return gemm_into(out, a, self.b, self.bias, self.fast, addend, self.gate, sm_margin)

    def can_send(self) -> bool:
        """Whether our kernel would compute it, as it is."""
        (n, k), in_fp8 = self.b.data.shape, self.b.data.dtype == E4M3 and self.dtype in native.TYPES
        return in_fp8 and n * k > 0 and n % ALIGNMENT == 0 and has_kernel(self.b.data)

    def features(self, part: slice) -> "Product":
        return Product(self.b.part(part), None if self.bias is None else self.bias[part], *self[2:])

    def without_bias(self) -> "Product":
        return Product(self.b, None, *self[2:])

    def widened(self) -> "Product":
        """With zeros added, so that the result's rows are aligned as the GPU's GEMMs need."""
        return Product(*_widened(self.b, self.bias), self.dtype, self.fast, self.gate)

    def trimmed(self, out: Tensor) -> Tensor:
        """Undoes `widened`."""
        return out[:, : len(self.b.data)].contiguous()


def plain_kernel(tensor: Tensor) -> str:
    """What computes a per-tensor FP8 product with no gate or addend on this tensor's device."""
    if has_kernel(tensor):
        return "distfp8's GEMM" if EXT_MARGIN_SM() else "distfp8's GEMM or cuBLASLt, by shape"
    return "cuBLASLt" if native.has_fp8_cores(tensor) else "PyTorch reference"
