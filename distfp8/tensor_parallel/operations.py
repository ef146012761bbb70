"""Each schedule as one operation that checks with its peers and finishes its own communication.

An operand is two arguments: its data and its scale_inv, which is None outside FP8. A result that was not
asked for is empty.
"""

from typing import Any

import torch
from torch import Tensor

from distfp8.ops.library import operation
from distfp8.ops.quantize import Plane, transpose
from distfp8.tensor_parallel.schedules import Product, gather_then_multiply, multiply_then_reduce, uses_ring
from userbuffers.collectives import start_all_gather, start_reduce_scatter
from userbuffers.workspace import Workspace


def _agreed(group: int, name: str, data: Tensor, *details: object) -> Workspace:
    workspace = Workspace.from_handle(group)
    workspace.agree(f"{len(data)} tokens of {list(data.shape[1:])} {data.dtype} for {name} {details}")
    return workspace


def _size(group: int) -> int:
    return Workspace.from_handle(group).size


def _matrix(like: Tensor, wanted: Tensor | None, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    return like.new_empty(0 if wanted is None else (rows, columns), dtype=dtype)


@operation(lambda shard, group: shard.new_empty(_size(group) * shard.shape[0], *shard.shape[1:]))
def all_gather(shard: Tensor, group: int) -> Tensor:
    return start_all_gather(shard, _agreed(group, "all-gather", shard)).wait()


@operation(lambda partial, group: partial.new_empty(partial.shape[0] // _size(group), *partial.shape[1:]))
def reduce_scatter(partial: Tensor, group: int) -> Tensor:
    return start_reduce_scatter(partial, _agreed(group, "reduce-scatter", partial)).wait()


def _fake_gather(
    a: Tensor, _a: Any, b: Tensor, _b: Any, bias: Any, dtype: torch.dtype, fast: bool, group: int, _: Any
) -> Tensor:
    return a.new_empty((_size(group) * a.shape[0], b.shape[0]), dtype=dtype)


@operation(_fake_gather)
def gather_gemm(
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
    group: int,
    overlap: bool | None,
) -> Tensor:
    """The forward of a column layer under sequence parallelism."""
    ring = uses_ring(overlap, a, len(a))
    workspace = _agreed(group, "all-gather + GEMM", a, ring)
    return gather_then_multiply(Plane(a, a_scale), Product(Plane(b, b_scale), bias, dtype, fast), workspace, ring)[0]


def _fake_reduce(
    a: Tensor, _a: Any, b: Tensor, _b: Any, bias: Any, dtype: torch.dtype, fast: bool, group: int, _: Any, scatter: bool
) -> Tensor:
    return a.new_empty((a.shape[0] // (_size(group) if scatter else 1), b.shape[0]), dtype=dtype)


@operation(_fake_reduce)
def gemm_reduce(
    a: Tensor,
    a_scale: Tensor | None,
    b: Tensor,
    b_scale: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
    group: int,
    overlap: bool | None,
    scatter: bool,
) -> Tensor:
    """The forward of a row layer."""
    name = "GEMM + reduce-scatter" if scatter else "GEMM + all-reduce"
    workspace = _agreed(group, name, a, len(b), dtype, overlap)
    product = Product(Plane(b, b_scale), None, dtype, fast)
    out = multiply_then_reduce(Plane(a, a_scale), product, workspace, scatter, overlap).wait()
    return out if bias is None else out.add_(bias)


def _fake_row_backward(
    dy: Tensor, _dy: Any, w: Any, _w: Any, x: Any, _x: Any, shape: list[int], dtypes: Any, *rest: Any
) -> tuple[Tensor, Tensor]:
    weight_dtype, _, group, _ = rest
    return _matrix(dy, w, dtypes, _size(group) * dy.shape[0], shape[1]), _matrix(dy, x, weight_dtype, *shape)


@operation(_fake_row_backward)
def row_backward(
    dy_rows: Tensor,
    dy_scale: Tensor | None,
    w_columns: Tensor | None,
    w_scale: Tensor | None,
    x_columns: Tensor | None,
    x_scale: Tensor | None,
    weight_shape: list[int],
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    fast: list[bool],
    group: int,
    overlap: bool | None,
) -> tuple[Tensor, Tensor]:
    """dx and dw of a row layer under sequence parallelism. The gradient's shards are gathered once, for both."""
    ring = w_columns is not None and uses_ring(overlap, dy_rows, len(dy_rows))
    workspace = _agreed(group, "a row layer's backward", dy_rows, ring)
    if w_columns is None:
        dx, dy_full = dy_rows.new_empty(0, dtype=dtype), start_all_gather(dy_rows, workspace).wait()
    else:
        product = Product(Plane(w_columns, w_scale), None, dtype, fast[0])
        dx, dy_full = gather_then_multiply(Plane(dy_rows, dy_scale), product, workspace, ring)
    if x_columns is None:
        return dx, dx.new_empty(0, dtype=weight_dtype)
    dy_columns = transpose(Plane(dy_full, dy_scale), weight_shape[0])
    return dx, Product(Plane(x_columns, x_scale), None, weight_dtype, fast[1]).of(dy_columns)


def _fake_column_backward(
    dy: Tensor, dy_columns: Any, _dy: Any, w: Any, _w: Any, x: Any, _x: Any, shape: list[int], *rest: Any
) -> tuple[Tensor, Tensor]:
    dtype, weight_dtype, _, group, scatter = rest[:5]
    rows = dy.shape[0] // (_size(group) if scatter else 1)
    return _matrix(dy, w, dtype, rows, shape[1]), _matrix(dy, x, weight_dtype, *shape)


@operation(_fake_column_backward)
def column_backward(
    dy_rows: Tensor,
    dy_columns: Tensor,
    dy_scale: Tensor | None,
    w_columns: Tensor | None,
    w_scale: Tensor | None,
    x: Tensor | None,
    x_scale: Tensor | None,
    weight_shape: list[int],
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    fast: list[bool],
    group: int,
    sequence_parallel: bool,
    overlap: bool | None,
    gather_beside_dgrad: bool,
    reduce_beside_wgrad: bool,
) -> tuple[Tensor, Tensor]:
    """dx and dw of a column layer. Under sequence parallelism `x` is this rank's rows; otherwise it is columns."""
    wanted = (w_columns is not None, sequence_parallel and x is not None)
    workspace = _agreed(group, "a column layer's backward", dy_rows, *wanted, overlap)
    dx, dw = dy_rows.new_empty(0, dtype=dtype), dy_rows.new_empty(0, dtype=weight_dtype)
    gathering = start_all_gather(x, workspace) if sequence_parallel and x is not None else None
    if gathering and not gather_beside_dgrad:
        gathering.wait()
    reducing = None
    if w_columns is not None:
        product = Product(Plane(w_columns, w_scale), None, dtype, fast[0])
        reducing = multiply_then_reduce(Plane(dy_rows, dy_scale), product, workspace, sequence_parallel, overlap)
        if not reduce_beside_wgrad:
            reducing.wait()
    if x is not None:
        x_columns = transpose(Plane(gathering.wait(), x_scale), weight_shape[1]) if gathering else Plane(x, x_scale)
        dw = Product(x_columns, None, weight_dtype, fast[1]).of(Plane(dy_columns, dy_scale))
    return reducing.wait() if reducing else dx, dw
