"""Casts for the grouped GEMM: of groups' rows, and of a matrix for each group.

| operand | data | with one scale each | with blocks |
|---|---|---|---|
| rows | as any matrix's | one for all groups | 1 x 128 |
| columns | [tiles, width, 128], padded with zeros | one for all groups | [tiles, width / block_height] |
| layers | [groups, rows, columns] | [groups] | [groups, ...] |

Unquantized columns are the rows' transposed view.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, float32

from distfp8.kernels import native
from distfp8.kernels.groups import Groups
from distfp8.kernels.matrix import BLOCK, QuantizedMatrix, aligned, blocks_in, dequantized
from distfp8.kernels.quantize import amax_reference, quantize_reference
from distfp8.kernels.quantizer import (
    COLUMNWISE,
    NO_TARGET,
    Cast,
    CastJob,
    CastTarget,
    Quantizer,
    Wanted,
    measuring,
    target_of,
)
from distfp8.kernels.routes import rows_for_kernels, take_reference, take_rows
from userbuffers import plan

Launch = Callable[[CastJob, CastTarget], None]
Layers = Tensor | Sequence[Tensor]


def _empty_columns(like: Tensor, width: int, groups: Groups, quantizer: Quantizer, scale_inv: Any) -> QuantizedMatrix:
    if height := quantizer.block_height:
        scale_inv = like.new_empty(groups.most_tiles, blocks_in(width, height), dtype=float32)
    return QuantizedMatrix(like.new_empty(groups.most_tiles, width, BLOCK, dtype=quantizer.dtype), scale_inv, height)


def empty_cast(like: Tensor, width: int, groups: Groups, quantizer: Quantizer, wanted: Wanted, inner: int = 0) -> Cast:
    """`inner` is the width of a wanted activation."""
    height, scale_inv, again, rows = quantizer.block_height, quantizer.scale_inv, wanted.activation, None
    if scale_inv is None and not height:
        scale_inv = like.new_empty((), dtype=float32)
    if wanted.rowwise:
        assert height != BLOCK
        scales = like.new_empty(blocks_in(width), groups.rows, dtype=float32) if height else scale_inv
        rows = QuantizedMatrix(like.new_empty(groups.rows, aligned(width), dtype=quantizer.dtype), scales, height)
    return Cast(
        rows,
        _empty_columns(like, width, groups, quantizer, scale_inv) if wanted.columnwise else None,
        like.new_empty(groups.size, width, dtype=float32) if wanted.sums else None,
        None,
        None if again is None else _empty_columns(like, inner, groups, again, again.scale_inv),
    )


def run(launch: Launch, cast: Cast, groups: Groups, quantizer: Quantizer, wanted: Wanted) -> Cast:
    """Has a kernel write `cast`."""
    partial_sums = None if cast.sums is None else cast.sums.new_empty(groups.most_tiles, cast.sums.shape[1])
    job = target_of(quantizer, cast.rowwise, cast.columnwise), quantizer.record, cast.sums, partial_sums
    launch(job, NO_TARGET if wanted.activation is None else target_of(wanted.activation, None, cast.activation))
    return cast


def measure(launch: Launch, like: Tensor) -> Tensor:
    launch(*measuring(largest := like.new_empty((), dtype=float32)))
    return largest


def _by_tile(columns: Tensor) -> Tensor:
    return columns.unflatten(1, (-1, BLOCK)).transpose(0, 1).contiguous()


def sums_reference(x: Tensor, groups: Groups) -> Tensor:
    return torch.stack([x[span].sum(0, dtype=torch.promote_types(x.dtype, float32)) for span in groups.spans()])


def sums_of_groups(x: Tensor, groups: Groups) -> Tensor:
    """Of each column, in FP32 at least. The kernel is a cast that writes nothing else."""
    if native.runs_kernels(x):
        quantizer = Quantizer(block_height=1)
        return quantize_groups(x, groups, quantizer, Wanted(rowwise=False, sums=True)).sums  # type: ignore[return-value]
    dtype = torch.promote_types(x.dtype, float32)
    return plan.produce(lambda: x.new_empty(groups.size, x.shape[1], dtype=dtype), sums_reference, x, groups)


def quantize_groups_reference(x: Tensor, groups: Groups, quantizer: Quantizer, wanted: Wanted) -> Cast:
    rows = quantize_reference(groups.zeroed_outside(x), quantizer).rowwise if wanted.rowwise else None
    columns = None
    if wanted.columnwise:
        columns = quantize_reference(take_reference(x, groups.places()), quantizer, None, COLUMNWISE).only()
        columns = columns._replace(data=_by_tile(columns.data))
    return Cast(rows, columns, sums_reference(x, groups) if wanted.sums else None)


def _plain(x: Tensor, groups: Groups) -> Launch:
    x = native.with_dense_rows(x)
    return lambda job, _: native.kernels.quantize_groups(x, groups.for_kernels(), job, native.stream(x))


def amax_of_groups(x: Tensor, groups: Groups) -> Tensor:
    if native.runs_kernels(x):
        return measure(_plain(x, groups), x)
    empty = lambda: x.new_empty((), dtype=float32)  # noqa: E731
    return plan.produce(empty, lambda x, groups: amax_reference(groups.zeroed_outside(x)), x, groups)


def quantize_groups(x: Tensor, groups: Groups, quantizer: Quantizer, wanted: Wanted) -> Cast:
    """As `quantize`, with sums for each group."""

    def empty() -> Cast:
        return empty_cast(x, x.shape[1], groups, quantizer, wanted)

    if not native.runs_kernels(x):
        return plan.produce(empty, quantize_groups_reference, x, groups, quantizer, wanted)
    return run(_plain(x, groups), empty(), groups, quantizer, wanted)


def take_columns_reference(
    source: QuantizedMatrix, width: int, index: Tensor | None, groups: Groups, again: Any
) -> Any:
    places = groups.places()
    places = places if index is None else take_reference(index, places, -1)
    if source.block_height:
        assert source.scale_inv is not None
        values = take_reference(dequantized(source.data[:, :width], source.scale_inv), places)
        columns = quantize_reference(values, again, None, COLUMNWISE).only()
        return columns._replace(data=_by_tile(columns.data))
    return source._replace(data=_by_tile(take_reference(source.data[:, :width], places).t()).view(source.data.dtype))


def take_columns(
    source: QuantizedMatrix, width: int, index: Tensor | None, groups: Groups, block_height: int = 1
) -> QuantizedMatrix:
    """The columns of `take_rows`, or without an index of the source's own rows. Blocks are cast again, in this height.
    Where their scales are powers of two, that rounds only what underflows."""
    data, scale_inv, height = source
    if scale_inv is None:
        return QuantizedMatrix((source if index is None else take_rows(source, index, groups)).data.t())
    again = Quantizer(data.dtype, height and block_height, power_of_two=True)

    def empty() -> QuantizedMatrix:
        return _empty_columns(data, width, groups, again, scale_inv)

    if not native.runs_kernels(data):
        return plan.produce(empty, take_columns_reference, source, width, index, groups, again)
    out: Any = empty()
    rows = data[:, :width], rows_for_kernels(source), native.address(index), groups.for_kernels()
    to = out.data.data_ptr(), out.scale_inv.data_ptr(), again.block_height
    native.kernels.take_columns(*rows, *to, native.stream(data))
    return out


def quantize_layers_reference(layers: Layers, quantizer: Quantizer, wanted: Wanted) -> Cast:
    scales: Any = [None] * len(layers) if quantizer.scale_inv is None else quantizer.scale_inv
    casts = [quantize_reference(x, quantizer.again(scale), None, wanted) for x, scale in zip(layers, scales)]

    def stacked(sides: Any) -> QuantizedMatrix | None:
        if sides[0] is None:
            return None
        data, scales, heights = zip(*sides)
        return QuantizedMatrix(torch.stack(data), torch.stack(scales), heights[0])

    return Cast(stacked([each.rowwise for each in casts]), stacked([each.columnwise for each in casts]))


def quantize_layers(layers: Layers, quantizer: Quantizer, wanted: Wanted) -> Cast:
    """Equal matrices, each by its own amax or under its own entry of the quantizer's `scale_inv`."""
    first, count, height = layers[0], len(layers), quantizer.block_height

    def empty() -> Cast:
        whole = first.new_empty(count, dtype=float32) if quantizer.scale_inv is None else quantizer.scale_inv

        def side(rows: int, columns: int) -> QuantizedMatrix:
            scales = whole.new_empty(count, blocks_in(columns), blocks_in(rows, height)) if height else whole
            return QuantizedMatrix(
                first.new_empty(count, rows, aligned(columns), dtype=quantizer.dtype), scales, height
            )

        rows, columns = first.shape
        return Cast(side(rows, columns) if wanted.rowwise else None, side(columns, rows) if wanted.columnwise else None)

    if not native.runs_kernels(first):
        return plan.produce(empty, quantize_layers_reference, layers, quantizer, wanted)
    dense, cast = [each.contiguous() for each in layers], empty()
    job = target_of(quantizer, cast.rowwise, cast.columnwise), None, None, None
    native.kernels.quantize_layers(dense[0], [each.data_ptr() for each in dense], job, native.stream(first))
    return cast
