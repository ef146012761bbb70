"""Each schedule as one operation that checks with its peers and finishes its own communication.

An operand is two arguments: its data and its scale_inv, which is None outside FP8. `layer` is the linear's handle,
and `name` the layer's in `ub_cfgs`. `inner` is the input's shape between its first and last dimensions, for the ranks
to compare. A result that was not asked for is None.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import userbuffers
from distfp8.kernels.gemm import gemm_into
from distfp8.kernels.library import operation
from distfp8.kernels.matrix import QuantizedMatrix, aligned, blocks_in
from distfp8.kernels.quantize import transpose
from distfp8.quantization.agreement import linears
from distfp8.tensor_parallel.choosing import ALL_REDUCE, GATHER, SCATTER, Site, choose
from distfp8.tensor_parallel.methods import BULK, OverlapMethod
from distfp8.tensor_parallel.schedules import Product, gather_then_multiply, gathered_scales, multiply_then_scatter
from userbuffers.collectives import start_all_reduce, start_sharing
from userbuffers.peer.layout import Push
from userbuffers.transports import AT_ONCE, BESIDE, Pending, Transport
from userbuffers.workspace import Workspace


def _size(group: int) -> int:
    return Workspace.from_handle(group).size


def _matrix(like: Tensor, wanted: Tensor | None, dtype: torch.dtype, rows: int, columns: int) -> Tensor | None:
    return None if wanted is None else like.new_empty((rows, columns), dtype=dtype)


def _site(
    kind: str, name: str, a: Tensor, product: Product, size: int, overlap: bool | None, bulk: bool | None = False
) -> Site:
    """The ranks of an all-gather or a reduction hold weights of one shape."""
    tokens, (features, depth) = len(a) // size if kind == SCATTER else len(a), product.b.data.shape
    return Site(
        kind, name, tokens, (features, depth), a.dtype, product.dtype, product.fast, overlap, bulk, product.b.in_blocks
    )


def _laid_out(inner: Sequence[int]) -> str:
    return f" as [*, {', '.join(map(str, inner))}]" if inner else ""


def _agree_without_dx(
    workspace: Workspace, layer: Tensor, weight_shape: list[int], gathered: QuantizedMatrix | None
) -> None:
    doing = f"a backward with no gradient for the input{_gathering(gathered)} for a {weight_shape} weight"
    linears(workspace).agree(int(layer), doing)


def _gathering(shard: QuantizedMatrix | None) -> str:
    if shard is None:
        return ""
    return f", gathering {len(shard.data)} tokens of {shard.data.dtype}{' in blocks' * shard.in_blocks}"


def _reduced(
    a: QuantizedMatrix, product: Product, transport: Transport, method: OverlapMethod, scatter: bool
) -> Pending[Tensor]:
    if scatter:
        return multiply_then_scatter(a, product, transport, method)
    return start_all_reduce(product._replace(bias=None).of(a), transport, method.push, product.bias, method.fp8_wire)


def _start_gather(
    shard: QuantizedMatrix, transport: Transport, how: Push, read: Callable[[QuantizedMatrix], Tensor]
) -> Pending[Tensor]:
    scale_inv = gathered_scales(shard, transport)
    return start_sharing(
        shard.data, transport, how, lambda slots: read(QuantizedMatrix(slots.flatten(0, 1), scale_inv))
    )


@operation(lambda shard, group: shard.new_empty(_size(group) * shard.shape[0], *shard.shape[1:]))
def all_gather(shard: Tensor, group: int) -> Tensor:
    return userbuffers.all_gather(shard, Workspace.from_handle(group).group)


@operation(lambda partial, group: partial.new_empty(partial.shape[0] // _size(group), *partial.shape[1:]))
def reduce_scatter(partial: Tensor, group: int) -> Tensor:
    return userbuffers.reduce_scatter(partial, Workspace.from_handle(group).group)


def _fake_gather(
    a: Tensor, _a: Any, b: Tensor, _b: Any, bias: Any, dtype: torch.dtype, fast: bool, group: int, *_: Any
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
    layer: Tensor,
    name: str,
    overlap: bool | None,
    inner: Sequence[int],
) -> Tensor:
    """The forward of a column layer under sequence parallelism."""
    workspace, product = Workspace.from_handle(group), Product(QuantizedMatrix(b, b_scale), bias, dtype, fast)

    def run(method: OverlapMethod) -> Tensor:
        return gather_then_multiply(QuantizedMatrix(a, a_scale), product, workspace.transport(a.device), method)

    site = _site(GATHER, f"{name}_fprop", a, product, workspace.size, overlap)
    return run(choose(site, workspace, a, int(layer), False, run, _laid_out(inner)))


def _fake_reduce(
    a: Tensor, _a: Any, b: Tensor, _b: Any, bias: Any, dtype: torch.dtype, fast: bool, group: int, *rest: Any
) -> Tensor:
    return a.new_empty((a.shape[0] // (_size(group) if rest[-1] else 1), b.shape[0]), dtype=dtype)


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
    layer: Tensor,
    name: str,
    overlap: bool | None,
    inner: Sequence[int],
    scatter: bool,
) -> Tensor:
    """The forward of a row layer."""
    workspace, product = Workspace.from_handle(group), Product(QuantizedMatrix(b, b_scale), bias, dtype, fast)

    def run(method: OverlapMethod) -> Tensor:
        return _reduced(QuantizedMatrix(a, a_scale), product, workspace.transport(a.device), method, scatter).wait()

    site = _site(SCATTER if scatter else ALL_REDUCE, f"{name}_fprop", a, product, workspace.size, overlap)
    return run(choose(site, workspace, a, int(layer), False, run, _laid_out(inner)))


def _fake_row_backward(
    dy: Tensor, dy_scale: Tensor | None, w: Any, _w: Any, columns: bool, shape: list[int], *rest: Any
) -> tuple[Tensor | None, ...]:
    dtype, _, group = rest[:3]
    tokens = _size(group) * dy.shape[0]
    dx = _matrix(dy, w, dtype, tokens, shape[1])
    if not columns:
        return dx, None, None
    if dy_scale is None:
        return dx, dy.new_empty(tokens, shape[0]).t(), None
    scales = dy_scale.new_empty(blocks_in(tokens), shape[0]) if dy_scale.dim() else None
    return dx, dy.new_empty(shape[0], aligned(tokens)), scales


@operation(_fake_row_backward)
def row_backward(
    dy_rows: Tensor,
    dy_scale: Tensor | None,
    w_columns: Tensor | None,
    w_scale: Tensor | None,
    columns: bool,
    weight_shape: list[int],
    dtype: torch.dtype,
    fast: bool,
    group: int,
    layer: Tensor,
    name: str,
    overlap: bool | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """dx of a row layer under sequence parallelism, and from the same gather dy's columns, with any block scales."""
    workspace, shard = Workspace.from_handle(group), QuantizedMatrix(dy_rows, dy_scale)
    kept: list[Tensor | None] = [None, None]

    def keep_columns(full: QuantizedMatrix) -> Tensor:
        data, scale_inv = transpose(
            full._replace(data=full.data.clone()) if dy_scale is None else full, weight_shape[0]
        )
        kept[:] = data, scale_inv if shard.in_blocks else None
        return data

    if w_columns is None:
        _agree_without_dx(workspace, layer, weight_shape, shard)
        _start_gather(shard, workspace.transport(dy_rows.device), AT_ONCE, keep_columns).wait()
        return None, kept[0], kept[1]
    product = Product(QuantizedMatrix(w_columns, w_scale), None, dtype, fast)

    def run(method: OverlapMethod, also: Any = None) -> Tensor:
        return gather_then_multiply(shard, product, workspace.transport(dy_rows.device), method, also)

    site = _site(GATHER, f"{name}_dgrad", dy_rows, product, workspace.size, overlap)
    dx = run(choose(site, workspace, dy_rows, int(layer), True, run), keep_columns if columns else None)
    return dx, kept[0], kept[1]


