"""Casting a matrix to FP8, as operands for products along its rows and along its columns.

`quantize_rows` gives E4M3 with a scale for each row. Those are powers of two, so a second round trip changes nothing.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from distfp8.kernels import native
from distfp8.kernels.activation import in_kernels, is_gated
from distfp8.kernels.matrix import (
    ALIGNMENT,
    BLOCK,
    E4M3,
    QuantizedMatrix,
    aligned,
    blocks_in,
    current_scale,
    padded,
    to_fp8,
)
from distfp8.kernels.norm import empty_statistics
from distfp8.kernels.quantizer import (
    COLUMNWISE,
    ROWWISE,
    Activate,
    ActivateBackward,
    Cast,
    Dequantize,
    Normalize,
    Prologue,
    Quantizer,
    Wanted,
    casting,
    empty_cast,
    height_of,
    launch,
    measuring,
    prologue_reference,
    written,
)
from userbuffers import plan


def amax_reference(x: Tensor, prologue: Prologue = None) -> Tensor:
    if not (values := prologue_reference(x, prologue)[0]).numel():
        return x.new_zeros((), dtype=torch.float32)
    return values.abs().amax().float().nan_to_num(nan=torch.inf, posinf=torch.inf)


def _is_known(prologue: Prologue) -> bool:
    """To the kernel."""
    return not isinstance(prologue, Activate | ActivateBackward) or in_kernels(prologue.activation)


def amax(x: Tensor, prologue: Prologue = None) -> Tensor:
    """max |x|. NaN counts as +Inf, which a MAX collective cannot drop."""
    if not (native.runs_kernels(x) and _is_known(prologue)):
        return plan.produce(lambda: x.new_empty((), dtype=torch.float32), amax_reference, x, prologue)
    result = x.new_empty((), dtype=torch.float32)
    unknown = type(prologue) is Normalize and prologue.statistics is None
    launch(x, prologue, *measuring(result), empty_statistics(x, prologue.bias) if unknown else None)  # type: ignore[union-attr]
    return result


def _padded(data: Tensor) -> Tensor:
    return padded(data, len(data), aligned(data.shape[1])).clone(memory_format=torch.contiguous_format)


def _in_blocks(x: Tensor, quantizer: Quantizer) -> QuantizedMatrix:
    (rows, columns), height = x.shape, quantizer.block_height
    whole = pad(x.float(), (0, -columns % BLOCK, 0, -rows % height))
    blocks = whole.reshape(blocks_in(rows, height), height, blocks_in(columns), BLOCK)
    largest = blocks.abs().amax((1, 3), keepdim=True)
    scale = current_scale(largest.clamp(min=quantizer.epsilon), quantizer.dtype, quantizer.power_of_two)
    data = to_fp8(blocks, scale, quantizer.dtype).reshape(whole.shape)[:rows, :columns]
    scale_inv = scale[:, 0, :, 0].reciprocal().t().clone(memory_format=torch.contiguous_format)
    return QuantizedMatrix(_padded(data), scale_inv, height)


def _matrices(x: Tensor, quantizer: Quantizer, wanted: Wanted) -> list[QuantizedMatrix | None]:
    sides = wanted.rowwise, wanted.columnwise
    if quantizer.block_height:
        return [_in_blocks(each, quantizer) if asked else None for each, asked in zip((x, x.t()), sides)]
    if (scale_inv := quantizer.scale_inv) is None:
        if (scale := quantizer.scale) is None:
            largest = amax_reference(x) if quantizer.amax is None else quantizer.amax
            scale = current_scale(largest.clamp(min=quantizer.epsilon), quantizer.dtype, quantizer.power_of_two)
        scale_inv = scale.reciprocal()
    # This can be an ulp from the scale, but it is all that a second cast knows, and the two must round ties alike.
    data = to_fp8(x, scale_inv.reciprocal(), quantizer.dtype)
    return [
        QuantizedMatrix(_padded(each), scale_inv) if asked else None for each, asked in zip((data, data.t()), sides)
    ]


def quantize_reference(x: Tensor, quantizer: Quantizer, prologue: Prologue = None, wanted: Wanted = ROWWISE) -> Cast:
    values, statistics = prologue_reference(x, prologue)
    if quantizer.record is not None:
        torch.maximum(quantizer.record, amax_reference(values), out=quantizer.record)
    (rowwise, columnwise), activation = _matrices(values, quantizer, wanted), None
    if wanted.activation is not None:
        assert type(prologue) is ActivateBackward
        activated = prologue_reference(x, Activate(prologue.activation))[0]
        activation = _matrices(activated, wanted.activation, COLUMNWISE)[1]
    sums = values.sum(0, dtype=torch.float32) if wanted.sums else None
    return Cast(rowwise, columnwise, sums, statistics, activation)


def _takes_one_read(x: Tensor, quantizer: Quantizer, prologue: Prologue, wanted: Wanted) -> bool:
    """Whether a tile of the input makes whole tiles of all that is wanted."""
    if type(prologue) is not ActivateBackward or not _is_known(prologue):
        return _is_known(prologue)
    blocked = bool(quantizer.block_height)
    if wanted.activation is not None and bool(wanted.activation.block_height) != blocked:
        return False
    return not is_gated(prologue.activation) or x.shape[1] // 2 % (BLOCK if blocked else ALIGNMENT) == 0


def quantize(x: Tensor, quantizer: Quantizer, prologue: Prologue = None, wanted: Wanted = ROWWISE) -> Cast:
    """Finite values saturate; Inf and NaN become NaN."""
    rows, columns = height_of(x.shape[0], prologue), x.shape[1]

    def empty() -> Cast:
        return empty_cast(x, rows, columns, quantizer, prologue, wanted)

    if not native.runs_kernels(x):
        return plan.produce(empty, quantize_reference, x, quantizer, prologue, wanted)
    if _takes_one_read(x, quantizer, prologue, wanted):
        cast = empty()
        launch(x, prologue, *casting(cast, rows, quantizer, wanted), cast.statistics)
        return cast
    cast = quantize(written(x.float(), prologue)[0], quantizer, None, wanted._replace(activation=None))
    if wanted.activation is None:
        return cast
    assert type(prologue) is ActivateBackward
    activated = quantize(x, wanted.activation, Activate(prologue.activation), COLUMNWISE)
    return cast._replace(activation=activated.columnwise)


def transpose(matrix: QuantizedMatrix, columns: int) -> QuantizedMatrix:
    """The same values as an operand along the other dimension. `columns` is the length of a row without padding.

    Blocks of 1 x 128 are cast again. Where their scales are powers of two, that rounds only what underflows.
    """
    data, scale_inv, height = matrix.data[:, :columns], matrix.scale_inv, matrix.block_height
    if scale_inv is None:
        return QuantizedMatrix(data.t())
    if height == 1:
        return quantize(data, Quantizer(data.dtype, 1, power_of_two=True), Dequantize(scale_inv), COLUMNWISE).only()
    scale_inv = scale_inv.t().contiguous() if height else scale_inv
    if not native.runs_kernels(data):
        return QuantizedMatrix(padded(data.t(), columns, aligned(data.shape[0])), scale_inv, height)
    out = data.new_empty(columns, aligned(len(data)))
    native.kernels.transpose(data, out.data_ptr(), native.stream(data))
    return QuantizedMatrix(out, scale_inv, height)


def quantize_rows_reference(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = current_scale(x.abs().amax(1).float(), E4M3, power_of_two=True)
    return to_fp8(x, scale[:, None], E4M3), scale.reciprocal()


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values and each row's scale_inv. `x` is not empty. Inf and NaN become NaN."""

    def empty() -> tuple[Tensor, Tensor]:
        return x.new_empty(x.shape, dtype=E4M3), x.new_empty(len(x), dtype=torch.float32)

    if not native.runs_kernels(x):
        return plan.produce(empty, quantize_rows_reference, x.contiguous())
    x, (data, scale_inv) = native.with_dense_rows(x), empty()
    native.kernels.quantize_rows(x, data.data_ptr(), scale_inv.data_ptr(), native.stream(x))
    return data, scale_inv


def dequantize_rows_reference(data: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> Tensor:
    largest = min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return (data.float() * scale_inv[:, None]).clamp_(-largest, largest).to(dtype)


def dequantize_rows(data: Tensor, scale_inv: Tensor, dtype: torch.dtype) -> Tensor:
    """A value that was rounded up past the dtype's range saturates."""
    out = data.new_empty(data.shape, dtype=dtype)
    if not native.runs_kernels(out):
        return plan.produce(lambda: out, dequantize_rows_reference, data, scale_inv, dtype)
    target = (torch.finfo(dtype).max, out.data_ptr(), native.TYPES[dtype])
    native.kernels.dequantize_rows(data, scale_inv.data_ptr(), *target, native.stream(out))
    return out
