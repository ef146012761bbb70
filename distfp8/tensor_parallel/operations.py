"""Each schedule as one operation that checks with its peers and finishes its own communication.

An operand is two arguments: its data and its scale_inv, which is None outside FP8. `layer` is the handle under
which the choice of method is reported, and `name` the layer's in `ub_cfgs`. A result that was not asked for is empty.
"""

from typing import Any

import torch
from torch import Tensor

import userbuffers
from distfp8.ops.library import operation
from distfp8.ops.plane import Plane
from distfp8.ops.quantize import transpose
from distfp8.tensor_parallel.choosing import ALL_REDUCE, GATHER, SCATTER, Site, choose
from distfp8.tensor_parallel.plans import BULK, Method
from distfp8.tensor_parallel.schedules import Product, gather_then_multiply, multiply_then_scatter
from userbuffers.collectives import start_all_reduce, start_sharing
from userbuffers.transports import AT_ONCE, BESIDE, Pending, Transport
from userbuffers.workspace import Workspace


def _size(group: int) -> int:
    return Workspace.from_handle(group).size


def _matrix(like: Tensor, wanted: Tensor | None, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    return like.new_empty(0 if wanted is None else (rows, columns), dtype=dtype)


def _site(
    kind: str, name: str, a: Tensor, product: Product, size: int, overlap: bool | None, bulk: bool | None = False
) -> Site:
    """The ranks of an all-gather or a reduction hold weights of one shape."""
    tokens, (features, depth) = len(a) // size if kind == SCATTER else len(a), product.b.data.shape
    return Site(kind, name, tokens, (features, depth), a.dtype, product.dtype, product.fast, overlap, bulk)


def _reduced(a: Plane, product: Product, transport: Transport, method: Method, scatter: bool) -> Pending[Tensor]:
    if scatter:
        return multiply_then_scatter(a, product, transport, method)
    return start_all_reduce(product._replace(bias=None).of(a), transport, method.push, product.bias, method.fp8_wire)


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
) -> Tensor:
    """The forward of a column layer under sequence parallelism."""
    workspace, product = Workspace.from_handle(group), Product(Plane(b, b_scale), bias, dtype, fast)

    def run(method: Method) -> Tensor:
        return gather_then_multiply(Plane(a, a_scale), product, workspace.transport(a.device), method)

    site = _site(GATHER, f"{name}_fprop", a, product, workspace.size, overlap)
    return run(choose(site, workspace, a, int(layer), False, run))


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
    scatter: bool,
) -> Tensor:
    """The forward of a row layer."""
    workspace, product = Workspace.from_handle(group), Product(Plane(b, b_scale), bias, dtype, fast)

    def run(method: Method) -> Tensor:
        return _reduced(Plane(a, a_scale), product, workspace.transport(a.device), method, scatter).wait()

    site = _site(SCATTER if scatter else ALL_REDUCE, f"{name}_fprop", a, product, workspace.size, overlap)
    return run(choose(site, workspace, a, int(layer), False, run))