def _fake_column_backward(
    dy: Any, _dy: Any, dy_columns: Any, _c: Any, w: Any, _w: Any, x: Any, _x: Any, shape: list[int], *rest: Any
) -> tuple[Tensor | None, Tensor | None]:
    dtype, weight_dtype, _, group, _, _, _, scatter = rest[:8]
    rows = dy.shape[0] // (_size(group) if scatter else 1)
    return _matrix(dy, w, dtype, rows, shape[1]), _matrix(dy, x, weight_dtype, *shape)


@operation(_fake_column_backward)
def column_backward(
    dy_rows: Tensor,
    dy_scale: Tensor | None,
    dy_columns: Tensor | None,
    dy_column_scale: Tensor | None,
    w_columns: Tensor | None,
    w_scale: Tensor | None,
    x: Tensor | None,
    x_scale: Tensor | None,
    weight_shape: list[int],
    dtype: torch.dtype,
    weight_dtype: torch.dtype,
    fast: list[bool],
    group: int,
    layer: Tensor,
    name: str,
    overlap: bool | None,
    sequence_parallel: bool,
    gather_beside_dgrad: bool,
    reduce_beside_wgrad: bool | None,
    *,
    into: tuple[Tensor, Tensor | None] | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """dx and dw of a column layer. Under sequence parallelism `x` is this rank's rows; otherwise it is columns.

    `into` is where dw is written, and what is added to it.
    """
    workspace = Workspace.from_handle(group)
    shard = QuantizedMatrix(x, x_scale) if sequence_parallel and x is not None else None
    product = None if w_columns is None else Product(QuantizedMatrix(w_columns, w_scale), None, dtype, fast[0])

    def run(
        method: OverlapMethod, into: tuple[Tensor, Tensor | None] | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        def weight_gradient(x_columns: QuantizedMatrix) -> Tensor:
            assert dy_columns is not None
            out, addend = into or (dy_rows.new_empty(weight_shape, dtype=weight_dtype), None)
            return gemm_into(out, QuantizedMatrix(dy_columns, dy_column_scale), x_columns, None, fast[1], addend=addend)

        dx, dw, transport = None, None, workspace.transport(dy_rows.device)
        if shard is not None:
            how = BESIDE if gather_beside_dgrad else AT_ONCE
            dw = _start_gather(shard, transport, how, lambda full: weight_gradient(transpose(full, weight_shape[1])))
            if not gather_beside_dgrad:
                dw.wait()
        elif x is not None:
            dw = Pending(lambda: weight_gradient(QuantizedMatrix(x, x_scale)))
        if product is not None:
            dx = _reduced(QuantizedMatrix(dy_rows, dy_scale), product, transport, method, sequence_parallel)
        if dw is not None and method.name == BULK:
            dw.wait()
        return None if dx is None else dx.wait(), None if dw is None else dw.wait()

    if product is None:
        _agree_without_dx(workspace, layer, weight_shape, shard)
        return run(OverlapMethod(), into)
    bulk = x is not None and reduce_beside_wgrad
    site = _site(
        SCATTER if sequence_parallel else ALL_REDUCE, f"{name}_dgrad", dy_rows, product, workspace.size, overlap, bulk
    )
    also = ", with no gradient for the weight," if sequence_parallel and x is None else _gathering(shard)
    return run(choose(site, workspace, dy_rows, int(layer), True, run, also), into)