def _fake_row_backward(
    dy: Tensor, _dy: Any, w: Any, _w: Any, x: Any, _x: Any, shape: list[int], *rest: Any
) -> tuple[Tensor, Tensor]:
    dtype, weight_dtype, _, group = rest[:4]
    return _matrix(dy, w, dtype, _size(group) * dy.shape[0], shape[1]), _matrix(dy, x, weight_dtype, *shape)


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
    layer: Tensor,
    name: str,
    overlap: bool | None,
) -> tuple[Tensor, Tensor]:
    """dx and dw of a row layer under sequence parallelism. The gradient's shards are gathered once, for both."""
    workspace, dw = Workspace.from_handle(group), _matrix(dy_rows, x_columns, weight_dtype, *weight_shape)

    def fill_dw(dy_full: Tensor) -> Tensor:
        assert x_columns is not None
        dy_columns = transpose(Plane(dy_full, dy_scale), weight_shape[0])
        return Product(Plane(x_columns, x_scale), None, weight_dtype, fast[1]).of(dy_columns, dw)

    if w_columns is None:
        workspace.agree(f"{len(dy_rows)} tokens of {dy_rows.dtype} for the gradient of a {weight_shape} weight")
        gathering = start_sharing(
            dy_rows, workspace.transport(dy_rows.device), AT_ONCE, lambda s: fill_dw(s.flatten(0, 1))
        )
        return dy_rows.new_empty(0, dtype=dtype), gathering.wait()
    product = Product(Plane(w_columns, w_scale), None, dtype, fast[0])

    def run(method: Method, also: Any = None) -> Tensor:
        return gather_then_multiply(
            Plane(dy_rows, dy_scale), product, workspace.transport(dy_rows.device), method, also
        )

    site = _site(GATHER, f"{name}_dgrad", dy_rows, product, workspace.size, overlap)
    return run(choose(site, workspace, dy_rows, int(layer), True, run), None if x_columns is None else fill_dw), dw


def _fake_column_backward(
    dy: Tensor, dy_columns: Any, _dy: Any, w: Any, _w: Any, x: Any, _x: Any, shape: list[int], *rest: Any
) -> tuple[Tensor, Tensor]:
    dtype, weight_dtype, _, group, _, _, _, scatter = rest[:8]
    rows = dy.shape[0] // (_size(group) if scatter else 1)
    return _matrix(dy, w, dtype, rows, shape[1]), _matrix(dy, x, weight_dtype, *shape)


@operation(_fake_column_backward)
def column_backward(
    dy_rows: Tensor,
    dy_columns: Tensor | None,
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
    layer: Tensor,
    name: str,
    overlap: bool | None,
    sequence_parallel: bool,
    gather_beside_dgrad: bool,
    reduce_beside_wgrad: bool | None,
) -> tuple[Tensor, Tensor]:
    """dx and dw of a column layer. Under sequence parallelism `x` is this rank's rows; otherwise it is columns."""
    workspace, gathers = Workspace.from_handle(group), sequence_parallel and x is not None
    workspace.agree(
        f"a column layer's backward that gathers {list(x.shape) if x is not None and gathers else 'nothing'}"
    )
    transport = workspace.transport(dy_rows.device)
    product = None if w_columns is None else Product(Plane(w_columns, w_scale), None, dtype, fast[0])

    def weight_gradient(x_columns: Plane) -> Tensor:
        return Product(x_columns, None, weight_dtype, fast[1]).of(Plane(dy_columns, dy_scale))

    def from_rows(slots: Tensor) -> Tensor:
        return weight_gradient(transpose(Plane(slots.flatten(0, 1), x_scale), weight_shape[1]))

    def run(method: Method) -> tuple[Tensor, Tensor]:
        dx, dw = (
            Pending(lambda: dy_rows.new_empty(0, dtype=dtype)),
            Pending(lambda: dy_rows.new_empty(0, dtype=weight_dtype)),
        )
        if x is not None and gathers:
            dw = start_sharing(x, transport, BESIDE if gather_beside_dgrad else AT_ONCE, from_rows)
            if not gather_beside_dgrad:
                dw.wait()
        elif x is not None:
            dw = Pending(lambda: weight_gradient(Plane(x, x_scale)))
        if product is not None:
            dx = _reduced(Plane(dy_rows, dy_scale), product, transport, method, sequence_parallel)
        if method.name == BULK:
            dw.wait()
        return dx.wait(), dw.wait()

    if product is None:
        return run(Method())
    bulk = x is not None and reduce_beside_wgrad
    site = _site(
        SCATTER if sequence_parallel else ALL_REDUCE, f"{name}_dgrad", dy_rows, product, workspace.size, overlap, bulk
    )
    return run(choose(site, workspace, dy_rows, int(layer), True, run))
